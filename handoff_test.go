package gmp_test

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func TestBlockHandsOffItsProcAtOnce(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start := newExecutor(100), time.Now()
		defer e.Close()
		goTimes(t, e, 300, func() { sleepInBlock(time.Second) })
		e.Wait()
		must(t, runAsTask(e, func() {
			var children sync.WaitGroup
			children.Add(3)
			goTimes(t, e, 3, children.Done)
			gmp.Block(children.Wait)
		}))
		assertEqual(t, "elapsed time", time.Since(start), 3*time.Second)
	})
}

func TestBlockNestsAndReacquiresItsProcDuringAPanic(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		must(t, e.Go(func() {
			defer func() {
				assertEqual[any](t, "recovered value", recover(), io.EOF)
				assertEqual(t, "Running after the panic", e.Stats().Running, 1)
			}()
			defer gmp.Block(func() { assertEqual(t, "Blocked during the panic", e.Stats().Blocked, 1) })
			gmp.Block(func() {
				gmp.Block(func() {})
				assertEqual(t, "Blocked after the inner Block", e.Stats().Blocked, 1)
				gmp.Block(panicWithEOF)
			})
		}))
		e.Close()
	})
}

func TestHandoffsCountsOnlyBlockInATask(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		callExternally := func(int) {
			gmp.Yield()
			value, err := gmp.BlockValue(func() (int, error) { return 7, io.EOF })
			assertEqual(t, "BlockValue", [2]any{value, err}, [2]any{7, io.EOF})
		}
		callExternally(0)
		e := gmp.New(gmp.WithProcs(1))
		must(t, e.Go(func() { runConcurrently(1, callExternally) }))
		e.Wait()
		assertEqual(t, "Handoffs", e.Stats().Handoffs, 0)
		must(t, e.Go(func() { must(t, e.Go(func() {})); sleepInBlock(time.Second) }))
		e.Close()
		assertEqual(t, "Handoffs", e.Stats().Handoffs, 1)
	})
}

func TestResumingTasksAndQueuedTasksBothProgress(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(18)
		var queuedRunCount, resumedCount atomic.Int64
		goTimes(t, e, 16, func() {
			for queuedRunCount.Load() < 20 {
				gmp.Block(runtime.Gosched)
			}
			resumedCount.Add(1)
		})
		must(t, e.Go(respawnUntil(t, e, 1, func() bool { return resumedCount.Load() == 16 })))
		goTimes(t, e, 20, func() { queuedRunCount.Add(1) })
		e.Close()
		assertEqual(t, "resumed tasks", resumedCount.Load(), 16)
	})
}

func TestChainOfBlockingTasksStarvesNoExternalTask(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, gate := gmp.New(gmp.WithProcs(1)), make(chan struct{})
		defer e.Close()
		defer close(gate)
		var length atomic.Int64
		started := make(chan int64, 1)
		var link func()
		link = func() {
			n := length.Add(1)
			if n == 5 {
				runConcurrently(1, func(int) { must(t, e.Go(func() { started <- length.Swap(1000) })) })
			}
			if n < 1000 {
				must(t, e.Go(link))
			}
			receiveInBlock(gate)
		}
		must(t, e.Go(link))
		assertEqual(t, "started before the chain ended", <-started < 1000, true)
	})
}

// Every proc is held by a task that needs the resuming task's lock.
func TestTaskResumesWhenEveryProcWaitsForIt(t *testing.T) {
	failOnHang(t)
	for _, lock := range []func(*sync.Mutex){(*sync.Mutex).Lock, func(mu *sync.Mutex) { computeUntil(mu.TryLock) }} {
		for _, limit := range []int{3, 100} {
			e := newFactory(2)(limit)
			var mu sync.Mutex
			var started sync.WaitGroup
			started.Add(2)
			must(t, e.Go(func() {
				mu.Lock()
				defer mu.Unlock()
				goTimes(t, e, 2, func() { started.Done(); lock(&mu); mu.Unlock() })
				gmp.Block(started.Wait)
			}))
			e.Close()
			assertTaskTotals(t, e, 3, 0)
		}
	}
}

