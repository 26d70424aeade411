package main

import (
	"context"
	"errors"
	"io"
	"iter"
	"log"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"weak"

	"github.com/alitto/pond/v2"
	"github.com/destel/rill"
	"github.com/panjf2000/ants/v2"
	"github.com/sourcegraph/conc"
	conciter "github.com/sourcegraph/conc/iter"
	concpool "github.com/sourcegraph/conc/pool"
	concstream "github.com/sourcegraph/conc/stream"
	"golang.org/x/sync/errgroup"

	"github.com/gmp/gmp"
	"github.com/gmp/gmp/internal/bench"
)

// Each test here runs a recipe of docs/migrating.md beside the peer that it
// replaces, and expects the same result from both. The library's own tests cover
// the calls that are identical to errgroup's.

// runOnBoth runs check on the peer's implementation and on gmp's.
func runOnBoth[Impl any](t *testing.T, peer, recipe Impl, check func(*testing.T, Impl)) {
	for name, implementation := range map[string]Impl{"peer": peer, "gmp": recipe} {
		t.Run(name, func(t *testing.T) { startWatchdog(t); check(t, implementation) })
	}
}

// newGmpPool returns a pool that is closed when the test ends.
func newGmpPool(t *testing.T, size int, opts ...gmp.Option) *gmp.Executor {
	e := gmp.NewPool(size, append(opts, gmp.WithPanicHandler(func(*gmp.PanicError) {}))...)
	t.Cleanup(e.Close)
	return e
}

func newPondPool(t *testing.T, size int, opts ...pond.Option) pond.Pool {
	p := pond.NewPool(size, opts...)
	t.Cleanup(p.StopAndWait)
	return p
}

func newAntsPool(t *testing.T, size int, opts ...ants.Option) *ants.Pool {
	p, err := ants.NewPool(size, opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Release)
	return p
}

// A poolAdapter has the calls that pools have in common. A call that the pool lacks is nil.
type poolAdapter struct {
	submit    func(task func()) error
	trySubmit func(task func()) bool
	resize    func(size int)
	stop      func() // Rejects new tasks, without waiting.
	isStopped func() bool
	close     func() // Waits for every task.
	errClosed error
}

func newChannelPool(size, queueSize int) poolAdapter {
	tasks := make(chan func(), queueSize)
	var workers sync.WaitGroup
	for range size {
		workers.Go(func() {
			for task := range tasks {
				task()
			}
		})
	}
	return poolAdapter{
		submit: func(task func()) error { tasks <- task; return nil },
		trySubmit: func(task func()) bool {
			select {
			case tasks <- task:
				return true
			default:
				return false
			}
		},
		close: func() { close(tasks); workers.Wait() },
	}
}

func adaptGmpPool(e *gmp.Executor) poolAdapter {
	return poolAdapter{
		submit: e.Go, trySubmit: func(task func()) bool { return e.TryGo(task) == nil },
		resize: e.SetLimit, stop: e.Stop, isStopped: e.Stopped, close: e.Close, errClosed: gmp.ErrClosed,
	}
}

func adaptAntsPool(t *testing.T, p *ants.Pool) poolAdapter {
	return poolAdapter{
		submit: p.Submit, resize: p.Tune, stop: p.Release, isStopped: p.IsClosed, errClosed: ants.ErrPoolClosed,
		close: func() {
			if !p.IsClosed() {
				assertNoError(t, p.ReleaseTimeout(hangTimeout))
			}
		},
	}
}

func adaptPondPool(p pond.Pool) poolAdapter {
	return poolAdapter{
		submit: p.Go, trySubmit: func(task func()) bool { _, ok := p.TrySubmit(task); return ok },
		resize: p.Resize, isStopped: p.Stopped, close: p.StopAndWait, errClosed: pond.ErrPoolStopped,
		stop: func() {
			for p.Stop(); !p.Stopped(); { // Stop takes effect on another goroutine.
				runtime.Gosched()
			}
		},
	}
}

const recipeSize = 3

