package gmp_test

import (
	"context"
	"fmt"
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

func TestOptionsSetProcsAndLimit(t *testing.T) {
	failOnHang(t)
	resized := gmp.NewPool(2)
	resized.SetLimit(9)
	for name, c := range map[string]struct {
		e            *gmp.Executor
		procs, limit int
	}{
		"defaults":       {gmp.New(gmp.Option{}), runtime.GOMAXPROCS(0), 4096},
		"later option":   {gmp.New(gmp.WithProcs(9), gmp.WithProcs(3), gmp.WithLimit(5)), 3, 5},
		"pool":           {gmp.NewPool(7), 7, 7},
		"resized pool":   {resized, 9, 9},
		"unbounded pool": {gmp.NewPool(gmp.Unbounded, gmp.WithQueueSize(gmp.Unbounded)), gmp.Unbounded, gmp.Unbounded},
	} {
		goTimes(t, c.e, 100, func() {})
		c.e.Close()
		s := c.e.Stats()
		assertEqual(t, name+": Procs and Limit", [2]int{s.Procs, s.Limit}, [2]int{c.procs, c.limit})
		assertTaskTotals(t, c.e, 100, 0)
	}
}

func TestMisusePanicNamesItsCause(t *testing.T) {
	failOnHang(t)
	e, pool := gmp.New(), gmp.NewPool(1)
	for cause, calls := range map[string][]func(){
		"Block":           {func() { gmp.Block(nil) }, func() { _, _ = gmp.BlockValue[int](nil) }},
		"WithProcs":       {func() { gmp.New(gmp.WithProcs(0)) }},
		"WithWeight":      {func() { e.NewLane(gmp.WithWeight(0)) }},
		"WithQueueSize":   {func() { gmp.New(gmp.WithQueueSize(-1)) }},
		"WithTimeSlice":   {func() { gmp.New(gmp.WithTimeSlice(0)) }},
		"WithIdleTimeout": {func() { gmp.New(gmp.WithIdleTimeout(-1)) }},
		"Unbounded":       {func() { gmp.New(gmp.WithLimit(0)) }, func() { gmp.NewPool(0) }, func() { gmp.NewPool(-1) }},
		"SetLimit":        {func() { e.SetLimit(-1) }},
		"SetProcs":        {func() { e.SetProcs(0) }},
		"pool":            {func() { pool.SetProcs(2) }, func() { gmp.NewPool(2, gmp.WithProcs(2)) }},
		"lane":            {func() { e.NewLane().SetProcs(2) }, func() { e.NewLane(gmp.WithProcs(2)) }},
		"nil":             {func() { _ = e.Shutdown(noContext) }, func() { _, _ = submitFunc(pool, func() {}).Wait(noContext) }},
	} {
		for _, call := range calls {
			assertMisusePanic(t, cause, call)
		}
	}
	for _, e := range []*gmp.Executor{nil, {}} {
		for _, call := range []func(){
			e.Wait, e.Stop, e.Close, func() { _ = e.Shutdown(t.Context()) }, func() { e.Stopped() }, func() { e.Stats() }, func() { e.InFlight() },
			func() { e.Queued() }, func() { e.SetLimit(1) }, func() { e.SetProcs(1) }, func() { e.NewLane() },
		} {
			assertMisusePanic(t, "Executor", call)
		}
	}
	for _, f := range []*gmp.Future[int]{nil, {}} {
		assertMisusePanic(t, "Future", func() { _ = waitForError(f) })
		assertMisusePanic(t, "Future", func() { f.Done() })
	}
	for _, k := range []*gmp.Keyed[int]{nil, {}} {
		assertMisusePanic(t, "Keyed", func() { _ = k.Go(0, func() {}) })
		assertMisusePanic(t, "Keyed", func() { _ = k.TryGo(0, func() {}) })
		assertMisusePanic(t, "Keyed", func() { _ = k.GoContext(t.Context(), 0, func(context.Context) {}) })
		assertMisusePanic(t, "Keyed", func() { gmp.SubmitKeyed(t.Context(), k, 0, withNoResult(func() {})) })
	}
	must(t, e.Go(func() {
		assertMisusePanic(t, "Wait", e.Wait)
		gmp.Block(func() { assertMisusePanic(t, "Wait", e.Wait) })
		pool.Close() // The task is external to pool.
	}))
	e.Close()
	assertTaskTotals(t, e, 1, 0)
}

func TestIdleExecutorAcceptsLimitPlusQueueSize(t *testing.T) {
	for kind, newExecutor := range map[string]func(limit int, size gmp.Option) (root, e *gmp.Executor){
		"pool": func(limit int, size gmp.Option) (_, _ *gmp.Executor) { e := gmp.NewPool(limit, size); return e, e },
		"New": func(limit int, size gmp.Option) (_, _ *gmp.Executor) {
			e := newFactory(limit)(limit, size)
			return e, e
		},
		"lane": func(limit int, size gmp.Option) (_, _ *gmp.Executor) {
			e := gmp.NewPool(2 * limit)
			return e, e.NewLane(gmp.WithLimit(limit), size)
		},
		"nested lane": func(limit int, size gmp.Option) (_, _ *gmp.Executor) {
			e := gmp.NewPool(2 * limit)
			return e, e.NewLane(gmp.WithLimit(limit)).NewLane(gmp.WithLimit(2*limit), size)
		},
	} {
		for _, c := range [][2]int{{1, 0}, {1, 1}, {3, 0}, {3, 16}, {100, 0}, {100, 256}} {
			limit, size := c[0], c[1]
			t.Run(fmt.Sprintf("%s/limit=%d/queue=%d", kind, limit, size), func(t *testing.T) {
				runInBubble(t, func(t *testing.T) {
					root, e := newExecutor(limit, gmp.WithQueueSize(size))
					defer root.Close()
					g, _ := gmp.NewGroup(t.Context(), e)
					keyed, key := gmp.NewKeyed[int](e), 0
					for name, trySubmit := range map[string]func(task func()) bool{
						"TryGo":       func(task func()) bool { return e.TryGo(task) == nil },
						"TrySubmit":   func(task func()) bool { f, _ := gmp.TrySubmit(t.Context(), e, withNoResult(task)); return f != nil },
						"Group.TryGo": func(task func()) bool { return g.TryGo(func() error { task(); return nil }) },
						"Keyed.TryGo": func(task func()) bool { key++; return keyed.TryGo(key, task) == nil },
					} {
						gate, acceptedCount := make(chan struct{}), 0
						for acceptedCount <= limit+size && trySubmit(func() { <-gate }) {
							acceptedCount++
						}
						assertEqual(t, "tasks accepted by "+name, acceptedCount, limit+size)
						close(gate)
						e.Wait()
					}
				})
			})
		}
	}
}

func TestFullQueueRejectsOrBlocksExternalCallers(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for size, option := range map[int]gmp.Option{0: gmp.WithQueueSize(0), 5: gmp.WithQueueSize(5), 257: gmp.WithQueueSize(257), 4096: {}} {
			e, forbidden := newExecutor(2, option), newForbiddenTask(t)
			release := parkTasks(t, e, 2)
			goTimes(t, e, size, func() {})
			assertEqual(t, "TryGo", e.TryGo(forbidden), gmp.ErrFull)
			future, err := gmp.TrySubmit(t.Context(), e, withNoResult(forbidden))
			assertEqual(t, "TrySubmit", [2]any{future == nil, err}, [2]any{true, gmp.ErrFull})

			blocked, start := goAsync(e, func() {}), time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			assertEqual(t, "GoContext", e.GoContext(ctx, func(context.Context) { forbidden() }), context.DeadlineExceeded)
			cancel()
			assertEqual(t, "time in GoContext", time.Since(start), time.Second)
			assertEqual(t, "Go returned", len(blocked), 0)
			assertEqual(t, "Queued", e.Queued(), size)
			release()
			must(t, <-blocked)
			e.Close()
			assertTaskTotals(t, e, size+3, 0)
			assertEqual(t, "Rejected", e.Stats().Rejected, 3)
		}
	})
}

