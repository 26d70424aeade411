package gmp_test

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

// withUnusedContext adapts task to the calls that pass a context.
func withUnusedContext(task func()) func(context.Context) {
	return func(context.Context) { task() }
}

func TestGoAfterStartsEachTaskAtItsDeadline(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		delays := []time.Duration{time.Hour, time.Second, 0, time.Minute, time.Second, -time.Second, time.Millisecond}
		for _, size := range sampleQueueSizes {
			e := newExecutor(1, gmp.WithQueueSize(size))
			start := time.Now()
			for _, d := range delays {
				must(t, e.GoAfter(t.Context(), d, func(context.Context) { assertEqual(t, "delay", time.Since(start), max(d, 0)) }))
				synctest.Wait()
			}
			e.Wait()
			assertEqual(t, "time in Wait", time.Since(start), time.Hour)
			assertTaskTotals(t, e, len(delays), 0)
			e.Close()
		}
	})
}

func TestGoAfterUsesNoSlotOrQueueCapacity(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		const delayed = 10
		for _, size := range []int{0, 2} {
			e := newExecutor(1, gmp.WithQueueSize(size))
			addDelayed := func() {
				for range delayed / 2 {
					must(t, e.GoAfter(t.Context(), time.Minute, func(context.Context) {}))
				}
			}
			addDelayed()
			gate := make(chan struct{})
			for range 1 + size {
				must(t, e.TryGo(func() { receiveInBlock(gate) }))
			}
			addDelayed() // The queue is full, and GoAfter does not wait for capacity.
			synctest.Wait()
			s := e.Stats()
			assertEqual(t, "Submitted", s.Submitted, uint64(delayed+1+size))
			assertEqual(t, "delayed, queued and in flight", [3]int{s.Delayed, s.Queued, e.InFlight()}, [3]int{delayed, size, 1})

			time.Sleep(2 * time.Minute)
			s = e.Stats()
			assertEqual(t, "the same once they are due", [3]int{s.Delayed, s.Queued, e.InFlight()}, [3]int{0, delayed + size, 1})
			close(gate)
			e.Close()
			assertTaskTotals(t, e, delayed+1+size, 0)
		}
	})
}

func TestGoAfterRunsTaskOnCancellation(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		for _, d := range []time.Duration{time.Hour, 1<<63 - 1} {
			must(t, e.GoAfter(ctx, d, func(ctx context.Context) {
				assertErrorIs(t, ctx.Err(), context.DeadlineExceeded)
				assertEqual(t, "delay", time.Since(start), time.Second)
			}))
		}
		must(t, e.GoAfter(t.Context(), time.Minute, func(context.Context) {
			assertEqual(t, "delay under another context", time.Since(start), time.Minute)
		}))
		e.Close()
		assertEqual(t, "time in Close", time.Since(start), time.Minute)
		assertTaskTotals(t, e, 3, 0)
	})
}

func TestGoAfterRunsOnceWhenCanceledAtDeadline(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		log := make(runLog, 100)
		for i := range log {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			must(t, e.GoAfter(ctx, time.Second, withUnusedContext(log.task(i))))
		}
		e.Close()
		log.assertEachOnce(t)
		assertTaskTotals(t, e, len(log), 0)
	})
}

func TestGoAfterRetriesContinueDuringClose(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1, gmp.WithQueueSize(0))
		attempts := 0
		var attempt func(context.Context)
		attempt = func(ctx context.Context) {
			if attempts++; attempts < 5 {
				must(t, e.GoAfter(ctx, time.Minute, attempt))
			}
		}
		must(t, e.GoAfter(t.Context(), time.Minute, attempt))
		closed := startClosing(e)
		assertErrorIs(t, e.GoAfter(t.Context(), time.Second, withUnusedContext(newForbiddenTask(t))), gmp.ErrClosed)
		<-closed
		assertEqual(t, "attempts", attempts, 5)
		assertEqual(t, "Rejected", e.Stats().Rejected, 1)
		assertTaskTotals(t, e, 5, 0)
	})
}

func TestGoAfterDroppedTaskNeverRuns(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		ctx, cancel := context.WithCancel(t.Context())
		start := time.Now()
		must(t, e.GoAfter(ctx, time.Second, func(context.Context) {}))
		must(t, e.GoAfter(ctx, time.Hour, withUnusedContext(newForbiddenTask(t))))
		must(t, e.NewLane().GoAfter(ctx, time.Hour, withUnusedContext(newForbiddenTask(t))))
		assertErrorIs(t, shutDownAfter(e, time.Minute), context.DeadlineExceeded)
		assertEqual(t, "Dropped", e.Stats().Dropped, 2)
		e.Close()
		assertEqual(t, "time to close", time.Since(start), time.Minute)

		cancel() // Neither cancellation nor the deadline queues a dropped task.
		time.Sleep(2 * time.Hour)
		assertTaskTotals(t, e, 1, 2)
	})
}

func TestGoAfterTasksBelongToTheirLane(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		defer e.Close()
		kept, dropped, idle := e.NewLane(), e.NewLane(), e.NewLane()
		start := time.Now()
		must(t, kept.GoAfter(t.Context(), time.Hour, func(context.Context) {}))
		must(t, dropped.GoAfter(t.Context(), time.Hour, withUnusedContext(newForbiddenTask(t))))
		assertEqual(t, "the parent's Delayed", e.Stats().Delayed, 2)
		assertEqual(t, "the lane's Delayed", kept.Stats().Delayed, 1)
		idle.Close()
		assertErrorIs(t, shutDownAfter(dropped, time.Second), context.DeadlineExceeded)
		dropped.Close()
		assertEqual(t, "time to close the other lanes", time.Since(start), time.Second)
		e.Wait()
		assertEqual(t, "time to wait for the parent", time.Since(start), time.Hour)
		assertTaskTotals(t, e, 1, 1)
	})
}

func TestGoAfterUsesNoGoroutinePerTask(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		n := 5000
		e := gmp.New(gmp.WithProcs(2))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var ran atomic.Int64
		before := runtime.NumGoroutine()
		for i := range n {
			must(t, e.GoAfter(ctx, time.Hour+time.Duration(i%100)*time.Second, func(context.Context) { ran.Add(1) }))
		}
		synctest.Wait()
		if added := runtime.NumGoroutine() - before; added > 10 {
			t.Errorf("%d delayed tasks added %d goroutines", n, added)
		}
		e.Close()
		assertEqual(t, "tasks run", int(ran.Load()), n)
	})
}