// poolRecipes pair each pool of recipeSize with its replacement. A test may
// submit queueSize tasks beyond those in flight.
var poolRecipes = map[string]struct {
	peer      func(t *testing.T) poolAdapter
	recipe    func(t *testing.T) *gmp.Executor
	queueSize int
}{
	"ants": {
		peer:   func(t *testing.T) poolAdapter { return adaptAntsPool(t, newAntsPool(t, recipeSize)) },
		recipe: newQueueRecipe(0),
	},
	"ants released with a nil context": {
		peer: func(t *testing.T) poolAdapter {
			p := newAntsPool(t, recipeSize)
			adapter := adaptAntsPool(t, p)
			adapter.stop = func() { assertNoError(t, p.ReleaseContext(nil)) } //nolint:staticcheck // ants documents nil as valid
			return adapter
		},
		recipe: newQueueRecipe(0),
	},
	"pond": {
		peer:   func(t *testing.T) poolAdapter { return adaptPondPool(newPondPool(t, recipeSize)) },
		recipe: newQueueRecipe(gmp.Unbounded), queueSize: 5000,
	},
	"pond with a queue size": {
		peer: func(t *testing.T) poolAdapter {
			return adaptPondPool(newPondPool(t, recipeSize, pond.WithQueueSize(5)))
		},
		recipe: newQueueRecipe(5), queueSize: 5,
	},
	"pond's sub-pool": {
		peer:      func(t *testing.T) poolAdapter { return adaptPondPool(newPondPool(t, 10).NewSubpool(recipeSize)) },
		recipe:    func(t *testing.T) *gmp.Executor { return newGmpPool(t, 10).NewLane(gmp.WithLimit(recipeSize)) },
		queueSize: 100,
	},
	"conc": {
		peer: func(*testing.T) poolAdapter {
			p := concpool.New().WithMaxGoroutines(recipeSize)
			return poolAdapter{submit: func(task func()) error { p.Go(task); return nil }, close: p.Wait}
		},
		recipe: newQueueRecipe(0),
	},
	"channel": {
		peer:   func(*testing.T) poolAdapter { return newChannelPool(recipeSize, 5) },
		recipe: newQueueRecipe(5), queueSize: 5,
	},
}

func newQueueRecipe(size int) func(*testing.T) *gmp.Executor {
	return func(t *testing.T) *gmp.Executor { return newGmpPool(t, recipeSize, gmp.WithQueueSize(size)) }
}

// runOnPoolRecipes runs check on both sides of the named recipes, and closes them.
func runOnPoolRecipes(t *testing.T, names []string, check func(t *testing.T, p poolAdapter, queueSize int)) {
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			r := poolRecipes[name]
			recipe := func(t *testing.T) poolAdapter { return adaptGmpPool(r.recipe(t)) }
			runOnBoth(t, r.peer, recipe, func(t *testing.T, newPool func(*testing.T) poolAdapter) { check(t, newPool(t), r.queueSize) })
		})
	}
}

// startBlockedTasks returns once n tasks given to submit have started. They block until
// release, which waits for them.
func startBlockedTasks(t *testing.T, n int, submit func(task func()) error) (release func()) {
	started, gate, finished := newBarrier(n+1), make(chan struct{}), newBarrier(n+1)
	for range n {
		assertNoError(t, submit(func() { started(); <-gate; finished() }))
	}
	started()
	return func() { close(gate); finished() }
}

func TestPoolRecipesLimitConcurrencyAndDrain(t *testing.T) {
	runOnPoolRecipes(t, slices.Collect(maps.Keys(poolRecipes)), func(t *testing.T, p poolAdapter, _ int) {
		startBlockedTasks(t, recipeSize, p.submit)()
		checkLimit := newLimitCheck(t, recipeSize)
		var ran atomic.Int64
		for range 100 {
			assertNoError(t, p.submit(func() { checkLimit(); ran.Add(1) }))
		}
		p.close()
		assertEqual(t, "tasks run", ran.Load(), 100)
	})
}

func TestPoolRecipesRejectAtTheSameQueueLength(t *testing.T) {
	runOnPoolRecipes(t, []string{"pond with a queue size", "channel"}, func(t *testing.T, p poolAdapter, queueSize int) {
		defer p.close()
		defer startBlockedTasks(t, recipeSize, p.submit)()
		for range queueSize {
			assertEqual(t, "accepted below capacity", p.trySubmit(func() {}), true)
		}
		assertEqual(t, "accepted when full", p.trySubmit(newForbiddenTask(t)), false)
	})
}

