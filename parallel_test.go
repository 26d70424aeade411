package gmp_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/gmp/gmp"
)

func TestLoopsCoverEachIndexOnce(t *testing.T) {
	forEachCaller(t, 5, func(t *testing.T, e *gmp.Executor) {
		for _, n := range []int{0, 1, 2, 7, 1000, 20_011} {
			items, ranges := make(runLog, n), make(runLog, n)
			must(t, gmp.For(t.Context(), e, n, func(_ context.Context, i int) error {
				if items[i]++; i%5000 == 1 {
					gmp.Block(runtime.Gosched)
				}
				return nil
			}))
			items.assertEachOnce(t)
			must(t, gmp.ForRange(t.Context(), e, n, func(_ context.Context, lo, hi int) error {
				assertEqual(t, "range is empty", lo >= hi, false)
				for i := lo; i < hi; i++ {
					ranges[i]++
				}
				return nil
			}))
			ranges.assertEachOnce(t)
			got, err := gmp.Map(t.Context(), e, slices.Collect(newSequence(n)), echoItem)
			must(t, err)
			assertSequence(t, got, n)
		}
	})
}

func TestLoopsRejectNegativeCount(t *testing.T) {
	e, ctx := gmp.New(), t.Context()
	defer e.Close()
	sum := func(a, b int) int { return a + b }
	assertMisusePanic(t, "-1", func() { _ = gmp.For(ctx, e, -1, func(context.Context, int) error { return nil }) })
	assertMisusePanic(t, "-1", func() { _ = gmp.ForRange(ctx, e, -1, func(context.Context, int, int) error { return nil }) })
	assertMisusePanic(t, "-1", func() { _, _ = gmp.Reduce(ctx, e, -1, sum, sum) })
	assertMisusePanic(t, "nil", func() { _, _ = gmp.Reduce(ctx, e, 1, sum, nil) })
}

// Short items grow the chunks, so one chunk may hold all the slow items.
func TestForRebalancesSlowItemsAfterShortOnes(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, start := gmp.NewPool(10), time.Now()
		defer e.Close()
		must(t, gmp.For(t.Context(), e, 100_100, func(_ context.Context, i int) error {
			if i >= 100_000 {
				time.Sleep(time.Second)
			}
			return nil
		}))
		// One worker may run 32 items before its next check, and 100 without rebalancing.
		if took := time.Since(start); took > 45*time.Second {
			t.Errorf("100 items of a second took %v of the bubble's time on a pool of 10", took)
		}
	})
}

func TestForStopsOnFailureAndWaitsForRunningItems(t *testing.T) {
	forEachCaller(t, 4, func(t *testing.T, e *gmp.Executor) {
		for _, test := range []struct {
			fail     func(cancel func()) error
			expected error
		}{
			{func(func()) error { return errFirst }, errFirst},
			{func(func()) error { panic(errFirst) }, errFirst},
			{func(cancel func()) error { cancel(); return nil }, context.Canceled},
		} {
			ctx, cancel := context.WithCancel(t.Context())
			var running concurrencyTracker
			var started atomic.Int64
			barrier := newBarrier(4)
			assertErrorIs(t, gmp.For(ctx, e, math.MaxInt, func(ctx context.Context, _ int) error {
				i := started.Add(1) - 1
				running.add(1)
				defer running.add(-1)
				if i >= 4 {
					t.Errorf("item %d started after the failure", i)
					return errSecond
				}
				if gmp.Block(barrier); i == 2 {
					return test.fail(cancel)
				}
				gmp.Block(func() { <-ctx.Done() })
				return ctx.Err()
			}), test.expected)
			assertEqual(t, "still running", running.now, 0)
			cancel()
		}
	})
}