func TestBlockedSubmittersAreAcceptedInArrivalOrder(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 1, 16, 300}, func(t *testing.T, e *gmp.Executor, size int) {
		gate := make(chan struct{})
		defer close(gate)
		task := func() { <-gate }
		goTimes(t, e, 1+size, task)
		var results []<-chan error
		for range 8 {
			results = append(results, goAsync(e, task))
		}
		for i, result := range results {
			gate <- struct{}{}
			time.Sleep(time.Millisecond)
			assertEqual(t, fmt.Sprint("caller ", i, " returned"), len(result), 1)
		}
	})
}

// See panjf2000/ants 197.
func TestInternalCallerIgnoresQueueSizeExceptInTryGo(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 1, 300}, func(t *testing.T, e *gmp.Executor, _ int) {
		runCount := 0
		var external <-chan error
		must(t, runAsTask(e, func() {
			goTimes(t, e, 1000, func() { runCount++ })
			gmp.Block(func() { must(t, e.GoContext(t.Context(), func(context.Context) { runCount++ })) })
			assertEqual(t, "TryGo", e.TryGo(newForbiddenTask(t)), gmp.ErrFull)
			external = goAsync(e, func() {})
			assertEqual(t, "Go returned in a goroutine that the task started", len(external), 0)
			assertEqual(t, "tasks run inline", runCount, 0)
		}))
		must(t, <-external)
		e.Wait()
		assertEqual(t, "run count", runCount, 1001)
	})
}