func TestPoolRecipesGrow(t *testing.T) {
	runOnPoolRecipes(t, []string{"ants", "pond", "pond's sub-pool"}, func(t *testing.T, p poolAdapter, _ int) {
		defer p.close()
		defer startBlockedTasks(t, recipeSize, p.submit)()
		p.resize(2 * recipeSize)
		startBlockedTasks(t, recipeSize, p.submit)() // This hangs unless all six run at once.
	})
}

func TestPoolRecipesStopWithoutWaitingOrLosingWork(t *testing.T) {
	names := []string{"ants", "ants released with a nil context", "pond", "pond with a queue size", "pond's sub-pool"}
	runOnPoolRecipes(t, names, func(t *testing.T, p poolAdapter, queueSize int) {
		release, ran := startBlockedTasks(t, recipeSize, p.submit), make(runLog, queueSize)
		for i := range ran {
			assertNoError(t, p.submit(ran.newTask(i)))
		}
		assertEqual(t, "stopped before the stop", p.isStopped(), false)
		p.stop()
		assertEqual(t, "stopped after it", p.isStopped(), true)
		assertErrorIs(t, p.submit(newForbiddenTask(t)), p.errClosed)
		release()
		p.close()
		ran.assertEachOnce(t)
	})
}

func TestRecipesForPoolsWithNoLimit(t *testing.T) {
	startWatchdog(t)
	unlimited := concpool.New()
	defer unlimited.Wait()
	for _, submit := range []func(func()) error{
		newAntsPool(t, 0).Submit, newPondPool(t, 0).Go, func(task func()) error { unlimited.Go(task); return nil },
		newGmpPool(t, gmp.Unbounded).Go,
	} {
		startBlockedTasks(t, 500, submit)() // This hangs unless they all run at once.
	}
}

func TestRecipeForAntsNonblocking(t *testing.T) {
	startWatchdog(t)
	for errFull, try := range map[error]func(func()) error{
		ants.ErrPoolOverload: newAntsPool(t, recipeSize, ants.WithNonblocking(true)).Submit,
		gmp.ErrFull:          newGmpPool(t, recipeSize, gmp.WithQueueSize(0)).TryGo,
	} {
		release := startBlockedTasks(t, recipeSize, try)
		assertErrorIs(t, try(newForbiddenTask(t)), errFull)
		release()
	}
}

func TestRecipeForAntsMaxBlockingTasks(t *testing.T) {
	const waiting = 2
	p := newAntsPool(t, 1, ants.WithMaxBlockingTasks(waiting))
	e := newGmpPool(t, 1, gmp.WithQueueSize(waiting))
	type implementation struct {
		submit  func(func()) error
		waiting func() int
		errFull error
	}
	runOnBoth(t, implementation{p.Submit, p.Waiting, ants.ErrPoolOverload}, implementation{e.TryGo, e.Queued, gmp.ErrFull}, func(t *testing.T, w implementation) {
		release, ran := startBlockedTasks(t, 1, w.submit), make(chan struct{}, waiting)
		var callers sync.WaitGroup
		for range waiting {
			callers.Go(func() { assertNoError(t, w.submit(func() { ran <- struct{}{} })) })
		}
		for w.waiting() < waiting {
			runtime.Gosched()
		}
		assertErrorIs(t, w.submit(newForbiddenTask(t)), w.errFull)
		release()
		callers.Wait()
		for range waiting {
			<-ran
		}
	})
}

func TestRecipeForAntsReleaseContext(t *testing.T) {
	type implementation struct {
		submit   func(func()) error
		shutdown func(context.Context) error
	}
	p, e := newAntsPool(t, 1), newGmpPool(t, 1, gmp.WithQueueSize(0))
	runOnBoth(t, implementation{p.Submit, p.ReleaseContext}, implementation{e.Go, e.Shutdown}, func(t *testing.T, w implementation) {
		defer startBlockedTasks(t, 1, w.submit)()
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		assertErrorIs(t, w.shutdown(ctx), context.Canceled)
		assertEqual(t, "rejected afterwards", w.submit(newForbiddenTask(t)) != nil, true)
	})
}