// No time passes in a bubble while an item computes, so items that do not sleep are short.
func TestLoopCancellationCheckInterval(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		for _, test := range []struct {
			duration           time.Duration
			cancelAt, maxExtra int
		}{{0, 1, 32}, {0, 100, 32}, {0, 10_007, 32}, {5 * time.Microsecond, 1, 0}, {5 * time.Microsecond, 101, 0}, {time.Second, 7, 0}} {
			for _, name := range []string{"For", "Map"} {
				ctx, cancel := context.WithCancel(t.Context())
				count := 0
				item := func() {
					time.Sleep(test.duration)
					if count++; count == test.cancelAt {
						cancel()
					}
				}
				var err error
				if name == "For" {
					err = gmp.For(ctx, e, math.MaxInt, func(context.Context, int) error { item(); return nil })
				} else {
					_, err = gmp.Map(ctx, e, make([]int, 20_000), func(context.Context, int) (int, error) { item(); return 0, nil })
				}
				cancel()
				assertErrorIs(t, err, context.Canceled)
				if extra := count - test.cancelAt; extra > test.maxExtra {
					t.Errorf("%s: %d items of %v started after cancellation, expected at most %d", name, extra, test.duration, test.maxExtra)
				}
			}
		}
	})
}

func TestForPanicOutranksEarlierError(t *testing.T) {
	forEachCaller(t, 2, func(t *testing.T, e *gmp.Executor) {
		barrier := newBarrier(2)
		assertPanicValue(t, gmp.For(t.Context(), e, 2, func(ctx context.Context, i int) error {
			if gmp.Block(barrier); i == 0 {
				return errFirst
			}
			gmp.Block(func() { <-ctx.Done() })
			panic("item")
		}), "item")
	})
}

func TestForContinuesDuringCloseUntilShutdownExpires(t *testing.T) {
	const n = 200_000
	for expected, ctx := range map[error]context.Context{nil: context.Background(), gmp.ErrClosed: newCanceledContext()} {
		forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
			e := newExecutor(1)
			defer e.Close()
			ran := 0
			assertErrorIs(t, gmp.For(t.Context(), e, n, func(context.Context, int) error {
				if ran++; ran == 1 {
					_ = e.Shutdown(ctx)
				}
				return nil
			}), expected)
			assertEqual(t, "every item ran", ran == n, expected == nil)
		})
	}
}

func TestForYieldsToOtherTasksAndQueuesFewTasks(t *testing.T) {
	run := func(t *testing.T, e *gmp.Executor) {
		var otherRan atomic.Bool
		assertErrorIs(t, gmp.For(t.Context(), e, math.MaxInt, func(_ context.Context, i int) error {
			if i == 100_000 {
				if queued := e.Stats().Queued; queued > 100 {
					t.Errorf("%d tasks are queued", queued)
				}
				go func() { must(t, e.Go(func() { otherRan.Store(true) })) }()
			}
			if otherRan.Load() {
				return errFirst
			}
			return nil
		}), errFirst)
	}
	forEachCaller(t, 2, run)
	e := gmp.NewPool(1)
	defer e.Close()
	failOnHang(t)
	run(t, e)
}

func sleepInItem(_ context.Context, i int) error {
	time.Sleep(time.Millisecond)
	if i == 50 {
		time.Sleep(time.Second)
	}
	return nil
}

func TestForReportsOnlySlowItem(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		reports := make(chan gmp.SlowTask, 100)
		e := gmp.NewPool(1, gmp.WithSlowTaskHandler(func(task gmp.SlowTask) { reports <- task }))
		must(t, gmp.For(t.Context(), e, 100, sleepInItem))
		e.Close()
		if len(reports) != 1 {
			t.Fatalf("got %d reports, expected 1", len(reports))
		}
		if name := (<-reports).Func; !strings.HasSuffix(name, ".sleepInItem") {
			t.Errorf("reported as %q", name)
		}
	})
}

func sleepInRange(context.Context, int, int) error { time.Sleep(time.Second); return nil }

func TestForRangeReportsSlowFunctionByName(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		var log slowLog
		e := newExecutor(2, log.option())
		must(t, gmp.ForRange(t.Context(), e, 1, sleepInRange))
		e.Close()
		assertOnlySlowTask(t, &log, "sleepInRange")
	})
}

