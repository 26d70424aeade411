package gmp_test

import (
	"context"
	"errors"
	"io"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/gmp/gmp"
)

func TestLaneTasksCountTowardEveryAncestor(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(5)
		defer e.Close()
		db := e.NewLane(gmp.WithLimit(3))
		writes, other := db.NewLane(gmp.WithLimit(1)), e.NewLane()
		var inRoot, inDB, inWrites concurrencyTracker
		for range 200 {
			must(t, e.Go(inRoot.visit))
			must(t, other.Go(inRoot.visit))
			must(t, db.Go(func() { inDB.during(inRoot.visit) }))
			must(t, writes.Go(func() { inWrites.during(func() { inDB.during(inRoot.visit) }) }))
		}
		e.Wait()
		inRoot.assertAtMost(t, 5)
		inDB.assertAtMost(t, 3)
		inWrites.assertAtMost(t, 1)
		db.Close()
		for lane, expected := range map[*gmp.Executor]int{e: 800, db: 400, writes: 200, other: 200} {
			assertTaskTotals(t, lane, expected, 0)
		}
	})
}

func TestLaneWithoutALimitFollowsItsAncestors(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		defer e.Close()
		lanes := map[*gmp.Executor]int{e.NewLane(): 50, e.NewLane().NewLane(): 50, e.NewLane(gmp.WithLimit(2)).NewLane(): 2}
		e.SetLimit(50)
		for lane, expected := range lanes {
			goTimes(t, lane, 60, func() { sleepInBlock(time.Second) })
			synctest.Wait()
			assertEqual(t, "InFlight", lane.InFlight(), expected)
			lane.Wait()
		}
	})
}

func TestFullOrPausedLaneDelaysNoOther(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(1), gmp.WithQueueSize(1))
		defer e.Close()
		full, paused := e.NewLane(gmp.WithLimit(1), gmp.WithQueueSize(100)), e.NewLane(gmp.WithQueueSize(100))
		defer parkTasks(t, full, 1)()
		paused.SetLimit(0)
		for _, lane := range []*gmp.Executor{full, paused} {
			goTimes(t, lane, 100, func() {})
			assertErrorIs(t, lane.TryGo(func() {}), gmp.ErrFull)
		}
		must(t, runAsTask(e, func() {}))
		must(t, runAsTask(e.NewLane(), func() {}))
		time.Sleep(time.Minute) // Idle workers exit.
		s := e.Stats()
		assertEqual(t, "Queued, Workers, Running and Rejected", [4]int{s.Queued, s.Workers, s.Running, int(s.Rejected)}, [4]int{200, 1, 0, 2})
		paused.SetLimit(1)
		paused.Wait()
		assertTaskTotals(t, paused, 100, 0)
	})
}

func TestLaneInheritsSettingsExceptItsName(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		panicCount, names := 0, make(chan string, 1)
		e := gmp.NewPool(3, gmp.WithName("root"), gmp.WithQueueSize(1),
			gmp.WithPanicHandler(func(*gmp.PanicError) { panicCount++ }),
			gmp.WithSlowTaskHandler(func(task gmp.SlowTask) { names <- task.ExecutorName }))
		defer e.Close()
		for name, lane := range map[string]*gmp.Executor{"": e.NewLane(), "db": e.NewLane(gmp.WithName("db"))} {
			assertPanicValue(t, runAsTask(lane, func() { time.Sleep(time.Second); panic("lane") }), "lane")
			assertEqual(t, "name", <-names, name)
			assertEqual(t, "Limit", lane.Stats().Limit, 3)
			lane.SetLimit(0)
			must(t, lane.TryGo(func() {}))
			assertErrorIs(t, lane.TryGo(func() {}), gmp.ErrFull)
		}
		assertEqual(t, "panic handler calls", panicCount, 2)
	})
}