func TestRecipesForPondFuturesAndCounters(t *testing.T) {
	type implementation struct {
		poolAdapter
		run          func(task func() error) error
		readCounters func() [4]int // in flight, queued, submitted, rejected
	}
	p, e := newPondPool(t, 1, pond.WithQueueSize(1)), newGmpPool(t, 1, gmp.WithQueueSize(1))
	peer := implementation{adaptPondPool(p), func(task func() error) error { return p.SubmitErr(task).Wait() }, func() [4]int {
		return [4]int{int(p.RunningWorkers()), int(p.WaitingTasks()), int(p.SubmittedTasks()), int(p.DroppedTasks())}
	}}
	recipe := implementation{adaptGmpPool(e), func(task func() error) error {
		_, err := gmp.Submit(t.Context(), e, func(context.Context) (int, error) { return 0, task() }).Wait(t.Context())
		return err
	}, func() [4]int {
		s := e.Stats()
		return [4]int{e.InFlight(), e.Queued(), int(s.Submitted + s.Rejected), int(s.Rejected)}
	}}
	recipe.trySubmit = func(task func()) bool {
		_, err := gmp.TrySubmit(t.Context(), e, func(context.Context) (int, error) { task(); return 0, nil })
		return err == nil
	}
	runOnBoth(t, peer, recipe, func(t *testing.T, w implementation) {
		release := startBlockedTasks(t, 1, w.submit)
		assertEqual(t, "accepted below capacity", w.trySubmit(func() {}), true)
		assertEqual(t, "accepted when full", w.trySubmit(newForbiddenTask(t)), false)
		assertEqual(t, "counters", w.readCounters(), [4]int{1, 1, 3, 1})
		release()
		assertNoError(t, w.run(func() error { return nil }))
		assertErrorIs(t, w.run(func() error { return errFirst }), errFirst)
		assertErrorIs(t, w.run(func() error { panic(errFirst) }), errFirst)
	})
}

// After a stop, pond counts a rejected Go but not a rejected future. gmp counts both.
func TestPondCountersAfterStop(t *testing.T) {
	startWatchdog(t)
	p, e, task := newPondPool(t, 1), newGmpPool(t, 1), newForbiddenTask(t)
	p.StopAndWait()
	e.Close()
	assertCounters := func(pondCount, gmpCount uint64) {
		t.Helper()
		stats := e.Stats()
		assertEqual(t, "SubmittedTasks", p.SubmittedTasks(), pondCount)
		assertEqual(t, "DroppedTasks", p.DroppedTasks(), pondCount)
		assertEqual(t, "Submitted + Rejected", stats.Submitted+stats.Rejected, gmpCount)
		assertEqual(t, "Rejected", stats.Rejected, gmpCount)
	}
	assertErrorIs(t, p.Go(task), pond.ErrPoolStopped)
	assertErrorIs(t, e.Go(task), gmp.ErrClosed)
	assertCounters(1, 1)

	futureTask := func(context.Context) (int, error) { task(); return 0, nil }
	assertErrorIs(t, p.Submit(task).Wait(), pond.ErrPoolStopped)
	_, err := gmp.Submit(t.Context(), e, futureTask).Wait(t.Context())
	assertErrorIs(t, err, gmp.ErrClosed)
	assertCounters(1, 2)

	_, accepted := p.TrySubmit(task)
	assertEqual(t, "accepted", accepted, false)
	_, err = gmp.TrySubmit(t.Context(), e, futureTask)
	assertErrorIs(t, err, gmp.ErrClosed)
	assertCounters(1, 3)
}

// An unreferenced sub-pool's context stays registered with its parent. An unreferenced lane is collected.
func TestUnusedSubpoolAndLane(t *testing.T) {
	startWatchdog(t)
	p := newPondPool(t, 1)
	subpoolDone := p.NewSubpool(1).Context().Done()
	lane := weak.Make(newGmpPool(t, 1).NewLane())
	for lane.Value() != nil {
		runtime.GC()
	}
	p.StopAndWait()
	<-subpoolDone
}

