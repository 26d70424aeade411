package gmp_test

import (
	"context"
	"io"
	"iter"
	"math"
	"reflect"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/gmp/gmp"
)

type itemFunc = func(context.Context, int) (int, error)

// A streamForm streams 0 to n-1 through fn. It also returns a count of the items read so far.
type streamForm func(ctx context.Context, e *gmp.Executor, n int, fn itemFunc, opts ...gmp.StreamOption) (results iter.Seq2[int, error], read func() int)

// newFilledChannel returns an open channel that holds 0 to n-1.
func newFilledChannel(n int) chan int {
	in := make(chan int, n)
	for i := range n {
		in <- i
	}
	return in
}

func forEachStreamForm(t *testing.T, test func(t *testing.T, stream streamForm)) {
	for _, form := range []string{"Stream", "Stream2", "StreamChan"} {
		t.Run(form, func(t *testing.T) {
			test(t, func(ctx context.Context, e *gmp.Executor, n int, fn itemFunc, opts ...gmp.StreamOption) (iter.Seq2[int, error], func() int) {
				if form == "StreamChan" {
					in := newSequenceChannel(n)
					return gmp.StreamChan(ctx, e, in, fn, opts...), func() int { return n - len(in) }
				}
				var count atomic.Int64
				read := func() int { return int(count.Load()) }
				in := func(yield func(int) bool) { newSequence(n)(func(i int) bool { count.Add(1); return yield(i) }) }
				if form == "Stream" {
					return gmp.Stream(ctx, e, in, fn, opts...), read
				}
				return gmp.Stream2(ctx, e, func(yield func(int, error) bool) { in(func(i int) bool { return yield(i, nil) }) }, fn, opts...), read
			})
		})
	}
}

// forEachStreamFormAndKind runs test in a bubble for each form, on each kind of executor and a lane of it.
func forEachStreamFormAndKind(t *testing.T, limit int, test func(t *testing.T, e *gmp.Executor, stream streamForm)) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
			e := newExecutor(limit, mutePanics)
			defer e.Close()
			test(t, e, stream)
		})
	})
}

// streamOrders has the options of an ordered stream and of an unordered one.
var streamOrders = [][]gmp.StreamOption{nil, {gmp.Unordered()}}

func echoAfterSecond(_ context.Context, i int) (int, error) {
	sleepInBlock(time.Second)
	return i, nil
}

func TestStreamYieldsInInputOrderOnEachIteration(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.NewPool(20)
		defer e.Close()
		results := gmp.Stream(t.Context(), e, newSequence(20), func(_ context.Context, i int) (int, error) {
			time.Sleep(time.Duration(20-i) * time.Second) // Items finish in reverse.
			return i, nil
		}, gmp.StreamOption{})
		for range 2 {
			start := time.Now()
			got, err := drainStream(results)
			must(t, err)
			assertSequence(t, got, 20)
			assertEqual(t, "duration", time.Since(start), 20*time.Second)
		}
	})
}

func TestStreamReadsSourceOnCallerGoroutine(t *testing.T) {
	forEachCaller(t, 4, func(t *testing.T, e *gmp.Executor) {
		caller := getGoroutineID()
		read, ahead := 0, 0 // unguarded, for the race detector
		endless := func(yield func(int) bool) {
			assertEqual(t, "goroutine", getGoroutineID(), caller)
			for yield(read) {
				read++
			}
		}
		for i, err := range gmp.Stream(t.Context(), e, endless, echoItem) {
			must(t, err)
			if ahead = max(ahead, read-i); i == 1000 {
				break
			}
		}
		if ahead > 32 {
			t.Errorf("read %d items ahead, expected at most 32", ahead)
		}
	})
}

func TestStreamWindowBoundsItemsReadAndNotYielded(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
			e := newExecutor(8)
			defer e.Close()
			for _, order := range streamOrders {
				for _, window := range []int{1, 3, 300} {
					gate := make(chan struct{})
					results, read := stream(t.Context(), e, window+20, func(_ context.Context, i int) (int, error) {
						receiveInBlock(gate)
						return i, nil
					}, append(order, gmp.WithWindow(window))...)
					done := callInBackground(func() error {
						yielded := 0
						for _, err := range results {
							must(t, err)
							if yielded++; read()-yielded > window {
								t.Errorf("%d items read and %d yielded, in a window of %d", read(), yielded, window)
							}
						}
						assertEqual(t, "results", yielded, window+20)
						return nil
					})
					assertEqual(t, "items read before any has finished", read(), window)
					close(gate)
					must(t, <-done)
				}
			}
		})
	})
}

