package gmp_test

import (
	"context"
	"math"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func TestKeyedRunsEachKeySeriallyInOrder(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		const producers, tasksEach, keys = 4, 1000, 7
		for _, size := range sampleQueueSizes {
			e := newExecutor(4, gmp.WithQueueSize(size), mutePanics)
			keyed := gmp.NewKeyed[int](e)
			var ran [keys][producers]int // unguarded, for the race detector
			var running [keys]concurrencyTracker
			var panics atomic.Uint64
			produce := func(producer int) {
				random := rand.New(rand.NewPCG(1, uint64(producer)))
				var submitted [keys]int
				for range tasksEach {
					key, kind := random.IntN(keys), random.IntN(200)
					index := submitted[key]
					submitted[key]++
					task := func() {
						running[key].add(1)
						defer running[key].add(-1)
						assertEqual(t, "earlier tasks", ran[key][producer], index)
						switch ran[key][producer]++; {
						case kind == 0:
							panics.Add(1)
							panic("keyed")
						case kind == 1:
							runtime.Goexit()
						case kind > 190:
							gmp.Block(runtime.Gosched)
						}
					}
					if kind == 2 && producer > 0 { // An internal waiter could run a task that calls Goexit.
						must(t, waitForError(gmp.SubmitKeyed(t.Context(), keyed, key, withNoResult(task))))
					} else {
						must(t, keyed.Go(key, task))
					}
				}
			}
			must(t, e.Go(func() { produce(0) }))
			runConcurrently(producers-1, func(i int) { produce(i + 1) })
			e.Close()
			assertTaskTotals(t, e, 1+producers*tasksEach, 0)
			assertEqual(t, "Panicked", e.Stats().Panicked, panics.Load())
			for key := range running {
				running[key].assertAtMost(t, 1)
			}
		}
	})
}

// newWarmKeyed returns a Keyed that has run many short tasks, and so may batch the next.
// It leaves e paused.
func newWarmKeyed(t *testing.T, e *gmp.Executor) *gmp.Keyed[int] {
	keyed := gmp.NewKeyed[int](e)
	for key := range 300 {
		must(t, keyed.Go(key, func() {}))
	}
	e.Wait()
	e.SetLimit(0)
	synctest.Wait()
	return keyed
}

func TestKeyedBacklogDelaysNoOtherKey(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for duration, maxCount := range map[time.Duration]int{0: 200, time.Second: 40} {
			e := newExecutor(1)
			keyed, hotCount := newWarmKeyed(t, e), 0
			for range 2000 {
				must(t, keyed.Go(0, func() { time.Sleep(duration); hotCount++ }))
			}
			// The pause is lifted with the other key's task already queued.
			must(t, keyed.Go(1, func() {
				if hotCount > maxCount {
					t.Errorf("a task waited for %d tasks of %v of another key", hotCount, duration)
				}
			}))
			e.SetLimit(1)
			e.Wait()
			e.Close()
		}
	})
}

func TestKeyedBlockedTaskBlocksOnlyItsKey(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		const tasks, keys, blocked = 1000, 100, 250
		const deferred = (tasks - blocked) / keys
		e := newExecutor(4)
		defer e.Close()
		keyed, gate := newWarmKeyed(t, e), make(chan struct{})
		defer close(gate)
		var ran atomic.Int64
		for i := range tasks {
			must(t, keyed.Go(i%keys, func() {
				if i == blocked {
					<-gate
				}
				ran.Add(1)
			}))
		}
		assertEqual(t, "Queued while paused", e.Queued(), tasks)
		e.SetLimit(4)
		time.Sleep(time.Second)
		assertEqual(t, "tasks run", ran.Load(), tasks-deferred-1)
		assertEqual(t, "Queued", e.Queued(), deferred)
		assertEqual(t, "InFlight", e.InFlight(), 1)
	})
}

func TestKeyedBacklogObeysPauseAndExpiredShutdown(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		const tasks, pauseAt, blockAt = 1000, 250, 500
		e := newExecutor(1)
		keyed, gate, ran := newWarmKeyed(t, e), make(chan struct{}), 0
		for range tasks {
			must(t, keyed.Go(0, func() {
				switch ran++; ran {
				case pauseAt:
					e.SetLimit(0)
				case blockAt:
					<-gate
				}
			}))
		}
		e.SetLimit(1)
		synctest.Wait()
		assertEqual(t, "tasks run before the pause", ran, pauseAt)
		assertEqual(t, "Queued", e.Queued(), tasks-pauseAt)
		e.SetLimit(1)
		synctest.Wait()
		assertErrorIs(t, e.Shutdown(newCanceledContext()), context.Canceled)
		assertEqual(t, "Dropped while the key is busy", e.Stats().Dropped, tasks-blockAt)
		assertEqual(t, "Queued after Shutdown", e.Queued(), 0)
		close(gate)
		e.Close()
		assertEqual(t, "tasks run", ran, blockAt)
	})
}