func TestRecipeForPondWithContext(t *testing.T) {
	type implementation func(t *testing.T, ctx context.Context) (p poolAdapter, submit func(task func()) (wait func() error))
	var peer implementation = func(t *testing.T, ctx context.Context) (poolAdapter, func(func()) func() error) {
		p := newPondPool(t, 1, pond.WithContext(ctx))
		return adaptPondPool(p), func(task func()) func() error { return p.Submit(task).Wait }
	}
	var recipe implementation = func(t *testing.T, ctx context.Context) (poolAdapter, func(func()) func() error) {
		e := newGmpPool(t, 1, gmp.WithQueueSize(gmp.Unbounded), gmp.WithSkipCanceled())
		context.AfterFunc(ctx, e.Stop)
		return adaptGmpPool(e), func(task func()) func() error {
			f := gmp.Submit(ctx, e, func(context.Context) (int, error) { task(); return 0, nil })
			return func() error { _, err := f.Wait(ctx); return err }
		}
	}
	runOnBoth(t, peer, recipe, func(t *testing.T, newPool implementation) {
		ctx, cancel := context.WithCancel(t.Context())
		p, submit := newPool(t, ctx)
		release, ran := startBlockedTasks(t, 1, p.submit), make(runLog, 100)
		var waits []func() error
		for i := range ran {
			assertNoError(t, p.submit(ran.newTask(i)))
			waits = append(waits, submit(newForbiddenTask(t)))
		}
		cancel()
		for _, wait := range waits {
			assertErrorIs(t, wait(), context.Canceled)
		}
		for !p.isStopped() { // AfterFunc has a goroutine of its own.
			runtime.Gosched()
		}
		assertErrorIs(t, p.submit(newForbiddenTask(t)), p.errClosed)
		release()
		p.close()
		ran.assertEachOnce(t)
	})
}

func TestRecipeForPondGroups(t *testing.T) {
	type group struct {
		add  func(member func() error)
		stop func()
		wait func() error
	}
	peer := func(t *testing.T, ctx context.Context) group {
		g := newPondPool(t, 1).NewGroupContext(ctx)
		return group{func(member func() error) { g.SubmitErr(member) }, g.Stop, g.Wait}
	}
	recipe := func(t *testing.T, ctx context.Context) group {
		parent, stop := context.WithCancelCause(ctx)
		g, _ := gmp.NewGroup(parent, newGmpPool(t, 1, gmp.WithSkipCanceled()))
		return group{g.Go, func() { stop(pond.ErrGroupStopped) }, func() error {
			err := g.Wait()
			if err != nil && err == parent.Err() {
				err = context.Cause(parent)
			}
			return err
		}}
	}
	runOnBoth(t, peer, recipe, func(t *testing.T, newGroup func(*testing.T, context.Context) group) {
		for expected, endGroup := range map[error]func(g group, cancel context.CancelCauseFunc) error{
			errFirst:             func(group, context.CancelCauseFunc) error { return errFirst },
			errSecond:            func(_ group, cancel context.CancelCauseFunc) error { cancel(errSecond); return nil },
			pond.ErrGroupStopped: func(g group, _ context.CancelCauseFunc) error { g.stop(); return nil },
		} {
			ctx, cancel := context.WithCancelCause(t.Context())
			g, queued := newGroup(t, ctx), make(chan struct{})
			g.add(func() error { <-queued; return endGroup(g, cancel) })
			for range 10 {
				g.add(func() error { newForbiddenTask(t)(); return nil })
			}
			close(queued)
			assertErrorIs(t, g.wait(), expected)
			cancel(nil)
		}
	})
}

// The stages of a pipeline wait on each other, so they need to run at once.
func TestRecipeForErrgroupMembersThatWaitOnEachOther(t *testing.T) {
	runOnBoth[bench.Group](t, new(errgroup.Group), new(gmp.Group), func(t *testing.T, g bench.Group) {
		const stages = 100
		waitAtBarrier := newBarrier(stages)
		for range stages {
			g.Go(func() error { waitAtBarrier(); return nil })
		}
		assertNoError(t, g.Wait())
	})
}