func TestTaskOfAnotherExecutorBlocksWithoutItsProc(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		full, other := gmp.NewPool(1, gmp.WithQueueSize(0)), gmp.New(gmp.WithProcs(1))
		defer full.Close()
		defer other.Close()
		defer parkTasks(t, full, 1)()
		goTimes(t, other, 3, func() { must(t, full.Go(func() {})) })
		synctest.Wait()
		assertEqual(t, "Blocked", other.Stats().Blocked, 3)
	})
}

func TestTaskRunByItsWaiterFreesItsCapacity(t *testing.T) {
	forEachQueueSize(t, 1, []int{8}, func(t *testing.T, e *gmp.Executor, size int) {
		must(t, runAsTask(e, func() {
			for range size / 2 {
				future := submitFunc(e, func() {})
				must(t, e.Go(func() {}))
				must(t, waitForError(future))
			}
			for range size / 2 {
				must(t, e.TryGo(func() {}))
			}
			assertErrorIs(t, e.TryGo(newForbiddenTask(t)), gmp.ErrFull)
		}))
	})
}

func TestSlotIsFreeWhenAWaitReturns(t *testing.T) {
	for name, wait := range map[string]func(*gmp.Executor, *gmp.Future[int]){
		"Future.Wait":   func(_ *gmp.Executor, f *gmp.Future[int]) { _ = waitForError(f) },
		"Executor.Wait": func(e *gmp.Executor, _ *gmp.Future[int]) { e.Wait() },
	} {
		t.Run(name, func(t *testing.T) {
			failOnHang(t)
			pool := gmp.NewPool(1, gmp.WithQueueSize(0))
			defer pool.Close()
			for _, e := range []*gmp.Executor{pool, pool.NewLane()} {
				for round := range scaleDown(100_000) {
					future, err := gmp.TrySubmit(t.Context(), e, withNoResult(func() {}))
					if err != nil {
						t.Fatalf("round %d: %v", round, err)
					}
					wait(e, future)
				}
			}
		})
	}
}

func TestTaskWithAFreeSlotIsInFlightAtOnce(t *testing.T) {
	failOnHang(t)
	for _, size := range sampleQueueSizes {
		e, gate := gmp.NewPool(1000, gmp.WithQueueSize(size)), make(chan struct{})
		goTimes(t, e, 500, func() { <-gate })
		assertEqual(t, "Queued and InFlight", [2]int{e.Queued(), e.InFlight()}, [2]int{0, 500})
		close(gate)
		e.Close()
	}
}

func TestPausedExecutorWithNoQueueAcceptsNothing(t *testing.T) {
	forEachQueueSize(t, 2, []int{0}, func(t *testing.T, e *gmp.Executor, _ int) {
		e.SetLimit(0)
		assertEqual(t, "TryGo", e.TryGo(newForbiddenTask(t)), gmp.ErrFull)
		result := goAsync(e, func() {})
		e.Wait() // A blocked submitter has no accepted task.
		assertEqual(t, "Submitted", e.Stats().Submitted, 0)
		e.SetLimit(1)
		must(t, <-result)
	})
}