func TestStreamDefaultWindow(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		runInBubble(t, func(t *testing.T) {
			root, pool := gmp.New(gmp.WithProcs(2)), gmp.NewPool(300)
			defer root.Close()
			defer pool.Close()
			for _, test := range []struct {
				e                *gmp.Executor
				inFlight, window int
			}{{root, 256, 256}, {pool, 300, 600}, {root.NewLane(gmp.WithLimit(300)), 300, 600}} {
				gate := make(chan struct{})
				results, read := stream(t.Context(), test.e, 700, func(_ context.Context, i int) (int, error) {
					receiveInBlock(gate)
					return i, nil
				})
				done := callInBackground(func() error { _, err := drainStream(results); return err })
				assertEqual(t, "InFlight", test.e.InFlight(), test.inFlight)
				assertEqual(t, "items read", read(), test.window)
				close(gate)
				must(t, <-done)
				test.e.Wait()
			}
		})
	})
}

func TestStreamDefaultWindowFollowsSetLimit(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		for _, onLane := range []bool{false, true} {
			runInBubble(t, func(t *testing.T) {
				pool := gmp.NewPool(2)
				defer pool.Close()
				e := pool
				if onLane {
					e = pool.NewLane()
				}
				time.AfterFunc(2500*time.Millisecond, func() { pool.SetLimit(64) })
				var running concurrencyTracker
				results, _ := stream(t.Context(), e, 400, func(_ context.Context, i int) (int, error) {
					running.during(func() { sleepInBlock(time.Second + time.Duration(i)) })
					return i, nil
				})
				_, err := drainStream(results)
				must(t, err)
				assertEqual(t, "peak concurrency", running.peak, 64)
			})
		}
	})
}

func TestStreamRejectsInvalidArguments(t *testing.T) {
	e, ctx := gmp.New(), t.Context()
	defer e.Close()
	assertMisusePanic(t, "WithWindow", func() { gmp.WithWindow(0) })
	assertMisusePanic(t, "WithWindow", func() { gmp.WithWindow(-1) })
	assertMisusePanic(t, "nil", func() { _, _ = drainStream(gmp.Stream(ctx, e, nil, echoItem)) })
	assertMisusePanic(t, "nil", func() { _, _ = drainStream(gmp.Stream2(ctx, e, nil, echoItem)) })
	assertMisusePanic(t, "nil", func() { _, _ = drainStream(gmp.StreamChan(ctx, e, nil, echoItem)) })
}

// See sourcegraph/conc 137.
func TestStreamUnorderedYieldsPastSlowItem(t *testing.T) {
	forEachStreamFormAndKind(t, 8, func(t *testing.T, e *gmp.Executor, stream streamForm) {
		callFromBothSides(t, e, func() {
			results, _ := stream(t.Context(), e, 50, func(_ context.Context, i int) (int, error) {
				if i == 0 {
					sleepInBlock(time.Hour)
				}
				return i, nil
			}, gmp.Unordered(), gmp.WithWindow(3))
			got, err := drainStream(results)
			must(t, err)
			assertEqual(t, "index of the slow item", slices.Index(got, 0), 49)
		})
	})
}

// No time passes in a bubble while an item computes, so items that do not sleep are short.
func TestStreamBlockedItemDelaysNoShortItem(t *testing.T) {
	forEachStreamFormAndKind(t, 8, func(t *testing.T, e *gmp.Executor, stream streamForm) {
		const n = 200
		for _, order := range streamOrders {
			start := time.Now()
			results, _ := stream(t.Context(), e, n, func(_ context.Context, i int) (int, error) {
				assertEqual(t, "the item waited for a blocked one", time.Since(start) >= time.Hour, false)
				if i%30 == 29 {
					sleepInBlock(time.Hour)
				}
				return i, nil
			}, append(order, gmp.WithWindow(n))...)
			got, err := drainStream(results)
			must(t, err)
			assertStreamed(t, got, err, n, order != nil)
		}
	})
}