func TestRecipesForConcErrorPools(t *testing.T) {
	type memberFunc = func(context.Context) error
	type implementation func(ctx context.Context, members ...memberFunc) error
	newConcRunner := func(configure func(*concpool.ContextPool) *concpool.ContextPool) implementation {
		return func(ctx context.Context, members ...memberFunc) error {
			p := configure(concpool.New().WithMaxGoroutines(1).WithContext(ctx))
			for _, member := range members {
				p.Go(member)
			}
			return p.Wait()
		}
	}
	newGroupRunner := func(wait func(*gmp.Group) error, cancels bool) implementation {
		return func(ctx context.Context, members ...memberFunc) error {
			g, groupCtx := gmp.NewGroup(ctx, newGmpPool(t, 4))
			g.SetLimit(1)
			if cancels {
				ctx = groupCtx
			}
			for _, member := range members {
				g.Go(func() error { return member(ctx) })
			}
			return wait(g)
		}
	}
	for name, c := range map[string]struct {
		peer, recipe       implementation
		allErrors, cancels bool
	}{
		"every error":     {newConcRunner(func(p *concpool.ContextPool) *concpool.ContextPool { return p }), newGroupRunner((*gmp.Group).WaitAll, false), true, false},
		"first error":     {newConcRunner((*concpool.ContextPool).WithFirstError), newGroupRunner((*gmp.Group).Wait, false), false, false},
		"cancel on error": {newConcRunner((*concpool.ContextPool).WithCancelOnError), newGroupRunner((*gmp.Group).WaitAll, true), true, true},
	} {
		t.Run(name, func(t *testing.T) {
			runOnBoth(t, c.peer, c.recipe, func(t *testing.T, run implementation) {
				err := run(t.Context(), func(context.Context) error { return errFirst }, func(ctx context.Context) error {
					assertEqual(t, "canceled", ctx.Err() != nil, c.cancels)
					return errSecond
				})
				assertErrorIs(t, err, errFirst)
				assertEqual(t, "has the second error", errors.Is(err, errSecond), c.allErrors)
			})
		})
	}
}

func TestRecipeForConcWaitGroup(t *testing.T) {
	startWatchdog(t)
	defer log.SetOutput(log.Writer()) // A zero Group logs its panics.
	log.SetOutput(io.Discard)
	var peer conc.WaitGroup
	var recipe gmp.Group
	ran, panicWithEOF := make(runLog, 2), func() { panic(io.EOF) }
	peer.Go(panicWithEOF)
	peer.Go(ran.newTask(0))
	recipe.Go(func() error { panicWithEOF(); return nil })
	recipe.Go(func() error { ran[1]++; return nil })
	expected := peer.WaitAndRecover().Value
	if panicErr, ok := recipe.Wait().(*gmp.PanicError); !ok || panicErr.Value != expected {
		t.Errorf("got %v, expected a *PanicError of %v", panicErr, expected)
	}
	ran.assertEachOnce(t)
}

// An itemRecipe calls fn for 0 to n-1, recipeSize at a time, and returns the results.
type itemRecipe func(n int, fn func(int) (int, error)) ([]int, error)

func addContextParameter(fn func(int) (int, error)) func(context.Context, int) (int, error) {
	return func(_ context.Context, i int) (int, error) { return fn(i) }
}