// See cockroachdb/cockroach PR 69337. A channel is the lock, because a
// sync.Mutex stops fake time. No task overruns its time slice.
func TestLockHeldAcrossBlockCostsMilliseconds(t *testing.T) {
	const taskCount = 100
	assertFakeDuration(t, taskCount*5*time.Millisecond, func(t *testing.T) {
		e, lock := gmp.New(gmp.WithProcs(2), gmp.WithLimit(8), gmp.WithTimeSlice(time.Hour)), make(chan struct{}, 1)
		defer e.Close()
		goTimes(t, e, taskCount, func() { lock <- struct{}{}; sleepInBlock(time.Millisecond); <-lock })
	})
}

func TestComputingTasksStayWithinTwiceProcs(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	const procs = 2
	for name, wait := range map[string]func(*gmp.Executor){
		"no wait": func(*gmp.Executor) {},
		"Block":   func(*gmp.Executor) { sleepInBlock(time.Millisecond) },
		"future": func(e *gmp.Executor) {
			_, _ = submitFunc(e, func() { sleepInBlock(time.Millisecond) }).Wait(t.Context())
		},
	} {
		for _, method := range []string{"Go", "Do"} {
			t.Run(name+"/"+method, func(t *testing.T) {
				failOnHang(t)
				e := gmp.New(gmp.WithProcs(procs), gmp.WithTimeSlice(time.Millisecond))
				defer e.Close()
				var computing computeGauge
				deadline := time.Now().Add(50 * time.Millisecond)
				bulkMethods[method](t, e, 16, func() {
					wait(e)
					computing.during(func() { computeUntil(func() bool { return time.Now().After(deadline) }) })
				})
				if computing.assertAtMost(t, 2*procs); name == "no wait" {
					computing.assertAtMost(t, procs)
				}
			})
		}
	}
}

// The long tasks end only after the started one. See rayon-rs/rayon 957.
func TestStartedTaskProgressesBesideLaterLongTasks(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	for name, step := range map[string]func(*gmp.Executor){
		"Block": func(*gmp.Executor) { sleepInBlock(100 * time.Microsecond) },
		"For": func(e *gmp.Executor) {
			must(t, gmp.For(t.Context(), e, 8, func(context.Context, int) error { spinFor(time.Millisecond / 2); return nil }))
		},
	} {
		for _, procs := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s/procs=%d", name, procs), func(t *testing.T) {
				failOnHang(t)
				e := gmp.New(gmp.WithProcs(procs), gmp.WithTimeSlice(time.Millisecond))
				defer e.Close()
				var isDone atomic.Bool
				must(t, runAsTask(e, func() {
					defer isDone.Store(true)
					runConcurrently(1, func(int) { goTimes(t, e, 2*procs-1, func() { computeUntil(isDone.Load) }) })
					for range 15 {
						step(e)
					}
				}))
			})
		}
	}
}

func TestYieldKeepsItsSlotAndNeedsAnOverrun(t *testing.T) {
	failOnHang(t)
	for _, e := range []*gmp.Executor{
		newFactory(1)(1, gmp.WithTimeSlice(time.Millisecond)),
		gmp.NewPool(1, gmp.WithTimeSlice(time.Millisecond)),
		newFactory(1)(2, gmp.WithTimeSlice(time.Hour)),
	} {
		if e.Stats().Limit == 2 && !canReadGoroutineStatus {
			continue // That build may retake the proc of a computing task.
		}
		var hasChildRun atomic.Bool
		must(t, runAsTask(e, func() {
			must(t, e.Go(func() { hasChildRun.Store(true) }))
			for range 20 {
				spinFor(time.Millisecond)
				gmp.Yield()
			}
			assertEqual(t, "child ran", hasChildRun.Load(), false)
		}))
		e.Close()
	}
}