func TestTaskSubmitsInternallyToEveryLaneAndWaitsForOthers(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, runCount := newExecutor(1, gmp.WithQueueSize(0)), 0
		defer e.Close()
		parent := e.NewLane()
		own, sibling := parent.NewLane(), parent.NewLane()
		must(t, runAsTask(own, func() {
			for _, lane := range []*gmp.Executor{e, parent, own} {
				must(t, lane.Go(func() {}))
				assertMisusePanic(t, "Wait", lane.Wait)
			}
			for _, lane := range []*gmp.Executor{sibling, own.NewLane()} {
				must(t, lane.Go(func() { runCount++ }))
				must(t, lane.NewLane().Go(func() { runCount++ }))
				lane.Wait()
			}
			assertEqual(t, "run count", runCount, 4)
			parent.Close() // This only starts the shutdown.
			must(t, sibling.Go(func() { runCount++ }))
		}))
		assertErrorIs(t, sibling.Go(func() {}), gmp.ErrClosed)
		parent.Close()
		assertEqual(t, "run count", runCount, 5)
	})
}

// The caller is a task of the parent, at the parent's limit or under it.
func TestContractCallIntoAnotherLane(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		for _, limit := range []int{1, 3} {
			e, start := c.newExecutor(limit), time.Now()
			outer := e.NewLane(gmp.WithLimit(1))
			inner := outer.NewLane()
			outer.SetLimit(0)
			time.AfterFunc(time.Minute, func() { outer.SetLimit(1) })
			var inLane concurrencyTracker
			var runCount atomic.Int64
			goTimes(t, e, 6, func() {
				must(t, c.runPlain(t.Context(), inner, 2, func() {
					assertEqual(t, "started after the pause", time.Since(start) >= time.Minute, true)
					inLane.during(func() { runCount.Add(1); sleepInBlock(time.Millisecond) })
				}))
			})
			e.Wait()
			assertEqual(t, "run count and peak", [2]int{int(runCount.Load()), inLane.peak}, [2]int{12, 1})
			if outer.Close(); !c.has(alwaysRuns) {
				must(t, runAsTask(e, func() { assertErrorIs(t, c.runPlain(t.Context(), inner, 1, newForbiddenTask(t)), gmp.ErrClosed) }))
			}
			assertIdle(t, e)
		}
	})
}

func TestWaitForALaterFutureKeepsTheLanesOrder(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		lane := e.NewLane(gmp.WithLimit(1))
		var order []int
		must(t, e.Go(func() {
			var last *gmp.Future[int]
			for i := range 5 {
				last = submitFunc(lane, func() { order = append(order, i) })
			}
			must(t, waitForError(last))
		}))
		e.Close()
		assertSequence(t, order, 5)
	})
}

// Both slots are taken, so only the task in Wait can make progress.
func TestTaskWaitingForALaneLetsLaterSubmissionsRun(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		defer e.Close()
		lane := e.NewLane()
		defer parkTasks(t, lane, 1)()
		must(t, e.Go(lane.Wait))
		for _, target := range []*gmp.Executor{lane, lane.NewLane()} {
			synctest.Wait()
			must(t, runAsTask(target, func() {}))
			must(t, doPlain(t.Context(), target, func() {}))
		}
		synctest.Wait()
		assertEqual(t, "Blocked", lane.Stats().Blocked, 1)
	})
}

func TestPausingALaneStopsItsBacklog(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, runCount := newExecutor(1), 0
		defer e.Close()
		outer := e.NewLane()
		inner := outer.NewLane()
		for _, paused := range []*gmp.Executor{inner, outer} {
			e.SetLimit(0)
			must(t, inner.Go(func() { runCount = 0; paused.SetLimit(0) }))
			goTimes(t, inner, 10, func() { runCount++ })
			e.SetLimit(1)
			synctest.Wait()
			assertEqual(t, "tasks run during the pause", runCount, 0)
			paused.SetLimit(1)
			e.Wait()
		}
	})
}

