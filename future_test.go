package gmp_test

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func TestFutureReturnsResultToEveryWaiter(t *testing.T) {
	forEachCaller(t, 2, func(t *testing.T, e *gmp.Executor) {
		ctx := t.Context()
		f := gmp.Submit(ctx, e, func(got context.Context) (int, error) {
			assertEqual(t, "context", got, ctx)
			return 7, errFirst
		})
		check := func(ctx context.Context) {
			value, err := f.Wait(ctx)
			assertEqual(t, "value", value, 7)
			assertErrorIs(t, err, errFirst)
		}
		var waiters sync.WaitGroup
		for range 8 {
			waiters.Go(func() { check(ctx) })
			waiters.Go(func() { <-f.Done(); check(newCanceledContext()) })
		}
		check(ctx)
		gmp.Block(waiters.Wait)
	})
}

func TestFutureWithManyWaitersRunsOnce(t *testing.T) {
	forEachCaller(t, 4, func(t *testing.T, e *gmp.Executor) {
		for range 50 {
			runs := 0
			f := submitFunc(e, func() { runs++ })
			must(t, gmp.For(t.Context(), e, 8, func(ctx context.Context, _ int) error {
				_, err := f.Wait(ctx)
				return err
			}))
			assertEqual(t, "runs", runs, 1)
		}
	})
}

func TestFutureReportsRethrownPanicOnce(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		var reported []error
		e := newExecutor(2, gmp.WithPanicHandler(func(p *gmp.PanicError) { reported = append(reported, p) }))
		err := runAsTask(e, func() { panic(runAsTask(e, func() { panic(errFirst) })) })
		e.Close()
		assertPanicValue(t, err, errFirst)
		assertErrorIs(t, err, errFirst)
		if len(reported) != 1 || reported[0] != err {
			t.Errorf("the handler got %v, expected only the waiter's %v", reported, err)
		}
	})
}

func TestFutureWaitReturnsOnCancellation(t *testing.T) {
	for name, test := range map[string]struct {
		limit    int
		internal bool
		duration time.Duration
		expected error
	}{
		"external":                {1, false, time.Second, context.DeadlineExceeded},
		"internal_with_free_slot": {2, true, time.Second, context.DeadlineExceeded},
		"internal_at_limit":       {1, true, time.Minute, nil},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				e := gmp.New(gmp.WithProcs(1), gmp.WithLimit(test.limit))
				defer e.Close()
				wait := func() {
					ctx, cancel := context.WithTimeout(t.Context(), time.Second)
					defer cancel()
					start, f := time.Now(), submitFunc(e, func() { sleepInBlock(time.Minute) })
					_, err := f.Wait(ctx)
					assertErrorIs(t, err, test.expected)
					assertEqual(t, "waited", time.Since(start), test.duration)
					must(t, waitForError(f))
				}
				if test.internal {
					must(t, runAsTask(e, wait))
				} else {
					wait()
				}
			})
		})
	}
}

func TestFutureDoneClosesOnCompletion(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e, start := gmp.NewPool(1), time.Now()
		defer e.Close()
		<-submitFunc(e, func() { time.Sleep(time.Second) }).Done()
		assertEqual(t, "time until Done", time.Since(start), time.Second)

		defer parkTasks(t, e, 1)()
		dropped := submitFunc(e, newForbiddenTask(t))
		assertErrorIs(t, e.Shutdown(newCanceledContext()), context.Canceled)
		for _, f := range []*gmp.Future[int]{dropped, submitFunc(e, newForbiddenTask(t))} {
			<-f.Done()
			assertErrorIs(t, waitForError(f), gmp.ErrClosed)
		}
	})
}

// An errPanicContext panics in one call of Err.
type errPanicContext struct {
	context.Context
	callsUntilPanic atomic.Int32
}

func (c *errPanicContext) Err() error {
	if c.callsUntilPanic.Add(-1) == 0 {
		panic(errFirst)
	}
	return c.Context.Err()
}

