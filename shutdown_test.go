package gmp_test

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
	"go.uber.org/goleak"
)

func TestStopRejectsBlockedSubmittersAndDropsNothing(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, size := range []int{0, 5, 300} {
			e := newExecutor(1, gmp.WithQueueSize(size))
			release := parkTasks(t, e, 1)
			goTimes(t, e, size, func() {})
			must(t, e.GoAfter(t.Context(), time.Hour, func(context.Context) {}))
			first, second := goAsync(e, newForbiddenTask(t)), goAsync(e, newForbiddenTask(t))
			waitingDo := doInBackground(t.Context(), e, func() {})
			e.Stop()
			e.Stop()
			assertErrorIs(t, <-first, gmp.ErrClosed)
			assertErrorIs(t, <-second, gmp.ErrClosed)

			closed, alsoClosed := startClosing(e), startClosing(e)
			assertEqual(t, "Close calls that returned early", len(closed)+len(alsoClosed), 0)
			release()
			<-closed
			<-alsoClosed
			must(t, <-waitingDo)
			assertTaskTotals(t, e, 3+size, 0)
			assertEqual(t, "Rejected", e.Stats().Rejected, 2)
		}
	})
}

func TestStopLiftsAPausePermanently(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, gate := newExecutor(8), make(chan struct{})
		defer e.Close()
		e.SetLimit(3)
		e.SetLimit(0)
		goTimes(t, e, 10, func() { receiveInBlock(gate) })
		e.Stop()
		synctest.Wait()
		assertEqual(t, "InFlight", e.InFlight(), 3)
		e.SetLimit(0)
		close(gate)
		e.Wait()
		assertTaskTotals(t, e, 10, 0)
	})
}

// stopMethods are the three calls that stop an executor.
var stopMethods = map[string]func(*gmp.Executor){
	"Stop":     (*gmp.Executor).Stop,
	"Close":    (*gmp.Executor).Close,
	"Shutdown": func(e *gmp.Executor) { _ = e.Shutdown(context.Background()) },
}

func TestStoppedCoversOnlyDescendants(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for name, stop := range stopMethods {
			root := newExecutor(2)
			lane, sibling := root.NewLane(), root.NewLane()
			child := lane.NewLane()
			getStopped := func() [4]bool { return [4]bool{root.Stopped(), sibling.Stopped(), lane.Stopped(), child.Stopped()} }
			assertEqual(t, "before "+name, getStopped(), [4]bool{})
			release := parkTasks(t, child, 1)
			go stop(lane)
			synctest.Wait()
			assertEqual(t, name+" of the lane", getStopped(), [4]bool{false, false, true, true})
			must(t, runAsTask(sibling, func() {}))
			release()
			stop(root)
			assertEqual(t, name+" of the root", getStopped(), [4]bool{true, true, true, true})
			root.Close()
		}
	})
}

func TestTaskStopsItsOwnExecutor(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for name, stop := range stopMethods {
			e := newExecutor(1)
			must(t, e.Go(func() {
				stop(e)
				gmp.Block(func() { stop(e) })
				must(t, runAsTask(e, func() {}))
			}))
			synctest.Wait()
			assertErrorIs(t, e.Go(newForbiddenTask(t)), gmp.ErrClosed)
			assertTaskTotals(t, e, 2, 0)
			if name != "Stop" {
				assertEqual(t, "Workers after "+name, e.Stats().Workers, 0)
			}
			e.Close()
		}
	})
}

// See gammazero/workerpool 76 and alitto/pond 49.
func TestTaskThatRacesCloseIsRejectedOrHasRun(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		for round := range 30 {
			e := newExecutor(4, gmp.WithQueueSize(sampleQueueSizes[round%3]))
			var acceptedCount, runCount, runCountAtClose atomic.Int64
			task := func() {
				if runCount.Add(1) == 100 && round%2 == 0 {
					e.Close()
				}
			}
			runConcurrently(32, func(producer int) {
				submit := e.Go
				if producer%4 == 0 {
					submit = func(task func()) error { return doPlain(t.Context(), e, task) }
				}
				for i := 0; i < 20 && submit(task) == nil; i++ {
					acceptedCount.Add(1)
					runtime.Gosched()
				}
				if producer == round {
					e.Close()
					runCountAtClose.Store(runCount.Load())
				}
			})
			assertEqual(t, "tasks run when Close returned", runCountAtClose.Load(), acceptedCount.Load())
		}
	})
}