func TestStreamYieldsToOtherTasksWhenItemsBecomeSlow(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		for _, shortCount := range []int{0, 5, 100} {
			start := time.Now()
			_, err := drainStream(gmp.Stream(t.Context(), e, newSequence(300), func(_ context.Context, i int) (int, error) {
				if i == shortCount {
					go func() {
						must(t, e.Go(func() {
							if waited := time.Since(start); waited > 70*time.Second {
								t.Errorf("after %d short items, a task waited %v", shortCount, waited)
							}
						}))
					}()
				}
				if i >= shortCount {
					sleepInBlock(time.Second)
				}
				return i, nil
			}))
			must(t, err)
			e.Wait()
		}
	})
}

func TestShortCallFinishesPromptlyBesideLongCall(t *testing.T) {
	const itemDuration = 2 * time.Millisecond
	item := func(_ context.Context, i int) (int, error) { time.Sleep(itemDuration); return i, nil }
	for name, call := range map[string]func(context.Context, *gmp.Executor, int) ([]int, error){
		"Map": func(ctx context.Context, e *gmp.Executor, n int) ([]int, error) {
			return gmp.Map(ctx, e, make([]int, n), item)
		},
		"Stream": func(ctx context.Context, e *gmp.Executor, n int) ([]int, error) {
			return drainStream(gmp.Stream(ctx, e, newSequence(n), item))
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				e := gmp.NewPool(4)
				defer e.Close()
				long := callInBackground(func() error { _, err := call(t.Context(), e, 600); return err })
				time.Sleep(10*itemDuration + itemDuration/2)
				start := time.Now()
				_, err := call(t.Context(), e, 8)
				must(t, err)
				if elapsed := time.Since(start); elapsed > 12*itemDuration {
					t.Errorf("8 items of %v took %v of the bubble's time", itemDuration, elapsed)
				}
				must(t, <-long)
			})
		})
	}
}

func TestStreamInTaskDoesNotGrowQueue(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		large, small := newExecutor(1), newExecutor(1, gmp.WithQueueSize(10))
		defer large.Close()
		defer small.Close()
		for name, e := range map[string]*gmp.Executor{"a large queue": large, "a small queue": small, "a lane": large.NewLane()} {
			must(t, runAsTask(e, func() {
				must(t, e.Go(func() {})) // stays at the front, as the stream has the only slot
				longest := 0
				for _, err := range gmp.Stream(t.Context(), e, newSequence(2000), echoItem) {
					must(t, err)
					longest = max(longest, e.Stats().Queued)
				}
				if longest > 1000 {
					t.Errorf("%s grew to %d entries", name, longest)
				}
			}))
		}
	})
}

func TestStreamEndsAtFirstErrorInInputOrder(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.NewPool(8)
		defer e.Close()
		got, err := drainStream(gmp.Stream(t.Context(), e, newSequence(math.MaxInt), func(ctx context.Context, i int) (int, error) {
			switch i {
			case 2:
				time.Sleep(time.Minute)
			case 3:
				time.Sleep(time.Second)
				return 0, errFirst
			case 5:
				return 0, errSecond
			}
			return i, ctx.Err()
		}))
		assertSequence(t, got, 3)
		assertErrorIs(t, err, errFirst)
	})
}

func TestStreamUnorderedEndsAtEarliestFailure(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
			e := newExecutor(4, mutePanics)
			defer e.Close()
			for expected, fail := range map[error]func() error{
				errFirst:      func() error { return errFirst },
				io.EOF:        func() error { panicWithEOF(); return nil },
				gmp.ErrGoexit: func() error { runtime.Goexit(); return nil },
			} {
				var unfinished atomic.Int64
				results, _ := stream(t.Context(), e, 3, func(ctx context.Context, i int) (int, error) {
					unfinished.Add(1)
					defer unfinished.Add(-1)
					if i == 2 {
						sleepInBlock(time.Second)
						return 0, fail()
					}
					receiveInBlock(ctx.Done())
					sleepInBlock(time.Second)
					return 0, errSecond
				}, gmp.Unordered())
				yields := 0
				for _, err := range results {
					yields++
					assertErrorIs(t, err, expected)
				}
				assertEqual(t, "yields", yields, 1)
				assertEqual(t, "items still running", unfinished.Load(), 0)
			}
		})
	})
}