func TestDoBalancesCountersWhenContextErrPanics(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, busy := range []bool{false, true} {
			for call := range int32(4) {
				e, ctx := newExecutor(1, mutePanics), &errPanicContext{Context: t.Context()}
				ctx.callsUntilPanic.Store(call + 1)
				if busy {
					must(t, e.Go(func() { sleepInBlock(time.Second) }))
					synctest.Wait()
				}
				recoverPanic(func() { _, _ = gmp.Do(ctx, e, withNoResult(func() {})) })
				must(t, runAsTask(e, func() {})) // The only slot is free again.
				e.Close()
				s := e.Stats()
				assertEqual(t, fmt.Sprintf("Submitted, with busy=%t and a panic in call %d", busy, call+1), s.Submitted, s.Completed+s.Dropped)
			}
		}
	})
}

// A pairRunner runs a and b on e, and waits for both.
type pairRunner func(e *gmp.Executor, a, b func()) error

var pairRunners = map[string]pairRunner{
	"Submit": func(e *gmp.Executor, a, b func()) error {
		fa, fb := submitFunc(e, a), submitFunc(e, b)
		return errors.Join(waitForError(fa), waitForError(fb))
	},
	"Group": func(e *gmp.Executor, a, b func()) error {
		g, _ := gmp.NewGroup(context.Background(), e)
		g.Go(func() error { a(); return nil })
		g.Go(func() error { b(); return nil })
		return g.Wait()
	},
	"Join": func(e *gmp.Executor, a, b func()) error { gmp.Join(e, a, b); return nil },
	"For": func(e *gmp.Executor, a, b func()) error {
		return gmp.For(context.Background(), e, 2, func(_ context.Context, i int) error { []func(){a, b}[i](); return nil })
	},
	"Stream": func(e *gmp.Executor, a, b func()) error {
		call := func(_ context.Context, half func()) (int, error) { half(); return 0, nil }
		_, err := drainStream(gmp.Stream(context.Background(), e, slices.Values([]func(){a, b}), call))
		return err
	},
	"lane": func(e *gmp.Executor, a, b func()) error {
		lane := e.NewLane()
		defer lane.Close()
		return errors.Join(lane.Go(a), lane.Go(b))
	},
}

func forEachWait(t *testing.T, test func(t *testing.T, newExecutor executorFactory, both pairRunner)) {
	for name, both := range pairRunners {
		t.Run(name, func(t *testing.T) {
			forEachKind(t, func(t *testing.T, newExecutor executorFactory) { test(t, newExecutor, both) })
		})
	}
}

func TestWaiterRunsNoUnrelatedTask(t *testing.T) {
	forEachWait(t, func(t *testing.T, newExecutor executorFactory, both pairRunner) {
		for _, limit := range []int{1, 3} {
			e := newExecutor(limit)
			var mu sync.Mutex
			finished := 0
			lockMutex := func() { gmp.Block(mu.Lock); finished++; mu.Unlock() }
			submitUnrelated := func() { must(t, e.Go(lockMutex)) }
			must(t, e.Go(func() {
				mu.Lock()
				defer mu.Unlock()
				submitUnrelated()
				must(t, both(e, submitUnrelated, submitUnrelated))
			}))
			e.Close()
			assertEqual(t, "tasks that got the mutex", finished, 3)
		}
	})
}

// Otherwise every task that wraps a wait in Block would compute beyond the procs.
func TestWaiterInBlockAcquiresProcToRunTask(t *testing.T) {
	for name, both := range pairRunners {
		t.Run(name, func(t *testing.T) {
			failOnHang(t)
			e := gmp.New(gmp.WithProcs(1), gmp.WithLimit(1))
			defer e.Close()
			work := func() { assertEqual(t, "tasks with a proc during the work", e.Stats().Running, 1) }
			must(t, runAsTask(e, func() {
				gmp.Block(func() {
					must(t, both(e, work, work))
					assertEqual(t, "tasks with a proc after the wait", e.Stats().Running, 0)
				})
			}))
		})
	}
}

