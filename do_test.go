package gmp_test

import (
	"context"
	"fmt"
	"io"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func TestDoRunsOnTheCallersGoroutine(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1, gmp.WithQueueSize(0))
		defer e.Close()
		time.AfterFunc(time.Second, parkTasks(t, e, 1))
		callFromBothSides(t, e, func() {
			caller := getGoroutineID()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			actual, err := gmp.Do(ctx, e, func(ctx context.Context) (string, error) {
				receiveInBlock(ctx.Done()) // A task that has started returns its own result.
				return getGoroutineID(), errFirst
			})
			assertEqual(t, "goroutine", actual, caller)
			assertEqual(t, "error", err, errFirst)
		})
	})
}

func TestDoHoldsAProcUntilBlock(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, start := newFactory(1)(2), time.Now()
		defer e.Close()
		must(t, doPlain(t.Context(), e, func() {
			assertGauges := func(expected [3]int) {
				s := e.Stats()
				assertEqual(t, "Running, Blocked and Queued", [3]int{s.Running, s.Blocked, s.Queued}, expected)
			}
			must(t, e.Go(func() {}))
			assertGauges([3]int{1, 0, 1})
			gmp.Block(func() { synctest.Wait(); assertGauges([3]int{0, 1, 0}) })
		}))
		assertEqual(t, "hand-off time", time.Since(start), 0)
	})
}

func TestDoCallerIsInternalOnlyDuringItsTask(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1, gmp.WithQueueSize(0))
		must(t, doPlain(t.Context(), e, func() { assertMisusePanic(t, "Wait", e.Wait) }))
		e.Wait()
		must(t, doPlain(t.Context(), e, e.Close))
		assertTaskTotals(t, e, 2, 0)
	})
}

func TestDoOnAnotherExecutor(t *testing.T) {
	for name, test := range map[string]func(t *testing.T, a, b *gmp.Executor){
		"internal afterwards": func(t *testing.T, a, b *gmp.Executor) {
			must(t, doPlain(t.Context(), b, func() { assertEqual(t, "InFlight", b.InFlight(), 1); sleepInBlock(time.Second) }))
			b.Close()
			must(t, runAsTask(a, func() {}))
		},
		"internal meanwhile": func(t *testing.T, a, b *gmp.Executor) {
			must(t, doPlain(t.Context(), b, func() {
				must(t, doPlain(t.Context(), a, func() { must(t, doPlain(t.Context(), b, func() {})) }))
				must(t, runAsTask(a, func() {}))
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
				a, b := newExecutor(1, gmp.WithQueueSize(0)), newExecutor(1)
				must(t, doPlain(t.Context(), a, func() { test(t, a, b) }))
				for _, e := range []*gmp.Executor{a, b} {
					e.Close()
					assertIdle(t, e)
				}
			})
		})
	}
}

func TestWaitingDoCallersIgnoreQueueSizeAndFreeCapacityOnCancel(t *testing.T) {
	forEachQueueSize(t, 1, sampleQueueSizes, func(t *testing.T, e *gmp.Executor, size int) {
		const callerCount = 5
		release := parkTasks(t, e, 1)
		ctx, cancel := context.WithCancel(t.Context())
		for range callerCount {
			doInBackground(ctx, e, newForbiddenTask(t))
		}
		assertEqual(t, "Queued", e.Queued(), callerCount)
		if size < callerCount {
			assertErrorIs(t, e.TryGo(newForbiddenTask(t)), gmp.ErrFull)
		}
		cancel()
		synctest.Wait()
		assertEqual(t, "Queued after the cancel", e.Queued(), 0)
		for range min(size, callerCount) {
			must(t, e.TryGo(func() {}))
		}
		release()
		e.Wait()
		assertTaskTotals(t, e, 1+min(size, callerCount), callerCount)
	})
}

