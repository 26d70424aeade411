package gmp

import (
	"context"
	"fmt"
	"sync/atomic"
)

// A Dependency is a future that another task needs. Every [*Future] implements it.
type Dependency interface {
	headerTask
	waitable
	// getState returns nil for a nil or zero future.
	getState() *futureState
	// setResult is finish, except that it leaves the dependents to the caller.
	setResult(w *worker, err error)
}

func (f *Future[T]) getState() *futureState {
	if f == nil || f.lane == nil {
		return nil
	}
	return &f.futureState
}

// SubmitWithDeps accepts task at once, and queues it on e when every dependency has succeeded.
// Until then it holds no slot, no queue capacity and no goroutine, but [Executor.Wait] and
// [Executor.Close] wait for it. If a dependency fails, or ctx is canceled first, the task is
// dropped and the future gets that error, unwrapped. Tasks that do not depend on it still run.
//
// A task that waits for the future may run its unstarted dependencies, so graphs nest at any
// limit. The dependencies may belong to any executor, and their Wait returns at once in task.
func SubmitWithDeps[T any](ctx context.Context, e *Executor, deps []Dependency, task func(context.Context) (T, error)) *Future[T] {
	e.checkArgs(ctx, task == nil, "SubmitWithDeps")
	for i, dependency := range deps {
		if dependency == nil || dependency.getState() == nil {
			panic(fmt.Sprintf("gmp: SubmitWithDeps: deps[%d] must be a future, got nil or a zero Future", i))
		}
	}
	f := newFuture(ctx, &e.lane, task)
	submitDependent(ctx, f, deps)
	return f
}

// Then is [SubmitWithDeps] on f's executor, with f as the only dependency. It passes f's
// value to task.
func (f *Future[T]) Then[R any](ctx context.Context, task func(context.Context, T) (R, error)) *Future[R] {
	f.checkInitialized()
	f.lane.sched.checkBubble(getCurrentGoroutine())
	checkContext(ctx, "Future.Then")
	checkFunc(task == nil, "Future.Then")
	next := newFuture(ctx, f.lane, func(ctx context.Context) (R, error) { return task(ctx, f.value) })
	next.pc = getFuncPC(task)
	submitDependent(ctx, next, []Dependency{f})
	return next
}

// A graphNode has a future's edges. No two nodes' locks are held together.
type graphNode struct {
	pc             uintptr // Set if the future's function wraps the user's.
	remainingCount atomic.Int32
	// A dependent sets hasEdges and then reads isCompleted, and finish does the reverse.
	hasEdges     atomic.Bool
	mu           spinLock
	dependents   list[Dependency]
	dependencies []edge // Nil once the future has completed, so that a chain keeps no old values.
}

// An edge lists a dependent in dependency's dependents.
type edge struct {
	dependency Dependency
	node       node[Dependency]
}

func submitDependent(ctx context.Context, f Dependency, deps []Dependency) {
	state, edges := f.getState(), make([]edge, len(deps))
	for i, dependency := range deps {
		edges[i].dependency, edges[i].node.value = dependency, f
	}
	state.dependencies = edges
	state.hasEdges.Store(true)
	state.remainingCount.Store(int32(len(deps)) + 1) // The extra one is for this call.
	if err := state.lane.submitHeld(ctx, f, taskDependent, func() {}); err != nil {
		f.finish(nil, err)
		return
	}
	satisfiedCount := int32(1)
	for i := range edges {
		dependency := edges[i].dependency.getState()
		dependency.mu.Lock()
		setFlag(&dependency.hasEdges, true)
		isCompleted := dependency.isDone()
		if !isCompleted {
			dependency.dependents.pushBack(&edges[i].node)
		}
		dependency.mu.Unlock()
		if !isCompleted {
			continue
		}
		satisfiedCount++
		if dependency.err != nil {
			dropDependent(f, dependency.err)
			break
		}
	}
	if state.isClaimed() { // It was dropped, perhaps before some edges were linked.
		unlinkEdges(edges)
	} else if state.remainingCount.Add(-satisfiedCount) == 0 {
		releaseDependent(nil, f)
	}
}