func TestRecipesForLoopsAndStreams(t *testing.T) {
	ctx := t.Context()
	lane := newGmpPool(t, 10).NewLane(gmp.WithLimit(recipeSize))
	newItems := func(n int) []int { return slices.Collect(newSequence(n)) }
	source := func(n int) <-chan rill.Try[int] { return rill.FromSeq(newSequence(n), nil) }
	// A sink of rill's returns at an error while its stages go on, unless it has this option.
	collect := func(results <-chan rill.Try[int]) ([]int, error) {
		_, scope := rill.WithContext(ctx)
		return rill.ToSlice(results, scope)
	}
	runMap := func(n int, fn func(int) (int, error)) ([]int, error) {
		return gmp.Map(ctx, lane, newItems(n), addContextParameter(fn))
	}
	runFor := func(n int, fn func(int) (int, error)) ([]int, error) {
		results := make([]int, n)
		return results, gmp.For(ctx, lane, n, func(_ context.Context, i int) (err error) { results[i], err = fn(i); return err })
	}
	runStream := func(n int, fn func(int) (int, error)) ([]int, error) {
		return drainStream(gmp.Stream(ctx, lane, newSequence(n), addContextParameter(fn)))
	}
	runUnorderedStreamChan := func(n int, fn func(int) (int, error)) ([]int, error) {
		return drainStream(gmp.StreamChan(ctx, lane, newSequenceChannel(n), addContextParameter(fn), gmp.Unordered()))
	}
	runChainedStreams := func(n int, fn func(int) (int, error)) ([]int, error) {
		return drainStream(gmp.Stream2(ctx, lane, gmp.Stream(ctx, lane, newSequence(n), echoItem), addContextParameter(fn)))
	}
	for name, c := range map[string]struct {
		peer, recipe        itemRecipe
		unordered, noErrors bool
	}{
		"pond's result group": {recipe: runMap, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			p := pond.NewResultPool[int](recipeSize)
			defer p.StopAndWait()
			g := p.NewGroup()
			for i := range n {
				g.SubmitErr(func() (int, error) { return fn(i) })
			}
			return g.Wait()
		}},
		"conc's result pool": {recipe: runMap, unordered: true, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			p := concpool.NewWithResults[int]().WithErrors().WithMaxGoroutines(recipeSize)
			for i := range n {
				p.Go(func() (int, error) { return fn(i) })
			}
			return p.Wait()
		}},
		"conc's MapErr": {recipe: runMap, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			return conciter.Mapper[int, int]{MaxGoroutines: recipeSize}.MapErr(newItems(n), func(i *int) (int, error) { return fn(*i) })
		}},
		"conc's ForEach": {recipe: runFor, noErrors: true, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			items := newItems(n)
			conciter.Iterator[int]{MaxGoroutines: recipeSize}.ForEach(items, func(i *int) { *i, _ = fn(*i) })
			return items, nil
		}},
		"conc's stream": {recipe: runStream, noErrors: true, peer: func(n int, fn func(int) (int, error)) (results []int, _ error) {
			s := concstream.New().WithMaxGoroutines(recipeSize)
			for i := range n {
				s.Go(func() concstream.Callback {
					result, _ := fn(i)
					return func() { results = append(results, result) }
				})
			}
			s.Wait()
			return results, nil
		}},
		"rill's OrderedMap": {recipe: runStream, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			return collect(rill.OrderedMap(source(n), recipeSize, fn))
		}},
		"rill's Map of a channel": {recipe: runUnorderedStreamChan, unordered: true, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			return collect(rill.Map(rill.FromChan(newSequenceChannel(n), nil), recipeSize, fn))
		}},
		"rill's stages": {recipe: runChainedStreams, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			first := rill.OrderedMap(source(n), recipeSize, func(i int) (int, error) { return i, nil })
			return collect(rill.OrderedMap(first, recipeSize, fn))
		}},
		"rill's ForEach": {recipe: runFor, peer: func(n int, fn func(int) (int, error)) ([]int, error) {
			_, scope := rill.WithContext(ctx)
			results := make([]int, n)
			return results, rill.ForEach(source(n), recipeSize, func(i int) (err error) { results[i], err = fn(i); return err }, scope)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			runOnBoth(t, c.peer, c.recipe, func(t *testing.T, run itemRecipe) {
				const n = 200
				checkLimit := newLimitCheck(t, recipeSize)
				actual, err := run(n, func(i int) (int, error) { checkLimit(); return i, nil })
				assertNoError(t, err)
				if c.unordered {
					slices.Sort(actual)
				}
				assertSequence(t, actual, n)
				if c.noErrors {
					return
				}
				_, err = run(n, func(i int) (int, error) {
					if i == n/2 {
						return 0, errFirst
					}
					return i, nil
				})
				assertErrorIs(t, err, errFirst)
			})
		})
	}
}

func TestRecipeForRillSourceThatFails(t *testing.T) {
	source := func(yield func(int, error) bool) { _ = yield(0, nil) && yield(1, nil) && yield(0, errFirst) }
	peer := rill.ToSeq2(rill.OrderedMap(rill.FromSeq2(source), recipeSize, func(i int) (int, error) { return i, nil }))
	recipe := gmp.Stream2(t.Context(), newGmpPool(t, recipeSize), source, echoItem)
	runOnBoth(t, peer, recipe, func(t *testing.T, results iter.Seq2[int, error]) {
		actual, err := drainStream(results)
		assertSequence(t, actual, 2)
		assertErrorIs(t, err, errFirst)
	})
}

func TestRecipeForRillReduce(t *testing.T) {
	startWatchdog(t)
	letters := strings.Split(strings.Repeat("abcdefg", 100), "")
	expected, _, err := rill.Reduce(rill.FromSlice(letters, nil), recipeSize, func(a, b string) (string, error) { return a + b, nil })
	assertNoError(t, err)
	actual, err := gmp.Reduce(t.Context(), newGmpPool(t, recipeSize), len(letters),
		func(lo, hi int) string { return strings.Join(letters[lo:hi], "") }, func(a, b string) string { return a + b })
	assertNoError(t, err)
	assertEqual(t, "the joined letters", actual, expected)
}
