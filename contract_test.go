package gmp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/gmp/gmp"
)

// methodTraits are the documented differences between submit methods.
type methodTraits uint

const (
	detached        methodTraits = 1 << iota // Returns once the tasks are accepted, and reports no outcome.
	contextFree                              // Takes no context.
	errorFree                                // The function returns no error.
	skipsCanceled                            // Skips canceled work even without WithSkipCanceled.
	acceptsCanceled                          // Accepts a context that is already canceled.
	callerRuns                               // An external caller may run the function itself.
	alwaysRuns                               // Runs the function in the caller if it is rejected or dropped.
	abandons                                 // Returns when its context is canceled, even if the function is running.
	hasDependency                            // Waits for another task, and is dropped if its context is canceled meanwhile.
	batched                                  // Stats does not count one task for each call of the function.

	loopTraits   = skipsCanceled | callerRuns | batched
	streamTraits = skipsCanceled | batched
)

// An indexedTask is the function under test. index is in [0, n).
type indexedTask = func(ctx context.Context, index int) error

// A submitMethod is a row of the contract table.
type submitMethod struct {
	name   string
	traits methodTraits
	// run submits task for each index in [0, n), and waits for the outcome unless
	// the method is detached.
	run func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error
	// submitNil makes the same call with a nil function.
	submitNil func(ctx context.Context, e *gmp.Executor)
}