func TestStreamStartsNoItemAfterFailure(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
			e := newExecutor(2, mutePanics)
			defer e.Close()
			for _, fail := range []func() error{func() error { return errFirst }, func() error { panic(errFirst) }} {
				results, _ := stream(t.Context(), e, 100, func(ctx context.Context, i int) (int, error) {
					switch i {
					case 0:
						sleepInBlock(time.Hour)
					case 1:
						sleepInBlock(time.Second)
						return 0, fail()
					default:
						t.Errorf("item %d started after item 1 failed", i)
					}
					return i, ctx.Err()
				})
				got, err := drainStream(results)
				assertSequence(t, got, 1)
				assertErrorIs(t, err, errFirst)
			}
		})
	})
}

func TestStreamReportsCancellationThatEndsItsSource(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		defer e.Close()
		for _, form := range []string{"Stream", "Stream2", "StreamChan"} {
			for _, n := range []int{0, 3} {
				for _, order := range streamOrders {
					ctx, cancel := context.WithCancel(t.Context())
					// Every item has finished by the cancellation, so no item reports it.
					source := func(yield func(int) bool) { newSequence(n)(yield); time.Sleep(time.Second); cancel() }
					results := gmp.Stream(ctx, e, source, echoItem, order...)
					switch form {
					case "Stream2":
						results = gmp.Stream2(ctx, e, func(yield func(int, error) bool) {
							source(func(i int) bool { return yield(i, nil) })
						}, echoItem, order...)
					case "StreamChan":
						in := make(chan int, n)
						go func() { source(func(i int) bool { in <- i; return true }); close(in) }()
						results = gmp.StreamChan(ctx, e, in, echoItem, order...)
					}
					got, err := drainStream(results)
					assertEqual(t, form+": error", err, context.Canceled)
					assertStreamed(t, got, err, n, order != nil)
				}
			}
		}
	})
}

func TestStream2YieldsSourceErrorInOrder(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		defer e.Close()
		callFromBothSides(t, e, func() {
			source := func(yield func(int, error) bool) {
				if yield(0, nil) && yield(1, nil) && yield(2, nil) && yield(3, errFirst) {
					t.Error("the source was asked for more after its error")
				}
			}
			for failing, expected := range map[int]error{1: errSecond, 3: errFirst} {
				got, err := drainStream(gmp.Stream2(t.Context(), e, source, func(ctx context.Context, i int) (int, error) {
					sleepInBlock(time.Duration(3-i) * time.Second)
					if i == failing {
						return 0, errSecond
					}
					return i, ctx.Err()
				}))
				assertSequence(t, got, failing)
				assertEqual(t, "error", err, expected)
			}
		})
	})
}

func TestStreamYieldsAcceptedItemsBeforeErrClosed(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		release := parkTasks(t, e, 1)
		got, err := drainStream(gmp.Stream(t.Context(), e, func(yield func(int) bool) {
			defer release()
			newSequence(2)(yield)
			e.Stop()
			assertEqual(t, "yield after Stop", yield(2), false)
		}, echoItem))
		assertSequence(t, got, 2)
		assertErrorIs(t, err, gmp.ErrClosed)
		e.Close()
		assertEqual(t, "Rejected", e.Stats().Rejected, 1)
	})
}

func TestStreamEarlyExitCancelsAndWaitsForRunningItems(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
			e := newExecutor(4)
			defer e.Close()
			for _, order := range streamOrders {
				for _, exit := range []func(){func() {}, panicWithEOF, runtime.Goexit} {
					var unfinished atomic.Int64
					results, read := stream(t.Context(), e, 100, func(ctx context.Context, i int) (int, error) {
						unfinished.Add(1)
						defer unfinished.Add(-1)
						if i > 0 {
							receiveInBlock(ctx.Done())
						}
						sleepInBlock(time.Second)
						return i, nil
					}, append(order, gmp.WithWindow(4))...)
					runConcurrently(1, func(int) {
						recoverPanic(func() { results(func(int, error) bool { exit(); return false }) })
					})
					assertEqual(t, "items still running", unfinished.Load(), 0)
					readAtExit := read()
					time.Sleep(time.Minute)
					assertEqual(t, "items read", read(), readAtExit)
				}
			}
		})
	})
}