func TestWaiterFromAnotherExecutorReleasesProcAndRunsNoTask(t *testing.T) {
	for name, both := range pairRunners {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				home, other := gmp.New(gmp.WithProcs(1)), gmp.NewPool(1)
				defer home.Close()
				defer other.Close()
				release := parkTasks(t, other, 1)
				var ran atomic.Int64
				count := func() { ran.Add(1) }
				waiter := submitFunc(home, func() { must(t, both(other, count, count)) })
				synctest.Wait()
				assertEqual(t, "ran while the other was full", ran.Load(), 0)
				assertEqual(t, "tasks with a proc", home.Stats().Running, 0)
				release()
				must(t, waitForError(waiter))
				assertEqual(t, "ran", ran.Load(), 2)
			})
		})
	}
}

// With one slot, no other worker comes to clear away the queue entries of work
// that the waiter has run.
func TestRepeatedWaitsDoNotGrowQueue(t *testing.T) {
	failOnHang(t)
	e := gmp.NewPool(1)
	defer e.Close()
	for name, both := range pairRunners {
		for where, target := range map[string]*gmp.Executor{"its executor": e, "a lane": e.NewLane()} {
			must(t, runAsTask(e, func() {
				for range 1500 {
					must(t, both(target, func() {}, func() {}))
				}
				if queued := e.Stats().Queued; queued > 1000 {
					t.Errorf("%s on %s left %d entries queued", name, where, queued)
				}
			}))
			e.Wait()
		}
	}
}

// A small bound on the stack lets a short chain stand for one of millions. The
// bound is the whole process's, and passing it is fatal.
func TestDeepWaitsDoNotOverflowStack(t *testing.T) {
	const depth, maxStack = 50_000, 16 << 20
	chain := func(ctx context.Context, e *gmp.Executor, link func()) error {
		last := submitFunc(e, link)
		for range depth - 1 {
			before := last
			last = gmp.Submit(ctx, e, func(ctx context.Context) (int, error) { defer link(); return before.Wait(ctx) })
		}
		_, err := last.Wait(ctx)
		return err
	}
	nestedBy := func(wait func(context.Context, *gmp.Executor, func() error) error) func(context.Context, *gmp.Executor, func()) error {
		return func(ctx context.Context, e *gmp.Executor, link func()) error {
			var descend func(remaining int) error
			descend = func(remaining int) error {
				if remaining == 0 {
					return nil
				}
				link()
				return wait(ctx, e, func() error { return descend(remaining - 1) })
			}
			return descend(depth)
		}
	}
	for name, build := range map[string]func(ctx context.Context, e *gmp.Executor, link func()) error{
		"chain of futures": chain,
		"nested futures": nestedBy(func(ctx context.Context, e *gmp.Executor, task func() error) error {
			_, err := gmp.Submit(ctx, e, func(context.Context) (int, error) { return 0, task() }).Wait(ctx)
			return err
		}),
		"nested groups": nestedBy(func(ctx context.Context, e *gmp.Executor, task func() error) error {
			g, _ := gmp.NewGroup(ctx, e)
			g.Go(task)
			return g.Wait()
		}),
	} {
		t.Run(name, func(t *testing.T) {
			assertSubprocessSucceeds(t, func() {
				debug.SetMaxStack(maxStack)
				pool, e := gmp.NewPool(1), gmp.New(gmp.WithLimit(2))
				for target, ctx := range map[*gmp.Executor]context.Context{
					pool: context.Background(), pool.NewLane(): t.Context(), e: t.Context(),
				} {
					var links atomic.Int64
					must(t, runAsTask(target, func() { must(t, build(ctx, target, func() { links.Add(1) })) }))
					assertEqual(t, "links", links.Load(), depth)
				}
			})
		})
	}
}
