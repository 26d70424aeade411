package gmp

import (
	"context"
	"fmt"
)

// An Executor runs tasks. Make one with [New], [NewPool] or [Executor.NewLane].
// Its methods may be called from any goroutine, its own tasks included.
//
// A task that is accepted runs exactly once, unless an expired [Executor.Shutdown]
// or [WithSkipCanceled] drops it, and one that is rejected never runs. What was
// written before a task was submitted is visible to it, and what it wrote is
// visible after any wait for it.
type Executor struct{ lane }

// New returns an executor that sizes itself. GOMAXPROCS tasks compute at once, more
// start while some are blocked, and up to 4,096 are in flight; see [WithLimit]. It starts
// no goroutine until it has a task.
func New(opts ...Option) *Executor {
	c := newDefaultConfig()
	return newRoot(c.apply(opts), false)
}

// NewPool returns a classic worker pool, which runs size tasks at once whatever
// they do. It costs memory only for the workers in use. Its size is its limit. With
// WithQueueSize(0), [Executor.Go] waits for a free worker.
func NewPool(size int, opts ...Option) *Executor {
	checkLimit("NewPool", "size", size)
	c := newDefaultConfig()
	c.limit = size
	if c.apply(opts).procCount != 0 {
		panic("gmp: NewPool: a pool's procs follow its size; use New with WithProcs and WithLimit")
	}
	return newRoot(&c, true)
}

func newRoot(c *config, isPool bool) *Executor {
	e := new(Executor)
	if e.hasDefaultLimit = c.limit == 0; e.hasDefaultLimit {
		c.limit = defaultLimit
	}
	e.init(newScheduler(&e.lane, c, isPool), nil, c)
	return e
}

// NewLane returns an executor that runs its tasks on e's procs, with a name, queue and
// statistics of its own. Every call in this package works on it, NewLane included. It
// inherits e's settings, except for the name, weight and trace. Without [WithLimit] it
// has only its ancestors' limits.
//
// A lane's tasks count toward e's limit, Wait and Stats too, but not toward e's queue
// size. Lanes with a backlog share time in proportion to their weights, and a lane that
// is at its own limit or paused delays no other. A task of any lane is internal to all of
// them when it submits, so it never waits for queue capacity.
//
// A task that waits for work in another lane keeps its slot in its own. Limits
// then act like locks: let lanes wait on each other in one direction only.
//
// Each call makes a new lane, whatever its name. For a limit across a tenant's requests,
// keep the tenant's lane. A lane need not be closed: one that has no task and no
// reference is collected.
func (e *Executor) NewLane(opts ...Option) *Executor {
	e.checkInitialized()
	c := config{settings: e.settings}
	c.name, c.weight = "", 1
	if c.apply(opts).procCount != 0 {
		panic("gmp: NewLane: a lane shares its parent's procs; use WithLimit")
	}
	child := new(Executor)
	child.init(e.sched, &e.lane, &c)
	return child
}

func (e *Executor) checkInitialized() {
	if e == nil || e.sched == nil {
		panic("gmp: nil or zero Executor; make one with New, NewPool or NewLane")
	}
}

// checkCaller is for calls that may use the executor's channels or timers.
func (e *Executor) checkCaller() {
	e.checkInitialized()
	e.sched.checkBubble(getCurrentGoroutine())
}

// checkArgs checks the arguments that most calls have.
func (e *Executor) checkArgs(ctx context.Context, isFuncNil bool, caller string) {
	e.checkCaller()
	checkContext(ctx, caller)
	checkFunc(isFuncNil, caller)
}

// Go submits a task. If it cannot start and the queue is full, Go waits for capacity,
// unless the caller is one of the executor's tasks: those never wait here, so they
// cannot deadlock. It returns [ErrClosed] if the executor is closed.
//
// External callers' tasks start nearly in the order accepted, and exactly so on an
// executor made with a limit of 1.
func (e *Executor) Go(task func()) error {
	e.checkInitialized()
	checkFunc(task == nil, "Go")
	return e.submit(nil, funcTask(task), 0) //nolint:staticcheck // submit documents a nil context.
}

// TryGo is like [Executor.Go], but returns [ErrFull] to any caller, internal or
// external, if the task cannot start and the queue is full.
func (e *Executor) TryGo(task func()) error {
	e.checkInitialized()
	checkFunc(task == nil, "TryGo")
	return e.submit(context.Background(), funcTask(task), modeTry)
}

// GoContext is like [Executor.Go], but returns ctx's error if ctx is canceled before the
// task is accepted. Once accepted the task runs even if ctx is canceled, so that it can
// clean up, unless the executor has [WithSkipCanceled]. It is given ctx, and runs
// under ctx's profiler labels.
func (e *Executor) GoContext(ctx context.Context, task func(context.Context)) error {
	e.checkArgs(ctx, task == nil, "GoContext")
	t := &contextTask{fn: task}
	t.init(ctx, &e.lane, t)
	return e.submitWithContext(ctx, t, 0)
}

// SetProcs changes how many tasks compute at once, which then no longer follows
// GOMAXPROCS. Running tasks are not interrupted. It panics on a pool or a lane.
func (e *Executor) SetProcs(n int) {
	e.checkCaller()
	s := e.sched
	switch {
	case e.parent != nil:
		panic("gmp: SetProcs: a lane shares its parent's procs; use SetLimit")
	case s.isPool:
		panic("gmp: SetProcs: a pool's procs follow its limit; use SetLimit")
	}
	checkAtLeast("SetProcs", "n", n, 1)
	s.mu.Lock()
	s.followsCores = false
	s.setProcCount(n)
	s.interruptWorkers()
	s.unlockAndWake()
}

// SetLimit changes how many tasks may be in flight, which is a pool's size.
// Running tasks are not interrupted, and none starts until they are under the
// new limit. A limit of 0 pauses the executor, unless it is closing.
func (e *Executor) SetLimit(n int) {
	e.checkCaller()
	if n < 0 {
		panic(fmt.Sprintf("gmp: SetLimit: n must be >= 0, got %d; 0 pauses, and for no limit use gmp.Unbounded", n))
	}
	s := e.sched
	s.mu.Lock()
	e.limit, e.hasDefaultLimit = n, false
	if n > 0 {
		e.configuredLimit.Store(int64(n))
	}
	s.interruptWorkers()
	s.limitChanged.notify()
	e.update()
	s.unlockAndWake()
}