// submitMethods is the contract table: every TestContract test runs each row on
// each of contractExecutors. The Try rows fall back to the blocking call on ErrFull.
var submitMethods = []submitMethod{
	{"Go", detached | contextFree, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		return e.Go(func() { _, _ = task(ctx) })
	}), func(_ context.Context, e *gmp.Executor) { _ = e.Go(nil) }},

	{"TryGo", detached | contextFree, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		if err := e.TryGo(func() { _, _ = task(ctx) }); err != gmp.ErrFull {
			return err
		}
		return e.Go(func() { _, _ = task(ctx) })
	}), func(_ context.Context, e *gmp.Executor) { _ = e.TryGo(nil) }},

	{"GoContext", detached, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		return e.GoContext(ctx, func(ctx context.Context) { _, _ = task(ctx) })
	}), func(ctx context.Context, e *gmp.Executor) { _ = e.GoContext(ctx, nil) }},

	{"GoAfter", detached, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		return e.GoAfter(ctx, time.Microsecond, func(ctx context.Context) { _, _ = task(ctx) })
	}), func(ctx context.Context, e *gmp.Executor) { _ = e.GoAfter(ctx, 0, nil) }},

	{"Do", skipsCanceled | callerRuns, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		_, err := gmp.Do(ctx, e, task)
		return err
	}), func(ctx context.Context, e *gmp.Executor) { _, _ = gmp.Do[int](ctx, e, nil) }},

	{"Submit", 0, runFutures(gmp.Submit[int]),
		func(ctx context.Context, e *gmp.Executor) { gmp.Submit[int](ctx, e, nil) }},

	{"TrySubmit", 0, runFutures(func(ctx context.Context, e *gmp.Executor, task resultTask) *gmp.Future[int] {
		if future, err := gmp.TrySubmit(ctx, e, task); err == nil {
			return future
		}
		return gmp.Submit(ctx, e, task)
	}), func(ctx context.Context, e *gmp.Executor) { _, _ = gmp.TrySubmit[int](ctx, e, nil) }},

	{"Race", skipsCanceled | abandons, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		_, err := gmp.Race(ctx, e, task)
		return unwrapSingleError(err)
	}), func(ctx context.Context, e *gmp.Executor) { _, _ = gmp.Race[int](ctx, e, nil) }},

	{"Hedge", skipsCanceled | abandons, runEach(func(ctx context.Context, e *gmp.Executor, task resultTask) error {
		_, err := gmp.Hedge(ctx, e, time.Millisecond, 1, task)
		return unwrapSingleError(err)
	}), func(ctx context.Context, e *gmp.Executor) { _, _ = gmp.Hedge[int](ctx, e, 0, 1, nil) }},

	{"SubmitWithDeps", 0, runFutures(func(ctx context.Context, e *gmp.Executor, task resultTask) *gmp.Future[int] {
		return gmp.SubmitWithDeps(ctx, e, nil, task)
	}), func(ctx context.Context, e *gmp.Executor) { gmp.SubmitWithDeps[int](ctx, e, nil, nil) }},

	{"Then", batched | hasDependency, runFutures(func(ctx context.Context, e *gmp.Executor, task resultTask) *gmp.Future[int] {
		return gmp.SubmitWithDeps(ctx, e, nil, withNoResult(func() {})).Then(ctx, func(ctx context.Context, _ int) (int, error) { return task(ctx) })
	}), func(ctx context.Context, e *gmp.Executor) {
		gmp.Submit(newCanceledContext(), e, withNoResult(func() {})).Then[int](ctx, nil)
	}},

	{"Group", acceptsCanceled, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		g, ctx := gmp.NewGroup(ctx, e)
		for i := range n {
			g.Go(func() error { return task(ctx, i) })
		}
		return g.Wait()
	}, func(ctx context.Context, e *gmp.Executor) { g, _ := gmp.NewGroup(ctx, e); g.Go(nil) }},

	{"LimitedGroup", acceptsCanceled, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		g, ctx := gmp.NewGroup(ctx, e)
		g.SetLimit(2)
		for i := range n {
			if member := func() error { return task(ctx, i) }; !g.TryGo(member) {
				g.Go(member)
			}
		}
		return g.WaitAll()
	}, func(ctx context.Context, e *gmp.Executor) { g, _ := gmp.NewGroup(ctx, e); g.TryGo(nil) }},

	{"Join", contextFree | errorFree | callerRuns | alwaysRuns | batched, runJoins(gmp.Join),
		func(_ context.Context, e *gmp.Executor) { gmp.Join(e, func() {}, nil) }},

	{"JoinFunc", contextFree | errorFree | callerRuns | alwaysRuns | batched, runJoins(func(e *gmp.Executor, a, b func()) {
		gmp.JoinFunc(e, func(half func()) int { half(); return 0 }, a, b)
	}), func(_ context.Context, e *gmp.Executor) { gmp.JoinFunc[int, int](e, nil, 0, 0) }},

	{"For", loopTraits, gmp.For,
		func(ctx context.Context, e *gmp.Executor) { _ = gmp.For(ctx, e, 1, nil) }},

	{"ForRange", loopTraits, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		return gmp.ForRange(ctx, e, n, func(ctx context.Context, lo, hi int) (err error) {
			for i := lo; i < hi && err == nil; i++ {
				err = task(ctx, i)
			}
			return err
		})
	}, func(ctx context.Context, e *gmp.Executor) { _ = gmp.ForRange(ctx, e, 1, nil) }},

	{"Map", loopTraits, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		indexes := make([]int, n)
		for i := range indexes {
			indexes[i] = i
		}
		_, err := gmp.Map(ctx, e, indexes, toMapper(task))
		return err
	}, func(ctx context.Context, e *gmp.Executor) { _, _ = gmp.Map[int, int](ctx, e, []int{0}, nil) }},

	{"Reduce", loopTraits | errorFree, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		_, err := gmp.Reduce(ctx, e, n, func(lo, hi int) int {
			for i := lo; i < hi; i++ {
				_ = task(ctx, i)
			}
			return 0
		}, func(int, int) int { return 0 })
		return err
	}, func(ctx context.Context, e *gmp.Executor) { _, _ = gmp.Reduce[int](ctx, e, 1, nil, nil) }},

	{"Stream", streamTraits, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		_, err := drainStream(gmp.Stream(ctx, e, newSequence(n), toMapper(task)))
		return err
	}, func(ctx context.Context, e *gmp.Executor) { gmp.Stream[int, int](ctx, e, newSequence(1), nil) }},

	{"Stream2", streamTraits, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		source := func(yield func(int, error) bool) { newSequence(n)(func(i int) bool { return yield(i, nil) }) }
		_, err := drainStream(gmp.Stream2(ctx, e, source, toMapper(task), gmp.Unordered()))
		return err
	}, func(ctx context.Context, e *gmp.Executor) {
		gmp.Stream2[int, int](ctx, e, func(func(int, error) bool) {}, nil)
	}},

	{"StreamChan", streamTraits, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		_, err := drainStream(gmp.StreamChan(ctx, e, newSequenceChannel(n), toMapper(task)))
		return err
	}, func(ctx context.Context, e *gmp.Executor) {
		gmp.StreamChan[int, int](ctx, e, newSequenceChannel(1), nil)
	}},

	{"Keyed.Go", detached | contextFree, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) (err error) {
		keyed := gmp.NewKeyed[int](e)
		for i := 0; i < n && err == nil; i++ {
			if err = keyed.TryGo(i%2, func() { _ = task(ctx, i) }); err == gmp.ErrFull {
				err = keyed.Go(i%2, func() { _ = task(ctx, i) })
			}
		}
		return err
	}, func(_ context.Context, e *gmp.Executor) { _ = gmp.NewKeyed[int](e).Go(0, nil) }},

	{"Keyed.GoContext", detached, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) (err error) {
		keyed := gmp.NewKeyed[int](e)
		for i := 0; i < n && err == nil; i++ {
			err = keyed.GoContext(ctx, i%2, func(ctx context.Context) { _ = task(ctx, i) })
		}
		return err
	}, func(ctx context.Context, e *gmp.Executor) { _ = gmp.NewKeyed[int](e).GoContext(ctx, 0, nil) }},

	{"SubmitKeyed", 0, func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		keyed := gmp.NewKeyed[int](e)
		return runFutures(func(ctx context.Context, _ *gmp.Executor, task resultTask) *gmp.Future[int] {
			return gmp.SubmitKeyed(ctx, keyed, 0, task)
		})(ctx, e, n, task)
	}, func(ctx context.Context, e *gmp.Executor) {
		gmp.SubmitKeyed[int, int](ctx, gmp.NewKeyed[int](e), 0, nil)
	}},
}