func TestClosingTheParentDrainsItsLanes(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e, hopCount := newExecutor(2), 0
		lanes := []*gmp.Executor{e.NewLane(), e.NewLane().NewLane(), e}
		var hop func()
		hop = func() {
			if hopCount++; hopCount < 300 {
				must(t, lanes[hopCount%3].Go(hop))
			}
		}
		lanes[0].SetLimit(0)
		must(t, lanes[0].Go(hop))
		e.Close()
		assertEqual(t, "hop count", hopCount, 300)
	})
}

func TestExpiredShutdownOfALaneDropsOnlyItsTasks(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(3)
		defer e.Close()
		callFromBothSides(t, e, func() {
			lane, sibling := e.NewLane(gmp.WithLimit(1)), e.NewLane()
			sibling.SetLimit(0)
			defer parkTasks(t, lane, 1)()
			own, descendant, other := submitFunc(lane, func() {}), submitFunc(lane.NewLane(), func() {}), submitFunc(sibling, func() {})
			start := time.Now()
			assertErrorIs(t, shutDownAfter(lane, time.Second), context.DeadlineExceeded)
			assertEqual(t, "time in Shutdown", time.Since(start), time.Second)
			assertErrorIs(t, waitForError(own), gmp.ErrClosed)
			assertErrorIs(t, waitForError(descendant), gmp.ErrClosed)
			sibling.Close()
			must(t, waitForError(other))
		})
		assertTaskTotals(t, e, 5, 4)
	})
}

func TestHandlerWaitsWhenItClosesAnotherLane(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4, mutePanics)
		defer e.Close()
		for i, other := range []*gmp.Executor{e.NewLane(), e.NewLane().NewLane(), newExecutor(1), newExecutor(1)} {
			var isFinished atomic.Bool
			must(t, other.Go(func() { sleepInBlock(time.Minute); isFinished.Store(true) }))
			result := make(chan bool, 1)
			handle := func() { other.Close(); result <- isFinished.Load() }
			options := []gmp.Option{gmp.WithSlowTaskHandler(func(gmp.SlowTask) { handle() }), gmp.WithPanicHandler(func(*gmp.PanicError) { handle() })}
			must(t, e.NewLane(options[i%2]).Go(func() { time.Sleep(time.Second); panicWithEOF() }))
			assertEqual(t, "Close waited for the task", <-result, true)
		}
	})
}

func TestUnreachableLaneIsCollected(t *testing.T) {
	failOnHang(t)
	e := gmp.New(gmp.WithIdleTimeout(time.Hour))
	defer e.Close()
	for _, use := range []func(lane *gmp.Executor){
		func(*gmp.Executor) {},
		(*gmp.Executor).Close,
		func(lane *gmp.Executor) { lane.SetLimit(0) },
		func(lane *gmp.Executor) { must(t, lane.NewLane().Go(func() {})) },
		func(lane *gmp.Executor) { must(t, gmp.NewKeyed[int](lane).Go(0, func() {})) },
		func(lane *gmp.Executor) {
			must(t, lane.GoAfter(t.Context(), time.Millisecond, func(context.Context) {}))
		},
	} {
		payload := new([1 << 10]byte) // Only the lane's panic handler refers to it.
		lane := e.NewLane(gmp.WithSchedTrace(io.Discard, time.Millisecond), gmp.WithPanicHandler(func(*gmp.PanicError) { payload[0]++ }))
		must(t, lane.Go(func() {}))
		must(t, doPlain(t.Context(), lane, func() {}))
		lane.Wait()
		use(lane)
		waitUntilCollected(weak.Make(payload))
	}
	assertTaskTotals(t, e, 15, 0)
}

func TestTasksOfAnUnreachableLaneStillRun(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for pausedLevel := range 3 {
			e := newExecutor(2)
			outer := e.NewLane().NewLane()
			inner := outer.NewLane()
			[]*gmp.Executor{e, outer, inner}[pausedLevel].SetLimit(0)
			task, keyed := func() {}, gmp.NewKeyed[int](inner)
			must(t, errors.Join(inner.Go(task), keyed.Go(0, task), keyed.Go(0, task)))
			must(t, e.NewLane().GoAfter(t.Context(), time.Minute, func(context.Context) {}))
			runtime.GC()
			e.Close()
			assertTaskTotals(t, e, 4, 0)
		}
	})
}

