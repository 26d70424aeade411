package gmp

import (
	"context"
	"errors"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// A Group runs tasks that belong together and waits for them, as [errgroup.Group] does.
// A zero Group runs its members on plain goroutines and cancels nothing.
//
// Unlike errgroup's, it may be filled and waited for from inside a task at any
// limit, and a member's panic, rejection or drop is that member's error. Members
// that wait on each other need a slot each under the executor's limit.
type Group struct {
	ctx        context.Context
	cancel     context.CancelCauseFunc
	creator    taskID
	hasLimit   bool
	goroutines errgroup.Group // Runs the members of a zero Group.

	// Workers and submitters write different counts, on different cache lines.
	finishedCount atomic.Uint64
	finished      signal
	firstReleased [8]headerTask
	addedCount    atomic.Uint64

	// Without a limit, limiter only lists the members. Its lock guards the rest.
	limiter      limiter
	spareMembers []member // Members are allocated in blocks.
	errs         []error
	coveredCount int // How many of errs a wait has returned.
	first        failure
}

// A member is the task of one call of Go or TryGo.
type member struct {
	header
	group *Group
	fn    func() error
}

// NewGroup returns a group whose members run on e, and a context that is
// canceled when one of them fails or when Wait returns. Members run under its
// profiler labels, and even after it is canceled, unless e has [WithSkipCanceled].
func NewGroup(ctx context.Context, e *Executor) (*Group, context.Context) {
	e.checkArgs(ctx, false, "NewGroup")
	ctx, cancel := context.WithCancelCause(ctx)
	g := &Group{ctx: ctx, cancel: cancel, creator: e.sched.findWorker().getTaskID()}
	g.limiter.lane, g.limiter.released.items = &e.lane, g.firstReleased[:]
	return g, ctx
}

func (g *Group) checkNotNil() {
	if g == nil {
		panic("gmp: nil Group; use NewGroup, or a zero Group")
	}
}

// Go adds a member. An external caller waits while the group is at its limit or the
// executor's queue is full. The task that made the group waits at the group's limit
// too, and runs a member itself only if the executor's limit leaves no other way.
// For any other task, a member included, Go defers the member until its turn.
func (g *Group) Go(task func() error) {
	g.checkNotNil()
	checkFunc(task == nil, "Group.Go")
	if g.ctx == nil {
		Block(func() { g.goroutines.Go(g.wrapForGoroutine(task)) })
		return
	}
	m, err := g.submit(task, 0)
	if err != nil {
		m.finish(nil, err)
	} else if m.state.Load() == taskDeferred && g.creator.worker != nil && g.creator == m.lane.sched.findWorker().getTaskID() {
		_ = await(context.Background(), releaseWait{m}, helpIfNeeded) // It fails only with its context.
	}
}

// TryGo adds a member only if the group is under its limit and the executor
// accepts it at once, and reports whether it did.
func (g *Group) TryGo(task func() error) bool {
	g.checkNotNil()
	checkFunc(task == nil, "Group.TryGo")
	if g.ctx == nil {
		isAdded := g.goroutines.TryGo(g.wrapForGoroutine(task))
		if !isAdded {
			g.finishedCount.Add(1)
		}
		return isAdded
	}
	m, err := g.submit(task, modeTry)
	if err != nil {
		m.finish(nil, nil)
	}
	return err == nil
}

// wrapForGoroutine records the member's result in g, since errgroup neither recovers nor keeps every error.
func (g *Group) wrapForGoroutine(task func() error) func() error {
	g.limiter.mu.Lock()
	g.forgetCoveredErrors()
	g.limiter.mu.Unlock()
	g.addedCount.Add(1)
	return func() error {
		runGuarded(nil, task, func(err error) {
			g.recordError(err)
			g.finishedCount.Add(1)
		})
		return nil
	}
}

// submit lists the member before it is accepted, because a task that waits for the group may
// hold the slot that would make capacity for it. If it is rejected, the caller must finish it.
func (g *Group) submit(task func() error, mode submitMode) (m *member, err error) {
	const minBlockSize, maxBlockSize = 4, 64
	l := g.limiter.lane
	l.sched.checkBubble(getCurrentGoroutine())
	ctx := context.Background()
	if l.skipsCanceled {
		ctx = g.ctx
	}
	canceled := l.prepareToSubmit(ctx, mode)
	addedCount := g.addedCount.Add(1)
	g.limiter.mu.Lock()
	g.forgetCoveredErrors()
	if len(g.spareMembers) == 0 {
		g.spareMembers = make([]member, min(max(addedCount, minBlockSize), maxBlockSize))
	}
	m, g.spareMembers = &g.spareMembers[0], g.spareMembers[1:]
	m.group, m.fn = g, task
	m.init(g.ctx, l, m)
	if g.hasLimit {
		err = g.limiter.unlockAndSubmit(ctx, canceled, m, mode)
	} else {
		g.limiter.addReleased(m)
		g.limiter.mu.Unlock()
		g.limiter.changed.notify()
		err = l.submit(ctx, m, mode)
	}
	if err == nil {
		m.startWatch()
	}
	return m, err
}

// SetLimit lets at most n members be queued or in flight at once. A negative n
// means no limit, and 0 lets none start. It panics if any member has not finished.
func (g *Group) SetLimit(n int) {
	g.checkNotNil()
	if !g.isDone() {
		panic("gmp: Group.SetLimit called while members are still active")
	}
	g.hasLimit, g.limiter.limit = n >= 0, n
	if g.ctx == nil {
		g.goroutines.SetLimit(n)
	}
}

// Wait returns when every member has finished, with the first error that the group
// has ever had. A [*PanicError] outranks the errors before it.
//
// It waits for queued members too, so on a full executor it can return long after
// the context is canceled. With [WithSkipCanceled] they are dropped instead.
func (g *Group) Wait() error {
	_, first := g.waitForErrors()
	return first
}

// WaitAll is like [Group.Wait], but returns every member's error, joined by
// [errors.Join] in the order they happened. The errors that a wait has covered
// are forgotten when the next member is added.
func (g *Group) WaitAll() error {
	all, _ := g.waitForErrors()
	return errors.Join(all...)
}

func (g *Group) waitForErrors() (all []error, first error) {
	// Neither wait can fail: the context cannot be canceled, and the wrapper returns nil.
	g.checkNotNil()
	if g.ctx == nil {
		Block(func() { _ = g.goroutines.Wait() })
	} else {
		_ = await(context.Background(), g, helpEagerly)
	}
	g.limiter.mu.Lock()
	all, first, g.coveredCount = g.errs, g.first.err, len(g.errs)
	g.limiter.mu.Unlock()
	if g.cancel != nil {
		g.cancel(first)
	}
	return all, first
}

// forgetCoveredErrors requires the lock. It makes a new slice, since a wait may be reading the old.
func (g *Group) forgetCoveredErrors() {
	if g.coveredCount > 0 {
		g.errs, g.coveredCount = append([]error(nil), g.errs[g.coveredCount:]...), 0
	}
}

func (g *Group) recordError(err error) {
	if err == nil {
		return
	}
	f := newFailure(err)
	g.limiter.mu.Lock()
	isFirst := g.first.err == nil
	g.errs, g.first = append(g.errs, err), g.first.merge(f)
	g.limiter.mu.Unlock()
	if isFirst && g.cancel != nil {
		g.cancel(err)
	}
}

// isDone reads finishedCount first: it never exceeds addedCount, so the two were equal then.
func (g *Group) isDone() bool                       { return g.finishedCount.Load() == g.addedCount.Load() }
func (g *Group) findQueued() headerTask             { return g.limiter.findQueued() }
func (g *Group) getSignals() (done, queued *signal) { return &g.finished, &g.limiter.changed }

func (m *member) run(context.Context, *worker) error { return m.fn() }
func (m *member) getPC() uintptr                     { return getFuncPC(m.fn) }

func (m *member) finish(w *worker, err error) {
	g := m.group
	m.fn = nil // Its block may stay reachable for a while.
	g.recordError(err)
	m.releaseSlots(w)
	if count := g.finishedCount.Add(1); g.finished.hasListener() && count == g.addedCount.Load() {
		g.finished.notify()
	}
}

// A releaseWait is a wait until a deferred member has a slot under its group's limit.
type releaseWait struct{ *member }

func (w releaseWait) isDone() bool           { return w.state.Load() != taskDeferred }
func (w releaseWait) findQueued() headerTask { return w.limiter.findQueued() }

func (w releaseWait) getSignals() (done, queued *signal) {
	return &w.limiter.changed, &w.limiter.changed
}
