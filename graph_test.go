package gmp_test

import (
	"context"
	"runtime"
	"runtime/debug"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func incrementValue(_ context.Context, value int) (int, error) { return value + 1, nil }

func submitAfter(ctx context.Context, e *gmp.Executor, task func(), deps ...gmp.Dependency) *gmp.Future[int] {
	return gmp.SubmitWithDeps(ctx, e, deps, withNoResult(task))
}

func TestDependentHoldsNoResources(t *testing.T) {
	forEachQueueSize(t, 2, sampleQueueSizes, func(t *testing.T, e *gmp.Executor, _ int) {
		start, log := time.Now(), make(runLog, 500)
		early := gmp.Submit(t.Context(), e, newTimedTask(0, 0, nil))
		late := gmp.Submit(t.Context(), e, newTimedTask(time.Hour, 0, nil))
		synctest.Wait()
		goroutineCount := runtime.NumGoroutine()
		for i := range log {
			submitAfter(t.Context(), e, func() { log[i]++; assertEqual(t, "start time", time.Since(start), time.Hour) }, early, late, late)
		}
		s := e.Stats()
		assertEqual(t, "InFlight, Queued and Delayed", [3]int{e.InFlight(), s.Queued, s.Delayed}, [3]int{1, 0, len(log)})
		assertEqual(t, "a goroutine for each dependent", runtime.NumGoroutine() > goroutineCount+len(log)/2, false)
		must(t, runAsTask(e, func() {}))
		assertEqual(t, "time of an independent task", time.Since(start), 0)
		e.Close()
		log.assertEachOnce(t)
	})
}

func TestDependentIsDropped(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start, forbidden := newExecutor(2), time.Now(), newForbiddenTask(t)
		defer e.Close()
		assertDropped := func(f *gmp.Future[int], expected error, elapsed time.Duration) {
			t.Helper()
			assertErrorIs(t, waitForError(submitAfter(t.Context(), e, forbidden, f)), expected)
			assertErrorIs(t, waitForError(f), expected)
			assertEqual(t, "time of the drop", time.Since(start), elapsed)
		}
		slow := gmp.Submit(t.Context(), e, newTimedTask(time.Hour, 0, nil))
		failing := gmp.Submit(t.Context(), e, newTimedTask(time.Second, 0, errFirst))
		assertDropped(submitAfter(t.Context(), e, forbidden, slow, failing), errFirst, time.Second)
		assertDropped(submitAfter(t.Context(), e, forbidden, slow, failing), errFirst, time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assertDropped(submitAfter(ctx, e, forbidden, slow), context.DeadlineExceeded, 2*time.Second)
		pending := submitAfter(t.Context(), e, forbidden, slow)
		assertErrorIs(t, shutDownAfter(e, time.Second), context.DeadlineExceeded)
		assertDropped(pending, gmp.ErrClosed, 3*time.Second)
		e.Close()
		assertTaskTotals(t, e, 2, 7)
	})
}

func TestLongChain(t *testing.T) {
	defer debug.SetMaxStack(debug.SetMaxStack(1 << 20))
	for name, expectedErr := range map[string]error{"succeeds": nil, "fails": errFirst} {
		for _, side := range []string{"external", "internal"} {
			t.Run(name+"/"+side, func(t *testing.T) {
				failOnHang(t)
				e, length := gmp.NewPool(1), scaleDown(1_000_000)
				defer e.Close()
				runChain := func(limit int) {
					e.SetLimit(limit)
					f := gmp.Submit(t.Context(), e, newTimedTask(0, 0, expectedErr))
					for range length {
						f = f.Then(context.Background(), incrementValue)
					}
					e.SetLimit(1)
					value, err := f.Wait(t.Context())
					if assertErrorIs(t, err, expectedErr); err == nil {
						assertEqual(t, "value", value, length)
					}
				}
				if side == "external" {
					runChain(0)
				} else {
					must(t, runAsTask(e, func() { runChain(1) }))
				}
				assertIdle(t, e)
			})
		}
	}
}

func TestDependenciesOfEveryOriginAtLimitOne(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, other := newExecutor(1), newExecutor(1)
		defer e.Close()
		defer other.Close()
		keyed, lane, task := gmp.NewKeyed[int](e), e.NewLane(gmp.WithLimit(1)), newTimedTask(time.Second, 1, nil)
		for _, ctx := range []context.Context{context.Background(), t.Context()} {
			callFromBothSides(t, e, func() {
				gmp.SubmitKeyed(ctx, keyed, 0, task)
				futures := []*gmp.Future[int]{
					gmp.SubmitKeyed(ctx, keyed, 0, task),
					gmp.Submit(ctx, lane, task).Then(ctx, incrementValue),
					gmp.Submit(ctx, other, task),
					gmp.SubmitWithDeps(ctx, other, []gmp.Dependency{gmp.Submit(ctx, e, task)}, task),
				}
				deps := []gmp.Dependency{futures[0], futures[1], futures[2], futures[3]}
				value, err := gmp.SubmitWithDeps(ctx, e.NewLane(), deps, func(context.Context) (sum int, _ error) {
					for _, f := range futures {
						value, err := f.Wait(newCanceledContext()) // A completed future ignores the context.
						must(t, err)
						sum += value
					}
					return sum, nil
				}).Wait(ctx)
				assertResult(t, value, err, 5)
			})
		}
	})
}

func TestCloseWaitsForDependencyOnAnotherExecutor(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, other, log := newExecutor(1), newExecutor(1), make(runLog, 1)
		defer other.Close()
		submitAfter(t.Context(), e, log.task(0), gmp.Submit(t.Context(), other, newTimedTask(time.Hour, 0, nil)))
		e.Close()
		log.assertEachOnce(t)
	})
}

func TestGraphRetainsNoMemory(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		defer e.Close()
		slow := gmp.Submit(t.Context(), e, newTimedTask(time.Hour, 0, nil))
		ctx, cancel := context.WithCancel(t.Context())
		task, droppedPayload := newTaskWithPayload()
		submitAfter(ctx, e, task, slow)
		cancel()
		value, valuePayload := newTaskWithPayload()
		last := gmp.Submit(t.Context(), e, func(context.Context) (func(), error) { return value, nil }).
			Then(t.Context(), func(context.Context, func()) (int, error) { return 1, nil })
		must(t, waitForError(last))
		synctest.Wait()
		assertCollected(t, droppedPayload, valuePayload)
		runtime.KeepAlive([]any{slow, last})
	})
}

func TestGraphMisuse(t *testing.T) {
	e := gmp.New()
	defer e.Close()
	valid := submitFunc(e, func() {})
	for _, invalid := range []*gmp.Future[int]{nil, {}} {
		assertMisusePanic(t, "deps[1] must be a future", func() { submitAfter(t.Context(), e, newForbiddenTask(t), valid, invalid) })
		assertMisusePanic(t, "nil or zero Future", func() { invalid.Then(t.Context(), echoItem) })
	}
	assertMisusePanic(t, "deps[0] must be a future, got nil", func() { submitAfter(t.Context(), e, newForbiddenTask(t), nil) })
	assertMisusePanic(t, "Future.Then", func() { valid.Then[int](t.Context(), nil) })
	assertMisusePanic(t, "Future.Then", func() { valid.Then(noContext, echoItem) })
}