func TestDoIsTimed(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		doInBackground(t.Context(), e, func() { sleepInBlock(time.Second) })
		time.Sleep(time.Second / 2)
		must(t, doPlain(t.Context(), e, func() { sleepInBlock(2 * time.Second) }))
		e.Close()
		s := e.Stats()
		assertEqual(t, "RunTime.Count", s.RunTime.Count, 2)
		assertEqual(t, "RunTime in ms", math.Round(s.RunTime.SumSeconds*1000), 3000)
		assertEqual(t, "QueueTime in ms", math.Round(s.QueueTime.SumSeconds*1000), 500)
	})
}

func TestDoWithAFreeProcAllocatesNothing(t *testing.T) {
	skipInSlowBuilds(t)
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		defer e.Close()
		ctx, task := t.Context(), withNoResult(func() {})
		assertEqual(t, "allocations", testing.AllocsPerRun(10_000, func() { _, _ = gmp.Do(ctx, e, task) }), 0)
	})
}

func TestDoLeaksNoSlotIfItsContextPanics(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		var isBroken atomic.Bool
		ctx := hookedContext{t.Context(), func(method string) {
			if method == "Err" && isBroken.Load() {
				panic(io.EOF)
			}
		}}
		release := parkTasks(t, e, 1)
		result := callInBackground(func() error { recoverPanic(func() { _ = doPlain(ctx, e, func() {}) }); return nil })
		isBroken.Store(true)
		release()
		must(t, <-result)
		must(t, doPlain(t.Context(), e, func() {}))
	})
}

func TestChainOfWaitsThroughDoUsesBoundedStack(t *testing.T) {
	failOnHang(t)
	const length = 4000
	e, frameCount := gmp.NewPool(1), 0
	defer e.Close()
	must(t, runAsTask(e, func() {
		last := submitFunc(e, func() { frameCount = runtime.Callers(0, make([]uintptr, 100*length)) })
		for range length {
			previous := last
			last = submitFunc(e, func() { must(t, doPlain(t.Context(), e, func() { must(t, waitForError(previous)) })) })
		}
		must(t, waitForError(last))
	}))
	if frameCount > 2*length {
		t.Errorf("a chain of %d waits put %d frames on one stack", length, frameCount)
	}
}

const requestCost, requestTimeout = 10 * time.Millisecond, 80 * time.Millisecond

// serveRequest calls Do, and reports whether it completed before its deadline.
func serveRequest(t *testing.T, e *gmp.Executor) bool {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	start := time.Now()
	err := doPlain(ctx, e, func() { sleepInBlock(requestCost) })
	if err != nil {
		assertErrorIs(t, err, context.DeadlineExceeded)
		assertEqual(t, "returned by the deadline", time.Since(start) <= requestTimeout, true)
	}
	return err == nil && time.Since(start) <= requestTimeout
}

// offerRequests starts a request every interval for a second, and returns how many were served in time.
func offerRequests(t *testing.T, e *gmp.Executor, interval time.Duration) int {
	var servedCount atomic.Int64
	var callers sync.WaitGroup
	for range time.Second / interval {
		callers.Go(func() {
			if serveRequest(t, e) {
				servedCount.Add(1)
			}
		})
		time.Sleep(interval)
	}
	callers.Wait()
	return int(servedCount.Load())
}

func TestDoServesEveryCallerThatArrivalOrderWould(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, callerCount := range []int{10, 14} { // Each request takes 50 or 70 ms in arrival order.
			e := newExecutor(2)
			var timeoutCount atomic.Int64
			runConcurrently(callerCount, func(int) {
				for range 12 {
					if !serveRequest(t, e) {
						timeoutCount.Add(1)
					}
				}
			})
			e.Close()
			assertEqual(t, fmt.Sprintf("timeouts among %d callers", callerCount), timeoutCount.Load(), 0)
		}
	})
}

func TestWaitingDoCallersStartInArrivalOrder(t *testing.T) {
	for name, stall := range map[string]time.Duration{"short stall": time.Millisecond, "long stall": 4 * time.Second} {
		t.Run(name, func(t *testing.T) {
			forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
				e := newExecutor(1)
				time.AfterFunc(stall, parkTasks(t, e, 1))
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute/3)
				defer cancel()
				var order []int
				for i := range 9 {
					doInBackground([]context.Context{ctx, ctx, t.Context()}[i%3], e, func() { order = append(order, i) })
				}
				e.Close()
				assertSequence(t, order, 9)
			})
		})
	}
}