func TestKeyedDeferredTasksCountTowardQueueSize(t *testing.T) {
	for _, size := range []int{0, 5} {
		runInBubble(t, func(t *testing.T) {
			e := gmp.NewPool(8, gmp.WithQueueSize(size))
			keyed, release := gmp.NewKeyed[int](e), make(chan struct{})
			var accepted atomic.Int64
			go func() {
				for keyed.Go(0, func() { <-release }) == nil {
					accepted.Add(1)
				}
			}()
			synctest.Wait()
			assertEqual(t, "accepted", accepted.Load(), int64(1+size))
			assertEqual(t, "queued", e.Stats().Queued, size)
			assertEqual(t, "InFlight", e.InFlight(), 1)
			go e.Close() // rejects the blocked producer
			synctest.Wait()
			close(release)
			e.Close()
			assertEqual(t, "completed", e.Stats().Completed, uint64(1+size))
			assertEqual(t, "Rejected", e.Stats().Rejected, 1)
		})
	}
}

func TestKeyedTryGoRejectsWhenExecutorQueueIsFull(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, size := range []int{0, 2} {
			e := newExecutor(2, gmp.WithQueueSize(size))
			keyed := gmp.NewKeyed[string](e)
			gate := make(chan struct{})
			for range 1 + size {
				must(t, keyed.TryGo("busy", func() { receiveInBlock(gate) }))
				synctest.Wait()
			}
			assertErrorIs(t, keyed.TryGo("busy", newForbiddenTask(t)), gmp.ErrFull)
			must(t, keyed.TryGo("could start", func() { receiveInBlock(gate) }))
			assertErrorIs(t, keyed.TryGo("could not", newForbiddenTask(t)), gmp.ErrFull)
			close(gate)
			e.Close()
			assertTaskTotals(t, e, 2+size, 0)
		}
	})
}

// See temporalio/temporal PR 9141.
func TestKeyedIdleKeyStartsWhileBacklogFillsQueue(t *testing.T) {
	forEachQueueSize(t, 16, []int{0, 1, 16, 300}, func(t *testing.T, e *gmp.Executor, size int) {
		const hot, others = -1, 200
		keyed, gate := gmp.NewKeyed[int](e), make(chan struct{})
		var producers sync.WaitGroup
		producers.Go(func() {
			for range size + 5 { // The last few wait for capacity.
				must(t, keyed.Go(hot, func() { gmp.Block(func() { <-gate }) }))
			}
		})
		synctest.Wait()
		var ran atomic.Int64
		producers.Go(func() {
			for key := range others {
				must(t, keyed.Go(key, func() { ran.Add(1) }))
				must(t, e.Go(func() { ran.Add(1) }))
			}
		})
		synctest.Wait()
		assertEqual(t, "tasks run beside the backlog", ran.Load(), 2*others)
		close(gate)
		producers.Wait()
	})
}

func TestKeyedWithFullQueueRunsEveryTask(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 1, 4, 300}, func(t *testing.T, e *gmp.Executor, size int) {
		keyed := gmp.NewKeyed[int](e)
		submitThroughFullQueue(t, e, size, func(task func()) { must(t, keyed.Go(0, task)) })
	})
}

func TestKeyLimitStartsTasksInOrder(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		const tasks = 8
		for _, keyLimit := range []int{1, 3} {
			e := newExecutor(tasks)
			keyed := gmp.NewKeyed[string](e, gmp.WithKeyLimit(keyLimit))
			var started [tasks]atomic.Bool
			endOne := make(chan struct{})
			for i := range tasks {
				must(t, keyed.Go("busy", func() { started[i].Store(true); receiveInBlock(endOne) }))
			}
			must(t, waitForError(gmp.SubmitKeyed(t.Context(), keyed, "other", withNoResult(func() {}))))
			for ended := range tasks {
				synctest.Wait()
				for i := range started {
					assertEqual(t, "started", started[i].Load(), i < ended+keyLimit)
				}
				endOne <- struct{}{}
			}
			e.Close()
			assertTaskTotals(t, e, tasks+1, 0)
		}
	})
}

func TestKeyLimitAboveExecutorLimitKeepsOrder(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		keyed := gmp.NewKeyed[int](e, gmp.WithKeyLimit(3))
		var order []int
		add := func(from int) {
			for i := from; i < from+10; i++ {
				must(t, keyed.Go(0, func() { order = append(order, i) }))
			}
		}
		add(0)
		must(t, runAsTask(e, func() { add(10) }))
		e.Close()
		assertSequence(t, order, 20)
	})
}