type (
	resultTask = func(context.Context) (int, error)
	runFunc    = func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error
)

// runEach adapts a call that takes one task. It stops at the first error.
func runEach(submit func(context.Context, *gmp.Executor, resultTask) error) runFunc {
	return func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) (err error) {
		for i := 0; i < n && err == nil; i++ {
			err = submit(ctx, e, func(ctx context.Context) (int, error) { return i, task(ctx, i) })
		}
		return err
	}
}

// runFutures adapts a call that returns a future. It submits every task, and then waits for each.
func runFutures(submit func(context.Context, *gmp.Executor, resultTask) *gmp.Future[int]) runFunc {
	return func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) (err error) {
		futures := make([]*gmp.Future[int], n)
		for i := range futures {
			futures[i] = submit(ctx, e, func(ctx context.Context) (int, error) { return i, task(ctx, i) })
		}
		for _, future := range futures {
			if _, futureErr := future.Wait(context.WithoutCancel(ctx)); err == nil {
				err = futureErr
			}
		}
		return err
	}
}

// runJoins adapts a join, as a recursion over the indexes. It returns the *PanicError that the join raises.
func runJoins(join func(e *gmp.Executor, a, b func())) runFunc {
	return func(ctx context.Context, e *gmp.Executor, n int, task indexedTask) error {
		var newHalf func(lo, hi int) func()
		newHalf = func(lo, hi int) func() {
			return func() {
				if mid := (lo + hi) / 2; hi-lo > 1 {
					join(e, newHalf(lo, mid), newHalf(mid, hi))
				} else if hi > lo {
					_ = task(ctx, lo)
				}
			}
		}
		switch value := recoverPanic(func() { join(e, newHalf(0, n/2), newHalf(n/2, n)) }).(type) {
		case nil:
			return nil
		case *gmp.PanicError:
			return value
		default:
			panic(value)
		}
	}
}

// unwrapSingleError returns the error of a race's only attempt.
func unwrapSingleError(err error) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()[0]
	}
	return err
}