func TestOverloadedDoServesItsCapacityAndRecovers(t *testing.T) {
	const limit = 2
	const capacity = int(limit * time.Second / requestCost)
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(limit)
		defer e.Close()
		for _, load := range []time.Duration{2, 8} {
			if n := offerRequests(t, e, requestCost/limit/load); n < capacity*95/100 {
				t.Errorf("at %d times the capacity, %d requests were served in time, of a possible %d", load, n, capacity)
			}
		}
		assertEqual(t, "requests served under the capacity", offerRequests(t, e, 8*time.Millisecond), 125)
		assertEqual(t, "Submitted", int(assertIdle(t, e).Submitted), 10*capacity+125)
	})
}

func TestOverloadStarvesNoOtherCallerOrLane(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start := newExecutor(2), time.Now()
		defer e.Close()
		overloaded := e.NewLane()
		runConcurrently(3, func(role int) {
			switch role {
			case 0:
				offerRequests(t, overloaded, requestCost/8)
			case 1:
				assertEqual(t, "requests served in another lane", offerRequests(t, e.NewLane(), 2*requestCost), 50)
			case 2:
				time.Sleep(time.Second / 4)
				must(t, doPlain(context.Background(), overloaded, func() {}))
				must(t, runAsTask(overloaded, func() {}))
				assertEqual(t, "callers with no deadline ran during the overload", time.Since(start) < time.Second, true)
			}
		})
	})
}

// assertStartsUnderLoad runs request in a loop on callerCount callers, and checks
// that a task submitted to e starts meanwhile.
func assertStartsUnderLoad(t *testing.T, e *gmp.Executor, callerCount int, startCaller func(func()), request func()) {
	var budget atomic.Int64
	budget.Store(2000)
	var callers sync.WaitGroup
	callers.Add(callerCount)
	for range callerCount {
		startCaller(func() {
			defer callers.Done()
			for budget.Add(-1) > 0 {
				request()
			}
		})
	}
	time.Sleep(20 * time.Millisecond)
	must(t, runAsTask(e, func() { assertEqual(t, "started during the load", budget.Swap(0) > 0, true) }))
	callers.Wait()
}

func TestInternalDoCallersStarveNoQueuedTask(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(64)
		defer e.Close()
		db := e.NewLane(gmp.WithLimit(2))
		assertStartsUnderLoad(t, db, 32, func(caller func()) { must(t, e.Go(caller)) }, func() {
			must(t, doPlain(t.Context(), db, func() { sleepInBlock(time.Millisecond) }))
		})
	})
}

func TestFanOutInsideDoStarvesNoQueuedTask(t *testing.T) {
	forEachQueueSize(t, 4, []int{16, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		for _, method := range submitMethods {
			if !method.has(detached) {
				assertStartsUnderLoad(t, e, 16, func(caller func()) { go caller() }, func() {
					must(t, doPlain(t.Context(), e, func() {
						must(t, method.runPlain(t.Context(), e, 4, func() { sleepInBlock(time.Millisecond) }))
					}))
				})
			}
		}
	})
}

func TestNestedDoDoesNotOvertakeABatchAtLimitOne(t *testing.T) {
	failOnHang(t)
	const taskCount = 3000
	e := gmp.NewPool(4)
	defer e.Close()
	lane := e.NewLane(gmp.WithLimit(1))
	lane.SetLimit(0)
	var startedCount atomic.Int64
	var isCalling atomic.Bool
	goTimes(t, lane, taskCount, func() {
		if startedCount.Add(1) == taskCount-10 {
			handoffCount := e.Stats().Handoffs
			isCalling.Store(true)
			computeUntil(func() bool { return e.Stats().Handoffs > handoffCount }) // The caller of Do waits for a slot.
		}
	})
	must(t, runAsTask(e, func() {
		lane.SetLimit(1)
		computeUntil(isCalling.Load)
		must(t, doPlain(t.Context(), lane, func() { assertEqual(t, "tasks started before Do", startedCount.Load(), taskCount) }))
	}))
}