// A sharedPool is a pool in a bubble, whose lanes are saturated until ctx is canceled.
type sharedPool struct {
	*gmp.Executor
	t   *testing.T
	ctx context.Context
}

func runWithSharedPool(t *testing.T, name string, size int, test func(p sharedPool)) {
	t.Run(name, func(t *testing.T) {
		runInBubble(t, func(t *testing.T) {
			p := sharedPool{gmp.NewPool(size), t, t.Context()}
			t.Cleanup(func() { p.Close(); time.Sleep(time.Second) }) // The callers exit too.
			test(p)
		})
	})
}

// saturate keeps a backlog of tasks in lane, and returns their total time in flight.
func (p sharedPool) saturate(lane *gmp.Executor, duration time.Duration) *atomic.Int64 {
	total := new(atomic.Int64)
	var task func()
	task = func() {
		if p.ctx.Err() == nil {
			must(p.t, lane.Go(task))
			time.Sleep(duration)
			total.Add(int64(duration))
		}
	}
	goTimes(p.t, lane, 8, task)
	return total
}

// saturateWithDo is saturate for 8 callers of Do, which call getLane for each request.
func (p sharedPool) saturateWithDo(getLane func() *gmp.Executor, duration time.Duration) *atomic.Int64 {
	total := new(atomic.Int64)
	for range 8 {
		go func() {
			for doPlain(p.ctx, getLane(), func() { time.Sleep(duration) }) == nil {
				total.Add(int64(duration))
			}
		}()
	}
	return total
}

type timeShares = map[*atomic.Int64]float64

// assertShares checks each load's fraction of the time used in the next 500 ms.
func (p sharedPool) assertShares(tolerance float64, expected timeShares) {
	p.t.Helper()
	for total := range expected {
		total.Store(0)
	}
	time.Sleep(500 * time.Millisecond)
	sum := 0.0
	for total := range expected {
		sum += float64(total.Load())
	}
	for total, share := range expected {
		if actual := float64(total.Load()) / sum; !(math.Abs(actual-share) <= tolerance) {
			p.t.Errorf("a lane had %.3f of the time, expected %.3f", actual, share)
		}
	}
}

// assertNoDebt checks that lane's next task does not wait for competitor's new backlog.
func (p sharedPool) assertNoDebt(lane, competitor *gmp.Executor) {
	p.t.Helper()
	p.SetLimit(0)
	competitor.SetLimit(1)
	goTimes(p.t, competitor, 200, func() { time.Sleep(100 * time.Millisecond) })
	future, start := submitFunc(lane, func() {}), time.Now()
	p.SetLimit(1)
	if must(p.t, waitForError(future)); time.Since(start) > time.Second {
		p.t.Errorf("the task waited %v behind tasks of 100 ms", time.Since(start))
	}
}