func toMapper(task indexedTask) func(context.Context, int) (int, error) {
	return func(ctx context.Context, i int) (int, error) { return i, task(ctx, i) }
}

// has reports whether m has any of traits.
func (m submitMethod) has(traits methodTraits) bool { return m.traits&traits != 0 }

// runPlain is run for a function that has no parameter and no result.
func (m submitMethod) runPlain(ctx context.Context, e *gmp.Executor, n int, task func()) error {
	return m.run(ctx, e, n, func(context.Context, int) error { task(); return nil })
}

// contractExecutors are the columns of the contract table.
var contractExecutors = []struct {
	name        string
	newRoot     executorFactory
	isLane      bool
	queueOption gmp.Option
}{
	{"New", newFactory(2), false, gmp.Option{}},
	{"Pool", gmp.NewPool, false, gmp.Option{}},
	{"SmallQueue", newFactory(1), false, gmp.WithQueueSize(2)},
	{"NoQueue", gmp.NewPool, false, gmp.WithQueueSize(0)},
	{"Lane", newFactory(2), true, gmp.Option{}},
	{"PoolLane", gmp.NewPool, true, gmp.WithQueueSize(2)},
}

// A contractCell is one submit method on one kind of executor.
type contractCell struct {
	submitMethod
	// newExecutor returns an executor that is closed when the test ends.
	newExecutor executorFactory
}

// A cellFilter selects the cells to which a property applies.
type cellFilter struct {
	without    methodTraits // Methods with any of these traits are left out.
	needsQueue bool
	realTime   bool // Run outside a synctest bubble.
}

// forEachCell runs test on the selected cells, as subtests named method/executor.
func forEachCell(t *testing.T, filter cellFilter, test func(t *testing.T, c contractCell)) {
	for _, method := range submitMethods {
		for _, kind := range contractExecutors {
			if method.has(filter.without) || filter.needsQueue && kind.name == "NoQueue" {
				continue
			}
			runCell := func(t *testing.T) {
				test(t, contractCell{method, func(limit int, opts ...gmp.Option) *gmp.Executor {
					opts = append([]gmp.Option{kind.queueOption}, opts...)
					if kind.isLane {
						return newLaneFactory(t, kind.newRoot)(limit, opts...)
					}
					root := kind.newRoot(limit, opts...)
					t.Cleanup(root.Close)
					return root
				}})
			}
			t.Run(method.name+"/"+kind.name, func(t *testing.T) {
				if filter.realTime {
					failOnHang(t)
					runCell(t)
				} else {
					runInBubble(t, runCell)
				}
			})
		}
	}
}

// startCall submits one task from a new external goroutine, and returns once the
// task is queued or running. The channel receives the call's outcome.
func (c contractCell) startCall(ctx context.Context, e *gmp.Executor, task func()) <-chan error {
	result := make(chan error, 1)
	go func() { result <- c.runPlain(ctx, e, 1, task) }()
	time.Sleep(time.Second)
	return result
}

// assertOutcome checks the error of an accepted task, which a detached method does not report.
func (c contractCell) assertOutcome(t *testing.T, actual, expected error) {
	t.Helper()
	if c.has(detached) {
		expected = nil
	}
	assertErrorIs(t, actual, expected)
}

// assertIdle waits for e, and checks that its counters balance and its gauges are zero.
func assertIdle(t *testing.T, e *gmp.Executor) gmp.Stats {
	t.Helper()
	e.Wait()
	s := e.Stats()
	assertEqual(t, "Submitted", s.Submitted, s.Completed+s.Dropped)
	assertEqual(t, "Running, Blocked, Queued and Delayed", [4]int{s.Running, s.Blocked, s.Queued, s.Delayed}, [4]int{})
	return s
}

// callFromBothSides runs call on an external goroutine, and then in a task of e.
func callFromBothSides(t *testing.T, e *gmp.Executor, call func()) {
	call()
	e.Wait()
	must(t, runAsTask(e, call))
	e.Wait()
}