func TestWaitReturnsWhileCallersAreRejected(t *testing.T) {
	failOnHang(t)
	e := gmp.NewPool(2)
	e.Close()
	runConcurrently(2, func(role int) {
		for range 20_000 {
			if role == 0 {
				e.Wait()
			} else {
				assertEqual(t, "Go", e.Go(func() {}), gmp.ErrClosed)
				assertEqual(t, "Do", doPlain(t.Context(), e, func() {}), gmp.ErrClosed)
			}
		}
	})
}

func TestWaitCoversSpawnedTasksAndIsReusable(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		for range 100 {
			log := make(runLog, 1)
			must(t, e.Go(func() { gmp.Block(func() { must(t, e.Go(log.task(0))) }) }))
			runConcurrently(3, func(int) { e.Wait(); log.assertEachOnce(t) })
		}
		must(t, e.Shutdown(newCanceledContext())) // There is nothing to wait for.
		must(t, e.Shutdown(newCanceledContext()))
	})
}

// See alitto/pond 138.
func TestExpiredShutdownDropsTheBacklog(t *testing.T) {
	const n = 1000
	forEachQueueSize(t, 1, []int{gmp.Unbounded}, func(t *testing.T, e *gmp.Executor, _ int) {
		gate, forbidden := make(chan struct{}), newForbiddenTask(t)
		must(t, e.Go(func() {
			goTimes(t, e, n, forbidden)
			<-gate
			assertErrorIs(t, e.Go(forbidden), gmp.ErrClosed)
		}))
		synctest.Wait()
		keyed, lane := gmp.NewKeyed[int](e), e.NewLane()
		g, _ := gmp.NewGroup(t.Context(), e)
		var lastFuture *gmp.Future[int]
		for i := range n {
			must(t, lane.Go(forbidden))
			must(t, keyed.Go(i%3, forbidden))
			g.Go(func() error { forbidden(); return nil })
			lastFuture = submitFunc(e, forbidden)
		}
		e.Stop()
		start := time.Now()
		assertEqual(t, "Shutdown", shutDownAfter(e, time.Second), context.DeadlineExceeded)
		assertEqual(t, "time in Shutdown", time.Since(start), time.Second)
		assertErrorIs(t, waitForError(lastFuture), gmp.ErrClosed)
		assertErrorIs(t, g.Wait(), gmp.ErrClosed)
		closed := startClosing(e)
		assertEqual(t, "Close returned early", len(closed), 0)
		close(gate)
		<-closed
		assertTaskTotals(t, e, 1, 5*n)
	})
}

func TestInternalShutdownReturnsAndStillExpires(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		must(t, e.Go(func() {
			must(t, e.Go(newForbiddenTask(t)))
			must(t, e.Shutdown(ctx))
			must(t, ctx.Err())
			time.Sleep(2 * time.Second)
		}))
		e.Close()
		assertTaskTotals(t, e, 1, 1)
	})
}

func TestShutdownUnderLoadAccountsForEveryTask(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		for range 20 {
			e := newExecutor(8)
			ctx, cancel := context.WithCancel(t.Context())
			var acceptedCount, runCount atomic.Int64
			var fork func()
			fork = func() {
				if runCount.Add(1) == 500 {
					cancel()
				}
				for range 2 {
					if e.Go(fork) == nil {
						acceptedCount.Add(1)
					}
				}
			}
			must(t, e.Go(fork))
			assertEqual(t, "Shutdown", e.Shutdown(ctx), context.Canceled)
			e.Close()
			assertTaskTotals(t, e, int(runCount.Load()), int(acceptedCount.Load()+1-runCount.Load()))
		}
	})
}

// See panjf2000/ants 212 and 373.
func TestCloseLeavesNoGoroutine(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
		for range 300 {
			e := newExecutor(4, gmp.WithIdleTimeout(time.Hour))
			goTimes(t, e, 3, func() { gmp.Block(runtime.Gosched) })
			e.Close()
			assertEqual(t, "Workers", e.Stats().Workers, 0)
		}
	})
}

func TestExpiredShutdownOfALaneEndsANestedDo(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New()
		defer e.Close()
		lane := e.NewLane(gmp.WithLimit(1))
		defer parkTasks(t, lane, 1)()
		result := make(chan error, 1)
		must(t, e.Go(func() { result <- doPlain(context.Background(), lane, newForbiddenTask(t)) }))
		synctest.Wait()
		assertErrorIs(t, lane.Shutdown(newCanceledContext()), context.Canceled)
		assertErrorIs(t, <-result, gmp.ErrClosed)
	})
}