func TestForRangeMakesFewRanges(t *testing.T) {
	forEachCaller(t, 8, func(t *testing.T, e *gmp.Executor) {
		for _, n := range []int{1_000_000, math.MaxInt} {
			var calls, covered atomic.Int64
			must(t, gmp.ForRange(t.Context(), e, n, func(_ context.Context, lo, hi int) error {
				calls.Add(1)
				covered.Add(int64(hi - lo))
				return nil
			}))
			assertEqual(t, "indexes", covered.Load(), int64(n))
			if calls.Load() > 2000 {
				t.Errorf("%d indexes were split into %d ranges", n, calls.Load())
			}
		}
	})
}

// Large ranges amortize a buffer, and small ones at the end balance the workers.
func TestForRangeSizesDecrease(t *testing.T) {
	forEachCaller(t, 8, func(t *testing.T, e *gmp.Executor) {
		const n = 100_000
		var mu sync.Mutex
		largest, last := 0, 0
		must(t, gmp.ForRange(t.Context(), e, n, func(_ context.Context, lo, hi int) error {
			mu.Lock()
			defer mu.Unlock()
			if largest = max(largest, hi-lo); hi == n {
				last = hi - lo
			}
			return nil
		}))
		if largest < 2*last {
			t.Errorf("the largest range has %d indexes and the last %d, expected at most half", largest, last)
		}
	})
}

// An index costs in proportion to its value, so four equal ranges would take 1.75
// times the ideal.
func TestForRangeBalancesSkewedWork(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		const n, workers = 1000, 4
		pool := gmp.NewPool(workers)
		defer pool.Close()
		callFromBothSides(t, pool, func() {
			start := time.Now()
			must(t, gmp.ForRange(t.Context(), pool, n, func(_ context.Context, lo, hi int) error {
				time.Sleep(time.Duration(hi*hi-lo*lo) * time.Microsecond)
				return nil
			}))
			if took, ideal := time.Since(start), n*n*time.Microsecond/workers; took > ideal*3/2 {
				t.Errorf("took %v, and the ideal is %v", took, ideal)
			}
		})
	})
}

func TestForRangeSlowRangeBlocksNoOther(t *testing.T) {
	forEachCaller(t, 2, func(t *testing.T, e *gmp.Executor) {
		const n, slow = 1000, 100
		var covered atomic.Int64
		othersDone := make(chan struct{})
		must(t, gmp.ForRange(t.Context(), e, n, func(_ context.Context, lo, hi int) error {
			if covered.Add(int64(hi-lo)) == n {
				close(othersDone)
			}
			if lo <= slow && slow < hi {
				receiveInBlock(othersDone)
			}
			return nil
		}))
	})
}

func TestMapReturnsNilOnError(t *testing.T) {
	forEachCaller(t, 8, func(t *testing.T, e *gmp.Executor) {
		got, err := gmp.Map(t.Context(), e, []error{nil, nil, errFirst}, func(_ context.Context, err error) (int, error) { return 1, err })
		assertErrorIs(t, err, errFirst)
		assertEqual(t, "results are nil", got == nil, true)
	})
}

func TestMapOfBlockingItemsFillsLimit(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		for e, block := range map[*gmp.Executor]func(func()){
			gmp.New(gmp.WithProcs(2), gmp.WithLimit(100)): gmp.Block,
			gmp.NewPool(100): func(call func()) { call() },
		} {
			start := time.Now()
			got, err := gmp.Map(t.Context(), e, slices.Collect(newSequence(1000)), func(_ context.Context, i int) (int, error) {
				block(func() { time.Sleep(time.Second) })
				return i, nil
			})
			must(t, err)
			assertSequence(t, got, 1000)
			assertEqual(t, "the bubble's time", time.Since(start), 10*time.Second)
			e.Close()
		}
	})
}

func TestReduceMergesAdjacentRangesInOrder(t *testing.T) {
	forEachCaller(t, 8, func(t *testing.T, e *gmp.Executor) {
		for _, n := range []int{0, 1, 2, 3, 255, 257, 1000, 300<<16 + 1, math.MaxInt} {
			got, err := gmp.Reduce(t.Context(), e, n, func(lo, hi int) [2]int { return [2]int{lo, hi} }, func(left, right [2]int) [2]int {
				if left[0] >= left[1] || left[1] != right[0] || right[0] >= right[1] {
					t.Errorf("merged %v with %v", left, right)
				}
				return [2]int{left[0], right[1]}
			})
			must(t, err)
			assertEqual(t, "range covered", got, [2]int{0, n})
		}
	})
}