// The log is plain memory, so the race detector also checks the happens-before edges.
func TestContractExactlyOnce(t *testing.T) {
	forEachCell(t, cellFilter{realTime: true}, func(t *testing.T, c contractCell) {
		const limit, callerCount, taskCount = 3, 6, 100
		type contextKey struct{}
		e, log := c.newExecutor(limit), make(runLog, callerCount*taskCount)
		var inFlight concurrencyTracker
		runConcurrently(callerCount, func(caller int) {
			callerLog := log[caller*taskCount:][:taskCount]
			call := func() {
				for i := range callerLog {
					callerLog[i] = -1
				}
				must(t, c.run(context.WithValue(t.Context(), contextKey{}, caller), e, taskCount, func(ctx context.Context, i int) error {
					assertEqual(t, "context value", ctx.Value(contextKey{}), any(caller))
					if callerLog[i] += 2; i%4 == 0 {
						inFlight.visit()
					}
					return nil
				}))
				if !c.has(detached) {
					callerLog.assertEachOnce(t)
				}
			}
			if caller%2 == 0 {
				call()
			} else {
				must(t, e.Go(call))
			}
		})
		stats := assertIdle(t, e)
		log.assertEachOnce(t)
		inFlight.assertAtMost(t, limit)
		if !c.has(batched) {
			assertEqual(t, "Completed", int(stats.Completed), len(log)+callerCount/2)
		}
	})
}

func TestContractLimit(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(3)
		for _, limit := range []int{3, 1, 4} {
			e.SetLimit(limit)
			var inFlight concurrencyTracker
			runConcurrently(5, func(int) {
				must(t, c.runPlain(t.Context(), e, 4, func() { inFlight.during(func() { sleepInBlock(time.Millisecond) }) }))
			})
			assertIdle(t, e)
			assertEqual(t, "peak concurrency", inFlight.peak, limit)
		}
	})
}

func TestContractPause(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(2)
		e.SetLimit(0)
		time.AfterFunc(time.Minute, func() { e.SetLimit(1) })
		start, log := time.Now(), make(runLog, 5)
		must(t, c.run(t.Context(), e, len(log), func(_ context.Context, i int) error {
			assertEqual(t, "start time", time.Since(start).Truncate(time.Second), time.Minute)
			log[i]++
			return nil
		}))
		assertIdle(t, e)
		log.assertEachOnce(t)
	})
}

func TestContractRejectsAfterStop(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(2)
		lane, release := e.NewLane(), parkTasks(t, e, 1)
		assertRejected := func() {
			for _, target := range []*gmp.Executor{e, lane, e.NewLane()} {
				if log := make(runLog, 1); c.has(alwaysRuns) {
					must(t, c.runPlain(t.Context(), target, 1, log.task(0)))
					log.assertEachOnce(t)
				} else {
					before := target.Stats().Rejected
					assertErrorIs(t, c.runPlain(t.Context(), target, 1, newForbiddenTask(t)), gmp.ErrClosed)
					assertEqual(t, "Rejected increased", target.Stats().Rejected > before, true)
				}
			}
		}
		e.Stop()
		assertRejected()
		release()
		e.Close()
		assertRejected()
		assertEqual(t, "Submitted", assertIdle(t, e).Submitted, 1)
	})
}

func TestContractWaitAndCloseCoverAcceptedTasks(t *testing.T) {
	forEachCell(t, cellFilter{needsQueue: true}, func(t *testing.T, c contractCell) {
		for _, wait := range []func(*gmp.Executor){(*gmp.Executor).Wait, (*gmp.Executor).Close} {
			e, log := c.newExecutor(1), make(runLog, 2)
			running := c.startCall(t.Context(), e, func() { sleepInBlock(time.Minute); log[0]++ })
			queued := c.startCall(t.Context(), e, func() { sleepInBlock(time.Minute); log[1]++ })
			wait(e)
			log.assertEachOnce(t)
			must(t, errors.Join(<-running, <-queued))
		}
	})
}