// releaseDependent queues a task whose dependencies have succeeded. If its context has been
// canceled, it leaves the task for the watch to drop.
func releaseDependent(w *worker, f Dependency) {
	if h := f.getHeader(); h.watch == nil || !isClosed(h.watch.done) {
		h.lane.releaseHeld(w, f, taskDependent)
	}
}

func dropDependent(f Dependency, reason error) {
	if failDependent(f, reason) {
		f.getState().notifyDependents(nil)
	}
}

// failDependent reports false if f no longer waits for its dependencies.
func failDependent(f Dependency, reason error) bool {
	l := f.getHeader().lane
	if !l.beginDrop(f, reason, taskDependent) {
		return false
	}
	f.setResult(nil, reason)
	l.endDrop(f)
	return true
}

// notifyDependents follows setResult. A failure spreads through a stack on the heap, so a
// chain of any length overflows no goroutine's stack.
func (f *futureState) notifyDependents(w *worker) {
	var failed []*futureState
	for {
		switch dependent := f.popDependent(); {
		case dependent == nil && len(failed) == 0:
			return
		case dependent == nil:
			f = popLast(&failed)
		case f.err != nil:
			if failDependent(dependent, f.err) {
				failed = append(failed, dependent.getState())
			}
		case dependent.getState().remainingCount.Add(-1) == 0:
			if w != nil && w.sched != dependent.getHeader().lane.sched {
				releaseDependent(nil, dependent)
			} else {
				releaseDependent(w, dependent)
			}
		}
	}
}

func (f *graphNode) popDependent() Dependency {
	if !f.hasEdges.Load() {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	first := f.dependents.front
	if first == nil {
		return nil
	}
	first.unlink()
	return first.value
}

// unlinkDependencies keeps a long-running dependency from retaining dropped dependents.
func (f *futureState) unlinkDependencies() {
	if !f.hasEdges.Load() {
		return
	}
	f.mu.Lock()
	edges := f.dependencies
	f.dependencies = nil
	f.mu.Unlock()
	if f.remainingCount.Load() > 0 {
		unlinkEdges(edges)
	}
}

func unlinkEdges(edges []edge) {
	for i := range edges {
		dependency := edges[i].dependency.getState()
		dependency.mu.Lock()
		edges[i].node.unlink()
		dependency.mu.Unlock()
	}
}

// A graphWait is a wait for a dependent future. It visits the dependencies depth first, and
// stops at the first that has not completed: either the waiter can run it, or it is running.
type graphWait struct {
	Dependency
	path []graphVisit // From the future to the dependency being waited for.
}

type graphVisit struct {
	future    Dependency
	nextIndex int // Its earlier dependencies have succeeded.
}

func newGraphWait(f Dependency) *graphWait { return &graphWait{f, []graphVisit{{future: f}}} }

// findQueued omits the tasks of other executors. The waiter cannot run them, so it must wake
// when they complete, and visit the next dependency.
func (g *graphWait) findQueued() headerTask {
	if t := g.visitNext(); t != nil && t.getHeader().lane.sched.findWorker() != nil {
		return t
	}
	return nil
}

func (g *graphWait) visitNext() headerTask {
	for {
		visit := &g.path[len(g.path)-1]
		f := visit.future.getState()
		if f.isDone() && len(g.path) > 1 {
			popLast(&g.path)
			continue
		}
		if f.state.Load() != taskDependent {
			return visit.future.findQueued()
		}
		f.mu.Lock()
		edges := f.dependencies
		f.mu.Unlock()
		if visit.nextIndex >= len(edges) {
			if edges != nil { // The last dependency has completed, and may not have released f yet.
				releaseDependent(nil, visit.future)
			}
			if f.state.Load() == taskDependent {
				return nil // f is about to be dropped.
			}
			continue
		}
		switch dependency := edges[visit.nextIndex].dependency; {
		case !dependency.isDone():
			g.path = append(g.path, graphVisit{future: dependency})
		case dependency.getState().err != nil:
			return nil // f is about to be dropped.
		default:
			visit.nextIndex++
		}
	}
}

func (g *graphWait) getSignals() (done, queued *signal) {
	done, _ = g.Dependency.getSignals()
	visitedDone, queued := g.path[len(g.path)-1].future.getSignals()
	if queued == nil {
		queued = visitedDone
	}
	return done, queued
}