func TestBlockedSubmitterIsNotStarvedByResubmittingTasks(t *testing.T) {
	forEachQueueSize(t, 2, []int{0, 1, 16, 300}, func(t *testing.T, e *gmp.Executor, size int) {
		var budget atomic.Int64
		budget.Store(int64(10 * (size + 100)))
		respawn := respawnUntil(t, e, 1, func() bool { sleepInBlock(time.Millisecond); return budget.Add(-1) <= 0 })
		must(t, runAsTask(e, func() { goTimes(t, e, size+14, respawn) }))
		must(t, e.Go(func() {}))
		assertEqual(t, "accepted while the queue was full", budget.Swap(0) > 0, true)
	})
}

func TestLimitOfOneStartsTasksInAcceptanceOrder(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, size := range sampleQueueSizes {
			e := newExecutor(1, gmp.WithQueueSize(size))
			var order []int
			for i := range 300 {
				task := func() { gmp.Block(func() { order = append(order, i) }) }
				runConcurrently(1, func(int) { // The order holds across goroutines.
					if e.TryGo(task) != nil {
						must(t, e.GoContext(t.Context(), func(context.Context) { task() }))
					}
				})
				if i%7 == 0 {
					e.SetLimit(0)
					e.SetLimit(1)
				}
			}
			e.Close()
			assertSequence(t, order, 300)
		}
	})
}

// In a standing backlog, no task waits much longer than in a channel. See panjf2000/ants 68.
// It runs outside a bubble, where the worker takes short tasks in batches.
func TestPoolOfOneKeepsOrderAcrossBatches(t *testing.T) {
	failOnHang(t)
	e := gmp.NewPool(1)
	taskCount, startedCount, misorderedCount := scaleDown(100_000), 0, 0
	for index := range taskCount {
		must(t, e.Go(func() {
			if index != startedCount {
				misorderedCount++
			}
			switch startedCount++; index % 1000 {
			case 300:
				must(t, e.Go(func() {}))
			case 700:
				gmp.Block(runtime.Gosched)
			}
		}))
	}
	e.Close()
	assertEqual(t, "started tasks", startedCount, taskCount)
	assertEqual(t, "tasks that started out of order", misorderedCount, 0)
}

func TestExternalTasksStartNearlyInAcceptanceOrder(t *testing.T) {
	const limit, backlog = 16, 500
	forEachQueueSize(t, limit, []int{256, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		var startedCount, lateCount atomic.Int64
		unfinished := make(chan struct{}, limit+backlog)
		for i := range int64(3 * backlog) {
			unfinished <- struct{}{}
			must(t, e.Go(func() {
				if startedCount.Add(1)-i > backlog/5 {
					lateCount.Add(1)
				}
				if sleepInBlock(time.Millisecond); i%50 == 0 {
					sleepInBlock(75 * time.Millisecond)
				}
				<-unfinished
			}))
		}
		e.Wait()
		assertEqual(t, "tasks overtaken by a fifth of the backlog", lateCount.Load(), 0)
	})
}

// See panjf2000/ants 205.
func TestSetLimitAppliesToQueuedTasks(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, gate := newExecutor(1), make(chan struct{})
		defer e.Close()
		defer close(gate)
		assertBlocked := func(expected int) {
			t.Helper()
			synctest.Wait()
			assertEqual(t, "Blocked", e.Stats().Blocked, expected)
		}
		goTimes(t, e, 1000, func() { receiveInBlock(gate) })
		assertBlocked(1)
		e.SetLimit(4)
		assertBlocked(4)
		assertEqual(t, "queued tasks have no worker", e.Stats().Workers < 20, true)
		e.SetLimit(2)
		for _, expected := range []int{3, 2, 2, 2} {
			gate <- struct{}{}
			assertBlocked(expected)
		}
	})
}

func TestPauseAppliesToSearchingWorkers(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		defer e.Close()
		for range 100 {
			var hasRun atomic.Bool
			goTimes(t, e, 8, func() {})
			e.SetLimit(0)
			must(t, e.Go(func() { hasRun.Store(true) }))
			synctest.Wait()
			assertEqual(t, "ran during the pause", hasRun.Load(), false)
			e.SetLimit(4)
			e.Wait()
			assertEqual(t, "ran after the pause", hasRun.Load(), true)
		}
	})
}