func TestReduceSplitsDependOnlyOnCount(t *testing.T) {
	shapes := map[string]bool{}
	forEachCaller(t, 8, func(t *testing.T, e *gmp.Executor) {
		shape, err := gmp.Reduce(t.Context(), e, 12_345,
			func(lo, hi int) string { return fmt.Sprint(lo, hi) },
			func(left, right string) string { return "(" + left + "," + right + ")" })
		must(t, err)
		shapes[shape] = true
	})
	assertEqual(t, "different trees of merges", len(shapes), 1)
}

func TestReduceOfZeroItemsCallsOneEmptyLeaf(t *testing.T) {
	forEachCaller(t, 2, func(t *testing.T, e *gmp.Executor) {
		got, err := gmp.Reduce(t.Context(), e, 0, func(lo, hi int) string { return fmt.Sprint(lo, hi) }, func(a, b string) string { return a + b })
		must(t, err)
		assertEqual(t, "result", got, "0 0")
	})
}

func TestReduceReturnsZeroOnFailure(t *testing.T) {
	forEachCaller(t, 4, func(t *testing.T, e *gmp.Executor) {
		good, bad := func(int, int) int { return 1 }, func(int, int) int { panic("reduce") }
		for _, fns := range [][2]func(int, int) int{{bad, good}, {good, bad}} {
			got, err := gmp.Reduce(t.Context(), e, 100, fns[0], fns[1])
			assertPanicValue(t, err, "reduce")
			assertEqual(t, "result", got, 0)
		}
		_, err := gmp.Reduce(newCanceledContext(), e, 100, good, good)
		assertErrorIs(t, err, context.Canceled)
	})
}

func TestExternalCallerParticipatesAsTask(t *testing.T) {
	ctx := context.Background()
	for name, call := range map[string]func(e *gmp.Executor, item func()){
		"For": func(e *gmp.Executor, item func()) {
			must(t, gmp.For(ctx, e, 4, func(context.Context, int) error { item(); return nil }))
		},
		"ForRange": func(e *gmp.Executor, item func()) {
			must(t, gmp.ForRange(ctx, e, 4, func(context.Context, int, int) error { item(); return nil }))
		},
		"Map": func(e *gmp.Executor, item func()) {
			_, err := gmp.Map(ctx, e, make([]int, 4), func(context.Context, int) (int, error) { item(); return 0, nil })
			must(t, err)
		},
		"Reduce": func(e *gmp.Executor, item func()) {
			_, err := gmp.Reduce(ctx, e, 4, func(int, int) int { item(); return 0 }, func(int, int) int { return 0 })
			must(t, err)
		},
		"Join":     func(e *gmp.Executor, item func()) { gmp.Join(e, item, item) },
		"JoinFunc": func(e *gmp.Executor, item func()) { gmp.JoinFunc(e, func(int) int { item(); return 0 }, 0, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			forEachQueueSize(t, 1, sampleQueueSizes, func(t *testing.T, e *gmp.Executor, _ int) {
				caller, participated := getGoroutineID(), false
				call(e, func() {
					participated = participated || getGoroutineID() == caller
					assertEqual(t, "InFlight", e.InFlight(), 1)
					must(t, runAsTask(e, func() {})) // Only an internal caller can nest at a limit of 1.
				})
				assertEqual(t, "the caller ran an item", participated, true)
			})
		})
	}
}

