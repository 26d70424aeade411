package gmp_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

// newTimedTask returns a task that ignores its context, and returns after duration.
func newTimedTask(duration time.Duration, value int, err error) resultTask {
	return func(context.Context) (int, error) { sleepInBlock(duration); return value, err }
}

func assertResult(t *testing.T, value int, err error, expected int) {
	t.Helper()
	must(t, err)
	assertEqual(t, "value", value, expected)
}

func TestRaceReturnsFirstSuccess(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(5, mutePanics)
		defer e.Close()
		for _, wait := range []func(){e.Wait, e.Close} {
			var winnerContext context.Context
			start := time.Now()
			value, err := gmp.Race(t.Context(), e, newTimedTask(0, 0, errFirst), withNoResult(panicWithEOF), newTimedTask(time.Hour, 1, nil),
				func(ctx context.Context) (int, error) {
					receiveInBlock(ctx.Done())
					assertEqual(t, "time of the loser's cancellation", time.Since(start), time.Second)
					return 2, nil
				},
				func(ctx context.Context) (int, error) { winnerContext = ctx; sleepInBlock(time.Second); return 3, nil })
			assertResult(t, value, err, 3)
			assertEqual(t, "time of the return", time.Since(start), time.Second)
			wait()
			assertEqual(t, "time of the last loser", time.Since(start), time.Hour)
			must(t, winnerContext.Err())
		}
	})
}

func TestRaceSkipsUnstartedLosers(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, loser := newExecutor(1), withNoResult(newForbiddenTask(t))
		defer e.Close()
		value, err := gmp.Race(t.Context(), e, newTimedTask(time.Second, 1, nil), loser, loser)
		assertResult(t, value, err, 1)
		e.Wait()
		assertTaskTotals(t, e, 1, 2)
	})
}

func TestRaceJoinsErrorsInTaskOrder(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		defer e.Close()
		_, err := gmp.Race(t.Context(), e, newTimedTask(time.Minute, 0, errFirst), newTimedTask(time.Second, 0, errSecond))
		assertErrorIs(t, err, errSecond)
		assertEqual(t, "message", fmt.Sprint(err), errors.Join(errFirst, errSecond).Error())
	})
}

func TestRaceReturnsWhenContextIsCanceled(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start := newExecutor(1), time.Now()
		defer e.Close()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := gmp.Race(ctx, e, newTimedTask(time.Hour, 1, nil), withNoResult(newForbiddenTask(t)))
		assertErrorIs(t, err, context.DeadlineExceeded)
		assertEqual(t, "time of the return", time.Since(start), time.Second)
	})
}

func TestHedgeSchedule(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start := newExecutor(4), time.Now()
		defer e.Close()
		attempts := []resultTask{newTimedTask(time.Hour, 0, nil), newTimedTask(time.Second, 0, errFirst), newTimedTask(time.Hour, 0, nil), newTimedTask(time.Second, 7, nil)}
		startTimes := []time.Duration{0, 10 * time.Second, 11 * time.Second, 21 * time.Second}
		time.AfterFunc(5*time.Second, func() {
			assertEqual(t, "InFlight and Queued before the delay", [2]int{e.InFlight(), e.Queued()}, [2]int{1, 0})
		})
		var attemptCount atomic.Int64
		value, err := gmp.Hedge(t.Context(), e, 10*time.Second, 9, func(ctx context.Context) (int, error) {
			index := attemptCount.Add(1) - 1
			assertEqual(t, "start time", time.Since(start), startTimes[index])
			return attempts[index](ctx)
		})
		assertResult(t, value, err, 7)
		e.Wait()
		assertTaskTotals(t, e, len(attempts), 0)
	})
}

func TestHedgeStopsAtMaxAttempts(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(4)
		defer e.Close()
		for _, delay := range []time.Duration{-1, 0, time.Second, time.Hour} {
			_, err := gmp.Hedge(t.Context(), e, delay, 3, newTimedTask(time.Minute, 0, errFirst))
			assertEqual(t, "message", fmt.Sprint(err), "first\nfirst\nfirst")
		}
		e.Wait()
		assertTaskTotals(t, e, 12, 0)
	})
}

func TestRaceAndHedgeRunInOrderAtLimitOne(t *testing.T) {
	forEachQueueSize(t, 1, sampleQueueSizes, func(t *testing.T, e *gmp.Executor, _ int) {
		must(t, runAsTask(e, func() {
			var order []int
			newTask := func(index int) resultTask {
				return func(context.Context) (int, error) {
					if order = append(order, index); len(order)%3 != 0 {
						return 0, errFirst
					}
					return index, nil
				}
			}
			value, err := gmp.Race(t.Context(), e, newTask(0), newTask(1), newTask(2), newTask(3))
			assertResult(t, value, err, 2)
			value, err = gmp.Hedge(t.Context(), e, time.Hour, 5, newTask(9))
			assertResult(t, value, err, 9)
			assertEqual(t, fmt.Sprint("order ", order), slices.Equal(order, []int{0, 1, 2, 9, 9, 9}), true)
		}))
	})
}

func TestRaceMisuse(t *testing.T) {
	e, task := gmp.New(), withNoResult(newForbiddenTask(t))
	defer e.Close()
	assertMisusePanic(t, "Race: len(tasks) must be >= 1, got 0", func() { _, _ = gmp.Race[int](t.Context(), e) })
	assertMisusePanic(t, "tasks[1]", func() { _, _ = gmp.Race(t.Context(), e, task, nil) })
	assertMisusePanic(t, "Hedge: maxAttempts must be >= 1, got -3", func() { _, _ = gmp.Hedge(t.Context(), e, 0, -3, task) })
}

func TestStatsNameAndFailed(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1, gmp.WithName("root"), mutePanics)
		defer e.Close()
		lane, fail := e.NewLane(gmp.WithName("lane")), newTimedTask(0, 0, errFirst)
		_, _ = gmp.Race(t.Context(), lane, fail, withNoResult(panicWithEOF))
		_, _ = gmp.Do(t.Context(), e, fail)
		gmp.Submit(t.Context(), e, fail).Then(t.Context(), echoItem) // A dropped task has not failed.
		must(t, runAsTask(e, func() {}))
		synctest.Wait()
		assertEqual(t, "names", [2]string{e.Stats().Name, lane.Stats().Name}, [2]string{"root", "lane"})
		assertEqual(t, "Failed", [2]uint64{assertIdle(t, e).Failed, lane.Stats().Failed}, [2]uint64{4, 2})
	})
}