// Each task returns only after all have started, and the queue is never empty.
func TestYieldLetsQueuedTasksStartAndIsNotStarved(t *testing.T) {
	failOnHang(t)
	const taskCount = 4
	e := gmp.New(gmp.WithProcs(1), gmp.WithTimeSlice(time.Millisecond))
	var startedCount, finishedCount atomic.Int64
	goTimes(t, e, taskCount, func() {
		startedCount.Add(1)
		computeUntil(func() bool { gmp.Yield(); return startedCount.Load() == taskCount })
		finishedCount.Add(1)
	})
	must(t, e.Go(respawnUntil(t, e, 1, func() bool { return finishedCount.Load() == taskCount })))
	e.Close()
	assertEqual(t, "finished tasks", finishedCount.Load(), taskCount)
}

// The recursion is too deep to finish, so it must yield to the task that ends it.
func TestJoinRecursionYields(t *testing.T) {
	failOnHang(t)
	for round := range 8 {
		e := gmp.New(gmp.WithProcs(1+round&1), gmp.WithTimeSlice(time.Millisecond))
		var hasReachedLeaf, isDone atomic.Bool
		var fork func(depth int) int
		fork = func(depth int) int {
			switch {
			case depth == 0 || isDone.Load():
				hasReachedLeaf.Store(true)
			case round&2 == 0:
				gmp.Join(e, func() { fork(depth - 1) }, func() { fork(depth - 1) })
			default:
				gmp.JoinFunc(e, fork, depth-1, depth-1)
			}
			return 0
		}
		runConcurrently(2, func(role int) {
			switch {
			case role == 0:
				computeUntil(hasReachedLeaf.Load)
				waitForStats(e, func(s gmp.Stats) bool { return s.IdleProcs == 0 })
				must(t, e.Go(func() { isDone.Store(true) }))
			case round&4 == 0:
				must(t, runAsTask(e, func() { fork(60) }))
			default:
				fork(60)
			}
		})
		e.Close()
	}
}

func TestTaskStartsAfterSetProcsBelowBlockedCount(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(2))
		defer e.Close()
		defer parkTasks(t, e, 2)()
		synctest.Wait()
		e.SetProcs(1)
		must(t, runAsTask(e, func() {}))
	})
}

func TestTaskStartsAfterASurplusProcIsReleased(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(2))
		defer e.Close()
		defer parkTasks(t, e, 1)()
		var isStopped atomic.Bool
		started := make(chan struct{})
		must(t, e.Go(func() { close(started); computeUntil(isStopped.Load) }))
		<-started
		e.SetProcs(1)
		queued := submitFunc(e, func() {})
		isStopped.Store(true)
		must(t, waitForError(queued))
	})
}

// The proc of a resuming task that finishes must return to the long task that it came from.
func TestResumingTasksInSequenceEachGetAProcBesideLongTasks(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	for _, method := range []string{"Go", "Do"} {
		t.Run(method, func(t *testing.T) {
			failOnHang(t)
			e := gmp.New(gmp.WithProcs(1), gmp.WithTimeSlice(time.Millisecond))
			var submitter sync.WaitGroup
			defer submitter.Wait()
			defer e.Close()
			var isStopped atomic.Bool
			defer isStopped.Store(true)
			releases := []func(){parkTasks(t, e, 1), parkTasks(t, e, 1), parkTasks(t, e, 1)}
			var computing computeGauge
			submitter.Go(func() {
				bulkMethods[method](t, e, 4, func() { computing.during(func() { computeUntil(isStopped.Load) }) })
			})
			waitForStats(e, func(s gmp.Stats) bool { return s.Queued == 3 && computing.now.Load() == 1 })
			for i, release := range releases {
				release()
				waitForStats(e, func(s gmp.Stats) bool { return s.Completed > uint64(i) })
			}
			computing.assertAtMost(t, 1)
		})
	}
}