// forEachContextCall runs test on each call that derives a context for its function.
// The call runs fn once, and returns its error.
func forEachContextCall(t *testing.T, test func(t *testing.T, call func(ctx context.Context, fn func(context.Context) error) error)) {
	for _, name := range []string{"For", "ForRange", "Map", "Stream", "Stream2", "StreamChan"} {
		t.Run(name, func(t *testing.T) {
			failOnHang(t)
			test(t, func(ctx context.Context, fn func(context.Context) error) (err error) {
				e := gmp.NewPool(2)
				defer e.Close()
				item := func(ctx context.Context, i int) (int, error) { return i, fn(ctx) }
				switch name {
				case "For":
					err = gmp.For(ctx, e, 1, func(ctx context.Context, _ int) error { return fn(ctx) })
				case "ForRange":
					err = gmp.ForRange(ctx, e, 1, func(ctx context.Context, _, _ int) error { return fn(ctx) })
				case "Map":
					_, err = gmp.Map(ctx, e, []int{0}, item)
				default:
					_, err = drainStream(newStreamOfForm(ctx, e, name, 1, 0, false, item))
				}
				return err
			})
		})
	}
}

func TestFunctionContext(t *testing.T) {
	type contextCall = func(context.Context, func(context.Context) error) error
	captureContext := func(t *testing.T, parent context.Context, call contextCall, result error) (captured context.Context) {
		assertEqual(t, "error", call(parent, func(ctx context.Context) error { captured = ctx; return result }), result)
		return captured
	}
	for name, test := range map[string]func(*testing.T, contextCall){
		"follows_parent_after_success": func(t *testing.T, call contextCall) {
			parent, cancel := context.WithCancelCause(t.Context())
			ctx := captureContext(t, parent, call, nil)
			runtime.GC()
			must(t, ctx.Err())
			cancel(errFirst)
			assertEqual(t, "Err", ctx.Err(), context.Canceled)
			<-ctx.Done()
			assertEqual(t, "Cause", context.Cause(ctx), errFirst)
		},
		"derived_context_follows_parent_deadline": func(t *testing.T, call contextCall) {
			synctest.Test(t, func(t *testing.T) {
				parent, cancel := context.WithTimeout(t.Context(), time.Hour)
				defer cancel()
				derived, cancelDerived := context.WithCancel(captureContext(t, parent, call, nil))
				defer cancelDerived()
				runtime.GC()
				<-derived.Done()
				assertEqual(t, "Err", derived.Err(), context.DeadlineExceeded)
			})
		},
		// A goroutine that waits for cancellation holds only the channel. In a bubble, a
		// cleanup that closed it would also be a fatal error.
		"done_channel_stays_open_after_collection": func(t *testing.T, call contextCall) {
			synctest.Test(t, func(t *testing.T) {
				done := captureContext(t, t.Context(), call, nil).Done()
				for range 3 {
					runtime.GC()
				}
				select {
				case <-done:
					t.Error("Done was closed after success")
				default:
				}
			})
		},
		"canceled_on_failure": func(t *testing.T, call contextCall) {
			for _, parent := range []context.Context{context.Background(), t.Context()} {
				assertEqual(t, "Err", captureContext(t, parent, call, errFirst).Err(), context.Canceled)
			}
		},
		"not_retained_by_parent": func(t *testing.T, call contextCall) {
			type key struct{}
			value := new([64]byte)
			pointer := weak.Make(value)
			must(t, call(context.WithValue(t.Context(), key{}, value), func(ctx context.Context) error {
				assertEqual(t, "Done is nil", ctx.Done() == nil, false)
				assertEqual(t, "Value is nil", ctx.Value(key{}) == nil, false)
				return nil
			}))
			waitUntilCollected(pointer)
		},
	} {
		t.Run(name, func(t *testing.T) { forEachContextCall(t, test) })
	}
}

func TestResponseBodyIsReadableAfterCall(t *testing.T) {
	sendBody := make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		must(t, http.NewResponseController(w).Flush())
		<-sendBody
		_, _ = io.WriteString(w, "body")
	}))
	defer server.Close()
	forEachContextCall(t, func(t *testing.T, call func(context.Context, func(context.Context) error) error) {
		var response *http.Response
		if err := call(t.Context(), func(ctx context.Context) error {
			request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
			if err == nil {
				response, err = server.Client().Do(request) //nolint:bodyclose // It is closed below.
			}
			return err
		}); err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		runtime.GC()
		sendBody <- struct{}{}
		body, err := io.ReadAll(response.Body)
		must(t, err)
		assertEqual(t, "body", string(body), "body")
	})
}