func TestStreamEarlyExitDoesNotWaitForQueuedItems(t *testing.T) {
	for _, end := range []string{"break", "cancel"} {
		t.Run(end, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				e, start := gmp.NewPool(1), time.Now()
				defer e.Close()
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				in := func(yield func(int) bool) {
					e.SetLimit(0) // until an unrelated task is queued behind the first item
					_ = yield(0)
					must(t, e.Go(func() { time.Sleep(time.Minute) }))
					_ = yield(1)
					e.SetLimit(1)
				}
				for _, err := range gmp.Stream(ctx, e, in, echoItem) {
					if end == "break" {
						break
					}
					assertErrorIs(t, err, ctx.Err())
				}
				if took := time.Since(start); took > time.Second {
					t.Errorf("the stream ended after %v, with no item running", took)
				}
			})
		})
	}
}

func sleepInStreamItem(context.Context, int) (int, error) { time.Sleep(time.Second); return 0, nil }

func TestStreamReportsSlowFunctionByName(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
			var log slowLog
			e := newExecutor(2, log.option())
			results, _ := stream(t.Context(), e, 1, sleepInStreamItem)
			_, err := drainStream(results)
			must(t, err)
			e.Close()
			assertOnlySlowTask(t, &log, "sleepInStreamItem")
		})
	})
}

// Each job is sent only after the result of the previous one is yielded.
func TestStreamChanAndLaterStagesYieldWhileSourceIsIdle(t *testing.T) {
	forEachQueueSize(t, 1, sampleQueueSizes, func(t *testing.T, e *gmp.Executor, _ int) {
		const jobs = 5
		for _, stages := range []int{1, 3} {
			for _, order := range streamOrders {
				callFromBothSides(t, e, func() {
					in, start := newFilledChannel(1), time.Now()
					results := gmp.StreamChan(t.Context(), e, in, echoAfterSecond, order...)
					for range stages - 1 {
						results = gmp.Stream2(t.Context(), e, results, echoAfterSecond, order...)
					}
					var got []int
					for i, err := range results {
						must(t, err)
						if got = append(got, i); len(got) < jobs {
							in <- i + 1
						} else {
							close(in)
						}
					}
					assertSequence(t, got, jobs)
					assertEqual(t, "duration", time.Since(start), time.Duration(stages*jobs)*time.Second)
				})
			}
		}
	})
}

func TestStreamChanStopsReceivingAfterFailure(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		for _, order := range streamOrders {
			for _, c := range []struct {
				itemErr, expected error
				after             time.Duration
			}{{errFirst, errFirst, time.Second}, {nil, context.DeadlineExceeded, time.Minute}} {
				callFromBothSides(t, e, func() {
					ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
					defer cancel()
					in, start := newFilledChannel(1), time.Now()
					_, err := drainStream(gmp.StreamChan(ctx, e, in, func(context.Context, int) (int, error) {
						sleepInBlock(time.Second)
						return 0, c.itemErr
					}, order...))
					assertErrorIs(t, err, c.expected)
					assertEqual(t, "time", time.Since(start), c.after)
					in <- 1
					sleepInBlock(time.Second)
					assertEqual(t, "jobs left in the channel", len(in), 1)
				})
			}
		}
	})
}

func TestStreamChanIdleReaderHoldsNoProc(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(1))
		defer e.Close()
		in := make(chan int)
		defer close(in)
		must(t, e.Go(func() {
			_, err := drainStream(gmp.StreamChan(t.Context(), e, in, echoItem))
			must(t, err)
		}))
		synctest.Wait()
		assertEqual(t, "Running", e.Stats().Running, 0)
	})
}

func TestStreamChanRetainsNoYieldedItem(t *testing.T) {
	type payload [1024]byte
	runInBubble(t, func(t *testing.T) {
		const n = 20
		e := gmp.NewPool(1)
		defer e.Close()
		for _, order := range streamOrders {
			in, seen := make(chan *payload, n), make(chan weak.Pointer[payload], 2*n)
			tracked := func() *payload { p := new(payload); seen <- weak.Make(p); return p }
			for range n {
				in <- tracked()
			}
			done := callInBackground(func() error {
				for _, err := range gmp.StreamChan(t.Context(), e, in, func(context.Context, *payload) (*payload, error) {
					return tracked(), nil
				}, order...) {
					must(t, err)
				}
				return nil
			})
			runtime.GC()
			for range 2 * n {
				assertEqual(t, "an input or a result is alive", (<-seen).Value() != nil, false)
			}
			close(in)
			must(t, <-done)
		}
	})
}