// See alitto/pond 2.
func TestPoolRunsItsSizeAtOnceWithoutBlock(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		for _, size := range sampleQueueSizes {
			const n = 300
			e, barrier := gmp.NewPool(n, gmp.WithQueueSize(size)), newBarrier(n)
			goTimes(t, e, n/3, func() { goTimes(t, e, 2, barrier); barrier() })
			e.Close()
			assertTaskTotals(t, e, n, 0)
		}
	})
}

// assertComputeConcurrency checks that exactly procs tasks compute at once. Fake
// time does not advance meanwhile, so no task overruns its time slice.
func assertComputeConcurrency(t *testing.T, e *gmp.Executor, procs int) {
	t.Helper()
	assertEqual(t, "Procs", e.Stats().Procs, procs)
	var computing computeGauge
	goTimes(t, e, 50, func() {
		for range 3 {
			computing.during(func() {
				for runtime.Gosched(); int(computing.peak.Load()) < procs; {
					runtime.Gosched()
				}
			})
			gmp.Block(runtime.Gosched)
		}
	})
	e.Wait()
	computing.assertAtMost(t, procs)
}

func TestProcsFollowGOMAXPROCSUnlessSet(t *testing.T) {
	useGOMAXPROCS(t, 1)
	runInBubble(t, func(t *testing.T) {
		following, withOption, withCall := gmp.New(), gmp.New(gmp.WithProcs(1)), gmp.New()
		for _, e := range []*gmp.Executor{following, withOption, withCall} {
			defer e.Close()
		}
		for _, procs := range []int{3, 2} {
			runtime.GOMAXPROCS(procs)
			withCall.SetProcs(2*procs - 2)
			for e, expected := range map[*gmp.Executor]int{following: procs, following.NewLane(): procs, withOption: 1, withCall: 2*procs - 2} {
				for range 200 { // An idle executor need not notice the change.
					must(t, runAsTask(e, func() { time.Sleep(10 * time.Millisecond) }))
				}
				time.Sleep(time.Minute)
				assertComputeConcurrency(t, e, expected)
			}
		}
	})
}

// See alitto/pond 12 and 108, and panjf2000/ants 154.
func TestGaugesStayInRangeDuringResizes(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		const limit, taskCount = 8, 1600
		for _, size := range []int{0, 5, 257} {
			e, pollCount := newExecutor(limit, gmp.WithQueueSize(size)), 0
			var inFlight concurrencyTracker
			go runConcurrently(16, func(int) { goTimes(t, e, taskCount/32, func() { inFlight.visit(); must(t, e.Go(func() {})) }) })
			waitForStats(e, func(s gmp.Stats) bool {
				pollCount++
				e.SetLimit(pollCount % (limit + 1))
				if !strings.HasSuffix(t.Name(), "NewPool") {
					e.SetProcs(1 + pollCount%32)
				}
				gauges := append(s.LocalQueues, s.Procs, s.IdleProcs, s.Workers, s.SpinningWorkers, s.IdleWorkers, s.Running, s.Blocked,
					s.GlobalQueue, s.Queued-s.GlobalQueue, limit-s.Running-s.Blocked, e.Queued(), e.InFlight(), limit-e.InFlight())
				if slices.Min(gauges) < 0 || s.Completed > s.Submitted {
					t.Errorf("out of range: %v in %#v", gauges, s)
				}
				return s.Completed == taskCount || t.Failed()
			})
			e.Close()
			inFlight.assertAtMost(t, limit)
		}
	})
}

func TestInFlightAndQueuedMatchStats(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, gate := newExecutor(3), make(chan struct{})
		lane, wait := e.NewLane(), func() { receiveInBlock(gate) }
		assertGauges := func(e *gmp.Executor, inFlight, queued int) {
			t.Helper()
			synctest.Wait()
			s := e.Stats()
			assertEqual(t, "InFlight and Queued", [4]int{e.InFlight(), e.Queued(), s.Running + s.Blocked, s.Queued}, [4]int{inFlight, queued, inFlight, queued})
			assertEqual(t, "allocations", testing.AllocsPerRun(100, func() { e.InFlight(); e.Queued(); e.Stopped() }), 0)
		}
		keyed := gmp.NewKeyed[int](lane)
		for range 3 {
			must(t, keyed.Go(0, wait))
		}
		assertGauges(lane, 1, 2)
		doInBackground(t.Context(), e, wait)
		must(t, e.Go(func() { goTimes(t, e, 5, func() {}); <-gate }))
		assertGauges(e, 3, 7)
		doInBackground(t.Context(), lane, func() {})
		must(t, e.GoAfter(t.Context(), time.Hour, func(context.Context) {}))
		assertGauges(e, 3, 8)
		assertGauges(lane, 1, 3)
		close(gate)
		e.Close()
		assertGauges(e, 0, 0)
		assertGauges(lane, 0, 0)
	})
}