func TestContractCloseLiftsPause(t *testing.T) {
	forEachCell(t, cellFilter{needsQueue: true}, func(t *testing.T, c contractCell) {
		e, log := c.newExecutor(1), make(runLog, 1)
		e.SetLimit(0)
		result := c.startCall(t.Context(), e, log.task(0))
		e.Close()
		log.assertEachOnce(t)
		must(t, <-result)
	})
}

func TestContractInternalCallerSubmitsDuringClose(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(2)
		var runCount atomic.Int64
		must(t, e.Go(func() {
			sleepInBlock(time.Second)
			submit := func() { must(t, c.runPlain(t.Context(), e, 5, func() { runCount.Add(1) })) }
			submit()
			gmp.Block(submit)
		}))
		e.Close()
		assertEqual(t, "run count", runCount.Load(), 10)
	})
}

func TestContractExpiredShutdownDropsQueuedTask(t *testing.T) {
	forEachCell(t, cellFilter{needsQueue: true}, func(t *testing.T, c contractCell) {
		e, hasRun := c.newExecutor(1), false
		release := parkTasks(t, e, 1)
		result := c.startCall(context.Background(), e, func() { hasRun = true })
		assertErrorIs(t, e.Shutdown(newCanceledContext()), context.Canceled)
		if err := <-result; c.has(alwaysRuns) {
			must(t, err)
		} else {
			c.assertOutcome(t, err, gmp.ErrClosed)
		}
		release()
		e.Close()
		assertEqual(t, "task ran", hasRun, c.has(alwaysRuns))
		if stats := assertIdle(t, e); !c.has(batched) {
			assertEqual(t, "Dropped", stats.Dropped, 1)
		}
	})
}

func TestContractRejectsCanceledContext(t *testing.T) {
	forEachCell(t, cellFilter{without: contextFree | acceptsCanceled}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(2)
		callFromBothSides(t, e, func() {
			assertErrorIs(t, c.runPlain(newCanceledContext(), e, 1, newForbiddenTask(t)), context.Canceled)
		})
		if stats := assertIdle(t, e); !c.has(batched) {
			assertEqual(t, "Submitted", stats.Submitted, 1)
			assertEqual(t, "Rejected increased", stats.Rejected >= 2, true)
		}
	})
}

func TestContractCancelWhileQueued(t *testing.T) {
	forEachCell(t, cellFilter{without: contextFree, needsQueue: true}, func(t *testing.T, c contractCell) {
		for option, isSkipped := range map[*gmp.Option]bool{{}: c.has(skipsCanceled | hasDependency), new(gmp.WithSkipCanceled()): true} {
			e, hasRun := c.newExecutor(1, *option), false
			release := parkTasks(t, e, 1)
			ctx, cancel := context.WithCancel(t.Context())
			result := c.startCall(ctx, e, func() { hasRun = true })
			cancel()
			if synctest.Wait(); c.has(skipsCanceled) {
				assertEqual(t, "returned without a free slot", len(result), 1)
			}
			release()
			if isSkipped {
				c.assertOutcome(t, <-result, context.Canceled)
			} else {
				must(t, <-result)
			}
			stats := assertIdle(t, e)
			assertEqual(t, "task ran", hasRun, !isSkipped)
			if !c.has(batched) {
				assertEqual(t, "task was dropped", stats.Dropped == 1, isSkipped)
			}
		}
	})
}

func TestContractCancelReachesRunningTask(t *testing.T) {
	forEachCell(t, cellFilter{without: contextFree}, func(t *testing.T, c contractCell) {
		e, log := c.newExecutor(1), make(runLog, 1)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := c.run(ctx, e, 1, func(ctx context.Context, _ int) error {
			receiveInBlock(ctx.Done())
			sleepInBlock(time.Second)
			log[0]++
			return ctx.Err()
		})
		if c.has(detached | abandons) {
			e.Wait()
		}
		log.assertEachOnce(t)
		if !c.has(errorFree) {
			c.assertOutcome(t, err, context.DeadlineExceeded)
		}
	})
}