func TestStagesChainAtLimitOneAndStopTogether(t *testing.T) {
	forEachStreamForm(t, func(t *testing.T, stream streamForm) {
		forEachCaller(t, 1, func(t *testing.T, e *gmp.Executor) {
			const n, window = 500, 4
			for failingStage := range 3 {
				stage := func(number int) itemFunc {
					return func(_ context.Context, i int) (int, error) {
						if number == failingStage && i == 50 {
							return 0, errFirst
						}
						return i, nil
					}
				}
				results, read := stream(t.Context(), e, n, stage(0), gmp.WithWindow(window))
				results = gmp.Stream2(t.Context(), e, results, stage(1), gmp.WithWindow(window))
				got, err := drainStream(gmp.Stream2(t.Context(), e, results, stage(2), gmp.WithWindow(window)))
				assertSequence(t, got, 50)
				assertEqual(t, "error", err, errFirst)
				if read() > 51+3*window {
					t.Errorf("%d items were read, past three windows of %d", read(), window)
				}
			}
		})
	})
}

func TestLaterStageFailsWhileSourceIsIdle(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		for _, c := range []struct {
			itemErr, expected error
			after             time.Duration
		}{{errFirst, errFirst, time.Second}, {nil, context.DeadlineExceeded, time.Minute}} {
			callFromBothSides(t, e, func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				in, start := newFilledChannel(1), time.Now()
				middle := gmp.Stream2(ctx, e, gmp.StreamChan(t.Context(), e, in, echoItem), func(context.Context, int) (int, error) {
					sleepInBlock(time.Second)
					return 0, c.itemErr
				})
				_, err := drainStream(gmp.Stream2(t.Context(), e, middle, echoItem))
				assertErrorIs(t, err, c.expected)
				assertEqual(t, "time", time.Since(start), c.after)
			})
		}
	})
}

func TestLaterStageUsesContextOfFinishedStage(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		defer e.Close()
		contexts := gmp.Stream(t.Context(), e, newSequence(3), func(ctx context.Context, _ int) (context.Context, error) { return ctx, nil })
		_, err := drainStream(gmp.Stream2(t.Context(), e, contexts, func(_, first context.Context) (int, error) {
			sleepInBlock(time.Second)
			return 0, first.Err()
		}))
		must(t, err)
	})
}

// newSlowStage streams three items one at a time. All but the first take an hour.
func newSlowStage(t *testing.T, e *gmp.Executor) iter.Seq2[int, error] {
	return gmp.Stream(t.Context(), e, newSequence(3), func(_ context.Context, i int) (int, error) {
		sleepInBlock(time.Duration(min(i, 1)) * time.Hour)
		return i, nil
	}, gmp.WithWindow(1))
}

func TestLaterStageYieldsDuringSlowItemOfEarlierStage(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start := newExecutor(2), time.Now()
		defer e.Close()
		for i, err := range gmp.Stream2(t.Context(), e, newSlowStage(t, e), echoAfterSecond) {
			must(t, err)
			assertEqual(t, "time", time.Since(start), time.Duration(i)*time.Hour+time.Second)
		}
	})
}

// newTimedItem returns a function whose item i waits for times[i], or until it is canceled.
func newTimedItem(times ...time.Duration) itemFunc {
	return func(ctx context.Context, i int) (int, error) {
		select {
		case <-time.After(times[min(i, len(times)-1)]):
		case <-ctx.Done():
		}
		return i, nil
	}
}

func measureFirstResult(t *testing.T, results iter.Seq2[int, error]) time.Duration {
	start := time.Now()
	for _, err := range results {
		must(t, err)
		return time.Since(start)
	}
	return -1
}

func TestLaterStageYieldsWhileEarlierStageWaitsForCapacity(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, ctx, in := gmp.NewPool(8), t.Context(), make(chan int, 3)
		defer e.Close()
		for i := range cap(in) {
			time.AfterFunc(time.Duration(i)*750*time.Millisecond, func() { in <- i })
		}
		narrow := e.NewLane(gmp.WithLimit(1), gmp.WithQueueSize(0))
		middle := gmp.Stream2(ctx, narrow, gmp.StreamChan(ctx, e, in, echoItem), newTimedItem(time.Second, time.Hour))
		assertEqual(t, "time", measureFirstResult(t, gmp.Stream2(ctx, e, middle, echoAfterSecond)), 2*time.Second)
	})
}