// See tokio-rs/tokio 4941.
func TestIdleProcStealsFromAComputingTask(t *testing.T) {
	failOnHang(t)
	for _, e := range []*gmp.Executor{gmp.New(gmp.WithProcs(2)), gmp.New(gmp.WithProcs(8)), gmp.NewPool(2)} {
		must(t, e.Go(func() {
			for range 50 {
				var finishedCount atomic.Int64
				goTimes(t, e, 10, func() { finishedCount.Add(1) })
				computeUntil(func() bool { return finishedCount.Load() == 10 })
			}
		}))
		e.Close()
		if stats := e.Stats(); len(stats.LocalQueues) > 1 { // A pool on one core has one ring.
			assertEqual(t, "Steals > 0", stats.Steals > 0, true)
		}
	}
}

// The other worker always has a task of its own, and the limit allows no third.
func TestChildOfALongTaskRunsOnABusyProc(t *testing.T) {
	failOnHang(t)
	e, barrier := newFactory(2)(2), newBarrier(2)
	var hasChildRun atomic.Bool
	must(t, e.Go(func() { barrier(); respawnUntil(t, e, 1, hasChildRun.Load)() }))
	must(t, e.Go(func() {
		barrier()
		must(t, e.Go(func() { hasChildRun.Store(true) }))
		computeUntil(hasChildRun.Load)
	}))
	e.Close()
	assertEqual(t, "child ran", hasChildRun.Load(), true)
}

func TestFullRingOverflowsToTheGlobalQueue(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := newFactory(1)(1)
		defer e.Close()
		must(t, runAsTask(e, func() {
			goTimes(t, e, 2000, func() {})
			s := e.Stats()
			assertEqual(t, "GlobalQueue + LocalQueues[0]", s.GlobalQueue+s.LocalQueues[0], 2000)
			assertEqual(t, "both are in use", s.GlobalQueue > 0 && s.LocalQueues[0] > 0, true)
		}))
		e.Wait()
		assertEqual(t, "Overflows > 0", e.Stats().Overflows > 0, true)
	})
}

// Fake time does not advance, so no timer helps. See tokio-rs/tokio PR 5712 and PR 8029.
func TestResubmittingTasksStarveNoQueuedTask(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, fanOut := range []int{0, 1, 2, 300} {
			e, waitingCount, budget := newExecutor(1, gmp.WithQueueSize(gmp.Unbounded)), 6, 20_000
			victim, isDone := func() { waitingCount-- }, func() bool { budget--; return waitingCount == 0 || budget <= 0 }
			load := respawnUntil(t, e, fanOut, isDone)
			if fanOut == 0 { // The load goes through the global queue.
				load = func() {
					if !isDone() {
						runConcurrently(1, func(int) { must(t, e.Go(load)) })
					}
				}
			}
			must(t, e.Go(func() {
				goTimes(t, e, 3, victim)
				goTimes(t, e, 2, load)
				runConcurrently(3, func(int) { must(t, e.Go(victim)) })
			}))
			e.Wait()
			e.Close()
			assertEqual(t, fmt.Sprint("queued tasks ran during the load, at fan-out ", fanOut), budget > 0, true)
		}
	})
}

// A lost wake-up blocks every goroutine, and so advances fake time. See alitto/pond PR 83.
func TestSubmitWakesAParkingOrRetiringWorker(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, size := range sampleQueueSizes {
			e := newExecutor(2, gmp.WithQueueSize(size), gmp.WithIdleTimeout(2*time.Millisecond))
			for i := range 300 {
				time.Sleep(time.Duration(max(i%10-5, 0)) * time.Millisecond)
				start := time.Now()
				goTimes(t, e, i%8, func() {})
				must(t, runAsTask(e, func() {}))
				assertEqual(t, "start delay", time.Since(start), 0)
			}
			e.Close()
		}
	})
}