// See grafana/mimir PR 9220.
func TestLanesShareTimeByWeight(t *testing.T) {
	const ms = time.Millisecond
	withWeight := func(parent *gmp.Executor, n int) *gmp.Executor { return parent.NewLane(gmp.WithWeight(n)) }
	runWithSharedPool(t, "equal weights", 1, func(p sharedPool) {
		p.assertShares(0.05, timeShares{p.saturate(p.NewLane(), ms/20): 0.5, p.saturate(p.NewLane(), 5*ms): 0.5})
	})
	runWithSharedPool(t, "heavy long tasks", 4, func(p sharedPool) {
		p.assertShares(0.05, timeShares{p.saturate(withWeight(p.Executor, 3), 5*ms): 0.75, p.saturate(p.NewLane(), ms/5): 0.25})
	})
	runWithSharedPool(t, "nested lanes and the parent", 2, func(p sharedPool) {
		team := withWeight(p.Executor, 3)
		p.assertShares(0.05, timeShares{p.saturate(p.Executor, 2*ms): 0.25, p.saturate(team.NewLane(), 5*ms): 0.25, p.saturate(withWeight(team, 2), ms/2): 0.5})
	})
	runWithSharedPool(t, "callers of Do", 2, func(p sharedPool) {
		heavy, light := withWeight(p.Executor, 3), p.NewLane()
		p.assertShares(0.05, timeShares{
			p.saturateWithDo(func() *gmp.Executor { return heavy }, ms/2): 0.75,
			p.saturateWithDo(func() *gmp.Executor { return light }, 5*ms): 0.25,
		})
	})
	for name, getBusy := range map[string]func(sharedPool) *gmp.Executor{
		"a lane":     func(p sharedPool) *gmp.Executor { return p.NewLane() },
		"the parent": func(p sharedPool) *gmp.Executor { return p.Executor },
	} {
		runWithSharedPool(t, "no credit for idle time beside "+name, 2, func(p sharedPool) {
			first, second := p.NewLane(), p.NewLane()
			must(p.t, errors.Join(runAsTask(first, func() {}), runAsTask(second, func() {})))
			busyTotal := p.saturate(getBusy(p), ms)
			time.Sleep(time.Second)
			firstTotal := p.saturate(first, ms)
			p.assertShares(0.05, timeShares{busyTotal: 0.5, firstTotal: 0.5})
			p.assertShares(0.05, timeShares{busyTotal: 1.0 / 3, firstTotal: 1.0 / 3, p.saturate(second, ms): 1.0 / 3})
		})
	}
	runWithSharedPool(t, "long task is charged while it runs", 2, func(p sharedPool) {
		lane, competitor := p.NewLane(), p.saturate(p.NewLane(), ms)
		started := make(chan struct{})
		must(p.t, lane.Go(func() { close(started); <-p.ctx.Done() }))
		<-started
		p.assertShares(0.05, timeShares{competitor: 1, p.saturate(lane, ms): 0})
	})
	runWithSharedPool(t, "lane that is idle between tasks", 1, func(p sharedPool) {
		lane, total := p.NewLane(), new(atomic.Int64)
		go func() {
			for p.ctx.Err() == nil && runAsTask(lane, func() { time.Sleep(10 * ms) }) == nil {
				total.Add(int64(10 * ms))
				time.Sleep(time.Microsecond)
			}
		}()
		p.assertShares(0.15, timeShares{total: 0.5, p.saturate(p.Executor, ms): 0.5})
	})
	runWithSharedPool(t, "new lane per request beside a heavy lane", 2, func(p sharedPool) {
		requests := p.saturateWithDo(func() *gmp.Executor { return p.NewLane() }, ms)
		p.assertShares(0.2, timeShares{requests: 8.0 / 108, p.saturate(withWeight(p.Executor, 100), ms): 100.0 / 108})
	})
	runWithSharedPool(t, "new lane per request beside the parent", 2, func(p sharedPool) {
		requests := p.saturateWithDo(func() *gmp.Executor { return p.NewLane() }, ms)
		p.assertShares(0.08, timeShares{requests: 8.0 / 9, p.saturate(p.Executor, ms): 1.0 / 9})
	})
}

func TestLaneHasNoDebtForUncontendedTime(t *testing.T) {
	sleepOneMinute := func() { time.Sleep(time.Minute) }
	runWithSharedPool(t, "beside a paused lane", 1, func(p sharedPool) {
		lane, paused := p.NewLane(), p.NewLane()
		paused.SetLimit(0)
		must(p.t, errors.Join(paused.Go(func() {}), runAsTask(lane, sleepOneMinute), doPlain(p.ctx, lane, sleepOneMinute)))
		p.assertNoDebt(lane, paused)
	})
	runWithSharedPool(t, "beside a backlog that another worker runs", 2, func(p sharedPool) {
		lane := p.NewLane()
		must(p.t, lane.Go(sleepOneMinute))
		goTimes(p.t, p.Executor, 200, func() { time.Sleep(300 * time.Millisecond) })
		time.Sleep(time.Minute - 100*time.Millisecond)
		p.assertNoDebt(lane, p.NewLane())
	})
	runWithSharedPool(t, "beside lanes at their own limits", 8, func(p sharedPool) {
		for range 2 {
			p.saturate(p.NewLane(gmp.WithLimit(1)), 100*time.Millisecond)
		}
		for range 4 {
			synctest.Wait()
			must(p.t, p.Go(sleepOneMinute))
		}
		time.Sleep(time.Minute + 50*time.Millisecond)
		p.assertNoDebt(p.Executor, p.NewLane())
	})
}