func TestKeyQueueSizeBlocksOnlyThatKey(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, keyLimit := range []int{1, 2} {
			for _, size := range []int{0, 3} {
				e := newExecutor(4)
				keyed := gmp.NewKeyed[string](e, gmp.WithKeyLimit(keyLimit), gmp.WithKeyQueueSize(size))
				gate := make(chan struct{})
				for range keyLimit + size {
					must(t, keyed.TryGo("full", func() { receiveInBlock(gate) }))
				}
				assertErrorIs(t, keyed.TryGo("full", newForbiddenTask(t)), gmp.ErrFull)
				assertEqual(t, "Rejected", e.Stats().Rejected, 1)

				waiting := callInBackground(func() error { return keyed.Go("full", func() {}) })
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				assertErrorIs(t, keyed.GoContext(ctx, "full", withUnusedContext(newForbiddenTask(t))), context.DeadlineExceeded)
				cancel()
				ctx, cancel = context.WithTimeout(t.Context(), time.Second)
				assertErrorIs(t, waitForError(gmp.SubmitKeyed(ctx, keyed, "full", withNoResult(newForbiddenTask(t)))), context.DeadlineExceeded)
				cancel()
				must(t, keyed.TryGo("other", func() {}))
				assertEqual(t, "Go returned while its key was full", len(waiting), 0)

				close(gate)
				must(t, <-waiting)
				e.Close()
				assertTaskTotals(t, e, keyLimit+size+2, 0)
			}
		}
	})
}

func TestKeyQueueSizeServesSubmittersInArrivalOrder(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		const submitters, rounds = 16, 4
		e := newExecutor(4)
		keyed := gmp.NewKeyed[int](e, gmp.WithKeyQueueSize(1))
		for range 2 {
			must(t, keyed.Go(0, func() { sleepInBlock(time.Second) }))
		}
		var order []int
		var wg sync.WaitGroup
		for i := range submitters {
			wg.Go(func() {
				for round := range rounds {
					must(t, keyed.Go(0, func() { order = append(order, round*submitters+i); sleepInBlock(time.Second) }))
				}
			})
			synctest.Wait()
		}
		wg.Wait()
		e.Close()
		assertSequence(t, order, submitters*rounds)
	})
}

func TestKeyQueueSizeNeverBlocksInternalCaller(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		keyed := gmp.NewKeyed[int](e, gmp.WithKeyQueueSize(1))
		var order []int
		must(t, keyed.Go(0, func() {
			for i := range 5 {
				must(t, keyed.Go(0, func() { order = append(order, i) }))
			}
			assertErrorIs(t, keyed.TryGo(0, newForbiddenTask(t)), gmp.ErrFull)
		}))
		e.Close()
		assertSequence(t, order, 5)
	})
}

func TestKeyQueueSizeBlockedCallerIsRejectedByStop(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2)
		keyed := gmp.NewKeyed[int](e, gmp.WithKeyQueueSize(1))
		gate := make(chan struct{})
		for range 2 {
			must(t, keyed.Go(0, func() { receiveInBlock(gate) }))
		}
		waiting := callInBackground(func() error { return keyed.Go(0, newForbiddenTask(t)) })
		e.Stop()
		assertErrorIs(t, <-waiting, gmp.ErrClosed)
		close(gate)
		e.Close()
		assertTaskTotals(t, e, 2, 0)
	})
}

func TestSubmitKeyedCompletesAfterExpiredShutdown(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		const events, keys, limit = 300, 5, 4
		for _, keyLimit := range []int{1, 2} {
			e := newExecutor(limit)
			keyed := gmp.NewKeyed[int](e, gmp.WithKeyLimit(keyLimit))
			var ran [events]bool
			var futures []*gmp.Future[int]
			for i := range events {
				futures = append(futures, gmp.SubmitKeyed(t.Context(), keyed, i%keys, withNoResult(func() {
					ran[i] = true
					sleepInBlock(time.Second)
				})))
			}
			assertErrorIs(t, shutDownAfter(e, 10*time.Second+time.Second/2), context.DeadlineExceeded)
			dropped := int(e.Stats().Dropped)
			nacked := 0
			for i, f := range futures {
				if err := waitForError(f); err != nil {
					assertErrorIs(t, err, gmp.ErrClosed)
					assertEqual(t, "a dropped task ran", ran[i], false)
					nacked++
				}
			}
			assertEqual(t, "Dropped when Shutdown returned", dropped, nacked)
			e.Close()
			assertTaskTotals(t, e, events-nacked, nacked)
		}
	})
}

func TestSubmitKeyedWaiterRunsEarlierTasksOfKey(t *testing.T) {
	forEachCaller(t, 1, func(t *testing.T, e *gmp.Executor) {
		for _, keyLimit := range []int{1, 2} {
			for _, ctx := range []context.Context{context.Background(), t.Context()} {
				keyed := gmp.NewKeyed[int](e, gmp.WithKeyLimit(keyLimit))
				var order []int
				for i := range 5 {
					must(t, keyed.Go(0, func() { order = append(order, i) }))
				}
				earlier, err := gmp.SubmitKeyed(ctx, keyed, 0, func(context.Context) (int, error) { return len(order), nil }).Wait(ctx)
				must(t, err)
				assertSequence(t, order, earlier)
				assertEqual(t, "earlier tasks", earlier, 5)
			}
		}
	})
}