// See panjf2000/ants 212.
func TestConstructorsStartNoGoroutine(t *testing.T) {
	assertSubprocessSucceeds(t, func() {
		gmp.New().Wait()
		gmp.NewPool(100).Stats()
		if stacks := dumpStacks(); strings.Contains(stacks, "created by github.com/gmp/gmp.") {
			t.Errorf("gmp started a goroutine:\n%s", stacks)
		}
	})
}

// The executor is never closed, and the bubble fails if a goroutine outlives it.
func TestWorkersAreReusedUntilTheIdleTimeout(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1000, gmp.WithIdleTimeout(time.Minute))
		assertWorkers := func(when string, lo, hi int) {
			if n := e.Stats().Workers; n < lo || n > hi {
				t.Errorf("%s: %d workers, expected %d to %d", when, n, lo, hi)
			}
		}
		for range 2 {
			for range 20 {
				parkTasks(t, e, 50)()
				e.Wait()
			}
			time.Sleep(59 * time.Second)
			assertWorkers("before the timeout", 50, 100)
			for range 150 {
				must(t, e.Go(func() {}))
				time.Sleep(time.Second)
			}
			assertWorkers("at a low rate", 1, 10)
			time.Sleep(2 * time.Minute)
			assertWorkers("after the timeout", 0, 0)
		}
	})
}

func TestUnclosedExecutorIsCollected(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4, gmp.WithIdleTimeout(time.Millisecond))
		parkTasks(t, e, 4)()
		waitForStats(e, func(s gmp.Stats) bool { return s.Workers == 0 })
		waitUntilCollected(weak.Make(e))
	})
}

func TestMemoryIsProportionalToUse(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		const burstSize, backlog = 1000, 200_000
		runBurst := func(e *gmp.Executor) {
			var callers sync.WaitGroup
			for range burstSize {
				must(t, e.Go(func() { time.Sleep(time.Minute) }))
				callers.Go(func() { must(t, doPlain(t.Context(), e, func() { time.Sleep(time.Minute) })) })
			}
			callers.Wait()
			time.Sleep(time.Hour)
		}
		runBurst(gmp.NewPool(gmp.Unbounded)) // The runtime retains the goroutines' records.
		before := readLiveHeapBytes()
		assertHeapGrowth := func(when string, maxBytes int) {
			if growth := readLiveHeapBytes() - before; growth > maxBytes {
				t.Errorf("%s: the heap grew by %d bytes, expected at most %d", when, growth, maxBytes)
			}
		}
		e := gmp.NewPool(100_000_000, gmp.WithQueueSize(100_000_000))
		defer e.Close()
		runBurst(e)
		assertHeapGrowth("idle after a burst", 400*burstSize)
		e.SetLimit(0)
		goTimes(t, e, backlog, func() {})
		assertHeapGrowth("with a backlog", 64*backlog)
		e.SetLimit(8)
		e.Wait()
		assertHeapGrowth("after the backlog", 400*burstSize+2*backlog)
	})
}

// A goroutine that wakes one in another bubble is a fatal error. Each round has
// more workers, so that any process-wide table grows.
func TestExecutorsInParallelBubblesAreIndependent(t *testing.T) {
	assertSubprocessSucceeds(t, func() {
		runtime.GOMAXPROCS(4)
		for size := 75; size <= 1200; size *= 2 {
			barrier := newBarrier(4)
			runConcurrently(4, func(i int) {
				t.Run("bubble", func(t *testing.T) {
					barrier()
					synctest.Test(t, func(t *testing.T) {
						e := []executorFactory{gmp.NewPool, newFactory(2)}[i%2](size)
						goTimes(t, e, size, newBarrier(size))
						e.Close()
						assertTaskTotals(t, e, size, 0)
					})
				})
			})
		}
	})
}

func TestExecutorFromOutsideABubblePanicsInsideIt(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	assertSubprocessSucceeds(t, func() {
		unused, used := gmp.New(), gmp.NewPool(2)
		must(t, runAsTask(used, func() {}))
		synctest.Test(t, func(t *testing.T) {
			for _, e := range []*gmp.Executor{unused, used} {
				assertMisusePanic(t, "synctest", func() { _ = runAsTask(e, func() {}) })
			}
		})
	})
}