// A slow item of the first stage has the only other slot.
func TestReaderTaskRunsLaterStageWhileFirstDrains(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, ctx, in := gmp.NewPool(2), t.Context(), newFilledChannel(2)
		defer e.Close()
		close(in)
		must(t, runAsTask(e, func() {
			first := gmp.StreamChan(ctx, e, in, newTimedItem(time.Second, time.Hour))
			assertEqual(t, "time", measureFirstResult(t, gmp.Stream2(ctx, e, first, echoItem)), time.Second)
		}))
	})
}

// The sender has the only slot of the second stage's lane.
func TestReaderTaskReceivesWhileLaterStageLaneIsFull(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, ctx, in := gmp.NewPool(8), t.Context(), make(chan int)
		defer e.Close()
		db := e.NewLane(gmp.WithLimit(1))
		must(t, db.Go(func() {
			defer close(in)
			for i := range 3 {
				time.Sleep(time.Second)
				in <- i
			}
		}))
		must(t, runAsTask(e, func() {
			got, err := drainStream(gmp.Stream2(ctx, db, gmp.StreamChan(ctx, e, in, echoItem), echoItem))
			must(t, err)
			assertSequence(t, got, 3)
		}))
	})
}

// The second result is ready during the loop's first iteration, and the first stage's lane is then full.
func TestReaderTaskYieldsResultBeforeWaitingForSlot(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, ctx, in, start := gmp.NewPool(8), t.Context(), newFilledChannel(2), time.Now()
		defer e.Close()
		first := e.NewLane(gmp.WithLimit(1))
		time.AfterFunc(time.Second/2, func() {
			must(t, first.Go(func() { time.Sleep(time.Hour) }))
			in <- 2
		})
		must(t, runAsTask(e, func() {
			middle := gmp.Stream2(ctx, e, gmp.StreamChan(ctx, first, in, echoItem), newTimedItem(time.Second, 3*time.Second))
			for i, err := range gmp.Stream2(ctx, e, middle, echoItem) {
				if must(t, err); i == 1 {
					break
				}
				time.Sleep(5 * time.Second)
			}
			assertEqual(t, "time", time.Since(start), 6*time.Second)
		}))
	})
}

// The readers hold every slot of the pool, so each must run its own item when the lane has a free slot.
func TestReaderTasksShareFullLaneOfLaterStage(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, barrier := newExecutor(2), newBarrier(2)
		defer e.Close()
		lane := e.NewLane(gmp.WithLimit(1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		var yielded atomic.Int32
		goTimes(t, e, 2, func() {
			gmp.Block(barrier)
			for _, err := range gmp.Stream2(ctx, lane, gmp.StreamChan(ctx, e, newFilledChannel(1), echoItem), echoAfterSecond) {
				if err == nil {
					yielded.Add(1)
				}
			}
		})
		time.Sleep(time.Minute)
		assertEqual(t, "results", yielded.Load(), 2)
	})
}

// Such an iterator may hold a lock that the body needs.
func TestLoopBodyRunsOnlyWhenIntermediateIteratorYields(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, locked := newExecutor(2), false
		defer e.Close()
		between := func(yield func(int, error) bool) {
			for i, err := range newSlowStage(t, e) {
				locked = false
				locked = yield(i, err)
			}
			locked = false
		}
		for _, err := range gmp.Stream2(t.Context(), e, between, echoAfterSecond) {
			must(t, err)
			assertEqual(t, "the iterator holds its lock", locked, false)
		}
	})
}

func TestItemDoneChannelClosesAfterItsContextIsCollected(t *testing.T) {
	failOnHang(t)
	e := gmp.New()
	defer e.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var isCollected atomic.Bool
	channels, err := drainStream(gmp.Stream(ctx, e, newSequence(1), func(ctx context.Context, _ int) (<-chan struct{}, error) {
		runtime.AddCleanup((*byte)(reflect.ValueOf(ctx).UnsafePointer()), isCollected.Store, true)
		return ctx.Done(), nil
	}))
	must(t, err)
	for e.Close(); !isCollected.Load(); {
		runtime.GC()
	}
	runtime.GC() // It would free a registration that the context's cleanup had released.
	select {
	case <-channels[0]:
		t.Error("Done was closed before the parent was canceled")
	default:
	}
	cancel()
	<-channels[0]
}