func TestSubmitKeyedWaiterRunsNoTaskOfOtherKey(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		defer e.Close()
		keyed := gmp.NewKeyed[string](e)
		must(t, e.Go(func() {
			waiting := true
			must(t, keyed.Go("other", func() { assertEqual(t, "ran during the wait", waiting, false) }))
			must(t, keyed.Go("awaited", func() {}))
			must(t, waitForError(gmp.SubmitKeyed(t.Context(), keyed, "awaited", withNoResult(func() {}))))
			waiting = false
		}))
	})
}

func TestKeyedReleasesIdleKeys(t *testing.T) {
	failOnHang(t)
	e := gmp.New()
	defer e.Close()
	type key [64]byte
	keyed, collected := gmp.NewKeyed[*key](e), new(atomic.Int64)
	for range 100 {
		k := new(key)
		runtime.AddCleanup(k, func(n *atomic.Int64) { n.Add(1) }, collected)
		must(t, keyed.Go(k, func() {}))
		must(t, keyed.Go(k, func() {}))
	}
	e.Wait()
	for collected.Load() < 100 {
		runtime.GC()
	}
	runtime.KeepAlive(keyed)
}

func TestKeyedComparesInterfaceKeysByEquality(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, account := gmp.NewPool(100), new(int)
		defer e.Close()
		keyed, release := gmp.NewKeyed[any](e), make(chan struct{})
		defer close(release)
		for range 10 {
			*account++ // the key is the pointer, not what it points to
			must(t, keyed.Go(account, func() { <-release }))
		}
		synctest.Wait()
		if running := e.InFlight(); running != 1 {
			t.Fatalf("%d tasks of one key are running", running)
		}
		for _, key := range []any{nil, nil, (*int)(nil), (*int)(nil), 1, 1, "1"} {
			must(t, keyed.Go(key, func() { <-release }))
		}
		synctest.Wait()
		assertEqual(t, "running", e.InFlight(), 5)
	})
}

func TestKeyedRecoversFromUnhashableKey(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 1, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		keyed, ran := gmp.NewKeyed[any](e), make(runLog, 100)
		for i := range ran {
			assertEqual(t, "panicked", recoverPanic(func() { _ = keyed.Go([]int{i}, newForbiddenTask(t)) }) != nil, true)
			must(t, keyed.Go(i, ran.task(i)))
		}
		e.Wait()
		ran.assertEachOnce(t)
	})
}

func TestKeyedRejectsInvalidArguments(t *testing.T) {
	failOnHang(t)
	e, ctx, task := gmp.New(), t.Context(), newForbiddenTask(t)
	defer e.Close()
	assertMisusePanic(t, "WithKeyLimit", func() { gmp.NewKeyed[int](e, gmp.WithKeyLimit(0)) })
	assertMisusePanic(t, "WithKeyQueueSize", func() { gmp.NewKeyed[int](e, gmp.WithKeyQueueSize(-1)) })
	for _, test := range []struct {
		keyed *gmp.Keyed[float64]
		key   float64
		cause string
	}{{gmp.NewKeyed[float64](e, gmp.KeyedOption{}), math.NaN(), "key"}, {nil, 0, "Keyed"}, {new(gmp.Keyed[float64]), 0, "Keyed"}} {
		assertMisusePanic(t, test.cause, func() { _ = test.keyed.Go(test.key, task) })
		assertMisusePanic(t, test.cause, func() { _ = test.keyed.TryGo(test.key, task) })
		assertMisusePanic(t, test.cause, func() { _ = test.keyed.GoContext(ctx, test.key, withUnusedContext(task)) })
		assertMisusePanic(t, test.cause, func() { gmp.SubmitKeyed(ctx, test.keyed, test.key, withNoResult(task)) })
	}
	assertEqual(t, "Submitted", e.Stats().Submitted, 0)
}

func TestDeferredTasksUseQueueCapacityAfterShortTasks(t *testing.T) {
	failOnHang(t)
	const queueSize = 1000
	e := gmp.NewPool(1, gmp.WithQueueSize(queueSize))
	defer e.Close()
	goTimes(t, e, scaleDown(50_000), func() {})
	e.Wait()
	e.SetLimit(0)
	keyed := gmp.NewKeyed[int](e)
	for range queueSize {
		must(t, keyed.Go(0, func() {}))
	}
	assertErrorIs(t, e.TryGo(func() {}), gmp.ErrFull)
}