// The library must not call a method of the error or of the panic value.
func TestContractFailureReachesWaiter(t *testing.T) {
	forEachCell(t, cellFilter{without: detached}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(2, mutePanics)
		callFromBothSides(t, e, func() {
			for i, expected := range []error{errFirst, (*fs.PathError)(nil), faultyError("faulty")} {
				if err := c.run(t.Context(), e, 2, func(context.Context, int) error { return expected }); !c.has(errorFree) && !containsError(err, expected) {
					t.Errorf("error %d did not reach the waiter", i)
				}
				if !containsError(c.runPlain(t.Context(), e, 2, func() { panic(expected) }), expected) {
					t.Errorf("panic value %d did not reach the waiter", i)
				}
			}
		})
	})
}

// See alitto/pond 129 and 135.
func TestContractPanic(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		var reportCount atomic.Uint64
		e := c.newExecutor(1, gmp.WithPanicHandler(func(p *gmp.PanicError) {
			if reportCount.Add(1); p.Value != io.EOF || !bytes.Contains(p.Stack, []byte("panicWithEOF")) {
				t.Errorf("handler got %v, with the stack\n%s", p, p.Stack)
			}
		}))
		callFromBothSides(t, e, func() {
			for _, task := range []func(){panicWithEOF, func() { gmp.Block(panicWithEOF) }} {
				err := c.runPlain(t.Context(), e, 1, task)
				c.assertOutcome(t, err, io.EOF)
				if p, ok := errors.AsType[*gmp.PanicError](err); !c.has(detached) && (!ok || p.Value != io.EOF) {
					t.Errorf("got %v, expected a *PanicError of io.EOF", err)
				}
			}
		})
		must(t, runAsTask(e, func() {}))
		assertEqual(t, "handler calls", reportCount.Load(), 4)
		if stats := assertIdle(t, e); !c.has(batched) {
			assertEqual(t, "Panicked and Completed", [2]uint64{stats.Panicked, stats.Completed}, [2]uint64{4, 6})
		}
	})
}

// A caller that runs the function itself exits with it. Any other gets ErrGoexit.
func TestContractGoexit(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(1, gmp.WithPanicHandler(func(p *gmp.PanicError) { assertErrorIs(t, p, gmp.ErrGoexit) }))
		for _, task := range []func(){runtime.Goexit, func() { gmp.Block(runtime.Goexit) }} {
			hasReturned := false
			call := func() {
				c.assertOutcome(t, c.runPlain(t.Context(), e, 1, task), gmp.ErrGoexit)
				hasReturned = true
			}
			runConcurrently(1, func(int) { call() })
			assertEqual(t, "external caller returned", hasReturned || c.has(callerRuns), true)
			hasReturned = false
			if err := runAsTask(e, call); !hasReturned {
				assertErrorIs(t, err, gmp.ErrGoexit)
			}
		}
		must(t, runAsTask(e, func() {}))
		assertEqual(t, "Dropped", assertIdle(t, e).Dropped, 0)
	})
}

// Each method runs inside each other, and the outer one again inside that.
func TestContractNestingAtLimitOne(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(1)
		for i, inner := range submitMethods {
			ctx := []context.Context{context.Background(), t.Context()}[i%2]
			runCount := 0 // The limit serializes the tasks.
			must(t, c.runPlain(ctx, e, 2, func() {
				must(t, inner.runPlain(ctx, e, 3, func() {
					must(t, c.runPlain(ctx, e, 2, func() { runCount++ }))
				}))
			}))
			assertIdle(t, e)
			assertEqual(t, "run count through "+inner.name, runCount, 12)
		}
	})
}