func TestLaneUnderItsShareWaitsForNoBacklog(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		heavy, light := e.NewLane(gmp.WithWeight(8)), e.NewLane()
		for _, lanes := range [][2]*gmp.Executor{{heavy, light}, {e, light}, {heavy, e}} {
			goTimes(t, lanes[0], 500, func() { time.Sleep(time.Millisecond) })
			for range 5 {
				time.Sleep(50 * time.Millisecond)
				start := time.Now()
				if must(t, runAsTask(lanes[1], func() {})); time.Since(start) > 9*time.Millisecond {
					t.Errorf("the task waited %v behind tasks of 1 ms", time.Since(start))
				}
			}
			e.Wait()
		}
	})
}

// One lane needs one of four slots, and the other five. See grafana/mimir 8571.
func TestLightLaneWaitsForAboutOneTaskWhenSlotsAreScarce(t *testing.T) {
	const long, short, span = 100 * time.Millisecond, 5 * time.Millisecond, 3 * time.Second
	for name, newExecutor := range map[string]executorFactory{"NewPool": gmp.NewPool, "New": newFactory(2)} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				e := newExecutor(4)
				heavy, light := e.NewLane(), e.NewLane()
				var arrivals sync.WaitGroup
				arrivals.Go(func() {
					for range span / (long / 5) {
						must(t, heavy.Go(func() { time.Sleep(long) }))
						time.Sleep(long / 5)
					}
				})
				waits := make([]time.Duration, span/short)
				for i := range waits {
					accepted := time.Now()
					must(t, light.Go(func() { waits[i] = time.Since(accepted); time.Sleep(short) }))
					time.Sleep(short)
				}
				arrivals.Wait()
				e.Close()
				if slices.Sort(waits); waits[len(waits)*9/10] > long || waits[len(waits)-1] > 2*long {
					t.Errorf("the p90 wait is %v and the maximum %v, beside tasks of %v", waits[len(waits)*9/10], waits[len(waits)-1], long)
				}
			})
		})
	}
}

// Time that the OS takes from a task is charged to its lane, so it widens the tolerance.
func TestLanesOfNewShareProcTime(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	failOnHang(t)
	const span = 200 * time.Millisecond
	e := gmp.New(gmp.WithProcs(1))
	var used [2]atomic.Int64
	var total, preempted atomic.Int64
	e.SetLimit(0)
	for i, duration := range []time.Duration{50 * time.Microsecond, 2 * time.Millisecond} {
		lane := e.NewLane(gmp.WithLimit(64))
		var task func()
		task = func() {
			if start := time.Now(); total.Load() < int64(span) {
				must(t, lane.Go(task))
				spinFor(duration)
				elapsed := time.Since(start)
				used[i].Add(int64(elapsed))
				total.Add(int64(min(elapsed, 2*duration)))
				preempted.Add(int64(max(elapsed-2*duration, 0)))
			}
		}
		goTimes(t, lane, 4, task)
	}
	e.SetLimit(64)
	e.Close()
	if short, long := time.Duration(used[0].Load()), time.Duration(used[1].Load()); (short - long).Abs() > span/3+time.Duration(preempted.Load()) {
		t.Errorf("the short tasks had %v and the long ones %v, expected about the same", short, long)
	}
}