func TestContractLabels(t *testing.T) {
	forEachCell(t, cellFilter{without: contextFree, realTime: true}, func(t *testing.T, c contractCell) {
		e := c.newExecutor(1, mutePanics) // At this limit, a waiting task runs the work itself.
		must(t, c.runPlain(withJobLabel("inner"), e, 1, func() { assertJobLabel(t, "external call", "inner") }))
		must(t, runAsTask(e, func() { assertJobLabel(t, "next task", "") }))
		outer := withJobLabel("outer")
		must(t, e.GoContext(outer, func(context.Context) {
			c.assertOutcome(t, c.runPlain(outer, e, 1, panicWithEOF), io.EOF)
			gmp.Block(func() { assertJobLabel(t, "after a nested wait", "outer") })
			must(t, c.runPlain(withJobLabel("inner"), e, 1, func() { assertJobLabel(t, "internal call", "inner") }))
			must(t, c.runPlain(context.Background(), e, 1, func() { assertJobLabel(t, "unlabeled internal call", "") }))
		}))
		e.Wait()
	})
}

func TestContractMisuse(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		e, task := c.newExecutor(1), newForbiddenTask(t)
		callFromBothSides(t, e, func() {
			assertMisusePanic(t, "nil", func() { c.submitNil(t.Context(), e) })
			assertMisusePanic(t, "nil", func() { _ = c.runPlain(t.Context(), nil, 1, task) })
			assertMisusePanic(t, "Executor", func() { _ = c.runPlain(t.Context(), new(gmp.Executor), 1, task) })
			if !c.has(contextFree) {
				assertMisusePanic(t, "nil", func() { _ = c.runPlain(noContext, e, 1, task) })
			}
		})
		assertEqual(t, "Submitted", assertIdle(t, e).Submitted, 1)
	})
}

// The executor stays open, and the parent context is not canceled. See alitto/pond 110.
func TestContractRetainsNoMemory(t *testing.T) {
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		type payload [1 << 10]byte
		e := c.newExecutor(2, mutePanics, gmp.WithIdleTimeout(time.Hour))
		var payloads []weak.Pointer[payload]
		submit := func(ctx context.Context, n int, body func()) {
			captured := new(payload)
			payloads = append(payloads, weak.Make(captured))
			_ = c.runPlain(ctx, e, n, func() { runtime.KeepAlive(captured); body() })
		}
		callFromBothSides(t, e, func() {
			submit(t.Context(), 20, runtime.Gosched)
			submit(t.Context(), 1, panicWithEOF)
			value := new(payload)
			payloads = append(payloads, weak.Make(value))
			submit(context.WithValue(context.Background(), payload{}, value), 1, func() { sleepInBlock(time.Millisecond) })
		})
		if c.has(skipsCanceled) && !c.has(batched) { // A caller that timed out leaves nothing in the queue.
			defer parkTasks(t, e, 2)()
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			submit(ctx, 1, newForbiddenTask(t))
		}
		synctest.Wait()
		assertCollected(t, payloads...)
	})
}

// Callers of one method keep the executor saturated, and every method must still get a turn.
func TestContractNoStarvation(t *testing.T) {
	const limit, maxOvertakes = 2, 1000
	forEachCell(t, cellFilter{}, func(t *testing.T, c contractCell) {
		for _, side := range []string{"external", "internal"} {
			e := c.newExecutor(limit)
			var budget atomic.Int64 // The load stops when this is exhausted.
			budget.Store(maxOvertakes)
			var load sync.WaitGroup
			var runRound func()
			startRound := func() {
				if side == "internal" {
					must(t, e.Go(runRound))
				} else {
					load.Go(runRound)
				}
			}
			runRound = func() {
				var finishedCount atomic.Int64
				must(t, c.runPlain(t.Context(), e, 2, func() {
					sleepInBlock(100 * time.Microsecond)
					if budget.Add(-1) > 0 && finishedCount.Add(1) == 2 {
						startRound()
					}
				}))
			}
			for range 2 * limit {
				startRound()
			}
			time.Sleep(time.Millisecond)
			for _, other := range submitMethods {
				started := make(chan struct{})
				must(t, other.runPlain(t.Context(), e, 1, func() { close(started) }))
				if <-started; budget.Swap(maxOvertakes) <= 0 {
					t.Errorf("%s did not start during %d tasks of %s callers", other.name, maxOvertakes, side)
					break
				}
			}
			budget.Store(0)
			time.Sleep(time.Minute)
			load.Wait()
			assertIdle(t, e)
		}
	})
}
