package gmp

import (
	"context"
	"runtime"
	"time"
)

// Do runs task on the calling goroutine, as one of e's tasks, and returns its result.
// It is how a request handler does a piece of work under a limit: with a proc free it
// costs no goroutine switch and no allocation. The task holds a slot and a proc, is
// internal, is timed and counted, and [Executor.Wait] and [Executor.Close] wait for it.
//
// If the task cannot start at once it waits its turn, whatever the queue's size. If ctx is
// canceled first, Do returns ctx's error at once and the task never runs. Callers are served
// in arrival order. Once some are missing their deadlines and the backlog is as long as the
// timeout, a caller moves to the back if it has too little time left to finish, or under a quarter
// of its timeout. Loops and groups do not do that, so a handler that
// fans out should call them inside Do.
//
// A panic goes to the panic handler, and is returned as a [*PanicError]. From one of e's
// tasks, Do runs task in that task's slot; on another lane it waits for a slot there.
// Afterwards the goroutine has the profiler labels of ctx.
func Do[T any](ctx context.Context, e *Executor, task func(context.Context) (T, error)) (value T, err error) {
	e.checkArgs(ctx, task == nil, "Do")
	if err := ctx.Err(); err != nil {
		return value, e.reject(nil, err)
	}
	run := func() (err error) {
		value, err = task(ctx)
		return err
	}
	call := taskCall{ctx: ctx, pc: getFuncPC(task)}
	if reason := e.runInCaller(ctx, &call, 0, run, func(result error) { err = result }); reason != nil {
		err = reason
	}
	return value, err
}

// runInCaller runs a task of l on the calling goroutine, and passes its result to finish. It
// returns an error only if the task has not run. With modeTry, an external caller does not wait.
func (l *lane) runInCaller(ctx context.Context, call *taskCall, mode submitMode, run func() error, finish func(error)) (err error) {
	local := getLocal()
	if w := local.findWorker(l.sched); w != nil {
		return w.runNestedCall(ctx, l, call, run, finish)
	}
	if local.current.load() == nil {
		return l.runAsWorker(ctx, local, call, mode, run, finish)
	}
	Block(func() { err = l.runAsWorker(ctx, local, call, mode, run, finish) })
	return err
}

func (w *worker) runNestedCall(ctx context.Context, l *lane, call *taskCall, run func() error, finish func(error)) error {
	hasRun := false
	runIfAccepted := func() {
		if hasRun = l.accepts(true) && ctx.Err() == nil; !hasRun {
			return
		}
		w.counts[countSubmitted].Add(1)
		if !w.sampler.skip(l.sched) {
			call.sample = w.sampler.takeSample(l.sched)
		}
		call.isNested = true
		w.runInFrame(call, run, finish)
		w.adoptLabels(ctx)
	}
	if w.activeLane == l {
		w.runAsCurrent(runIfAccepted)
	} else if l.accepts(true) {
		w.enterLane(l, ctx.Done(), runIfAccepted)
	}
	if hasRun {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return l.reject(nil, err)
	}
	return l.reject(nil, ErrClosed)
}

// runAsWorker binds a caller-runs worker to the goroutine for the length of one task. That has
// a slot and a proc like any other, so blocking, nesting and closing need no second code path.
func (l *lane) runAsWorker(ctx context.Context, local *goroutineLocal, call *taskCall, mode submitMode, run func() error, finish func(error)) error {
	s := l.sched
	w, queued, err := l.acquireCallerWorker(ctx, local, call, mode)
	if err != nil {
		return err
	}
	current, hasRun := local.current.load(), false
	w.outer = local.workers.load()
	local.workers.store(w)
	local.current.store(w)
	defer func() {
		local.workers.store(w.outer)
		local.current.store(current)
		w.outer = nil
		s.mu.Lock()
		if queued != nil {
			queued.noteFinished(hasRun)
		}
		if w.lane != nil {
			w.syncWithScheduler()
			s.releaseProc(w)
			w.unbindLane()
		}
		s.addIdle(&s.idleCallers, w)
		s.unlockAndWake()
	}()
	if w.mustYield {
		w.yieldCore()
	}
	if queued != nil {
		if err := ctx.Err(); err != nil {
			return err
		}
		if w.lane == nil || l.getPhase() >= phaseAborted {
			return ErrClosed
		}
	}
	hasRun = true
	w.runInFrame(call, run, finish)
	return nil
}

// acquireCallerWorker also returns the caller's queue entry, if it had to wait.
func (l *lane) acquireCallerWorker(ctx context.Context, local *goroutineLocal, call *taskCall, mode submitMode) (*worker, *queuedCaller, error) {
	const maxYieldCount = 8
	s := l.sched
	var queued *queuedCaller
	var canceled <-chan struct{}
	for yieldCount := 0; ; yieldCount++ {
		s.mu.Lock()
		if !l.accepts(false) {
			return nil, nil, l.unlockAndReject(nil, ErrClosed)
		}
		if l.canStartCaller() {
			break
		}
		if queued != nil {
			queued.worker = s.takeCallerWorker(local)
			queued.unlockAndWait(canceled, call)
			return queued.worker, queued, nil
		}
		hasShortTasks := l.getMeanRunTime() < batchDuration
		s.unlockAndWake()
		if mode&modeTry != 0 {
			return nil, nil, ErrFull
		}
		if hasShortTasks && yieldCount < maxYieldCount && ctx.Err() == nil {
			runtime.Gosched() // This lets the queue drain, which prevents a convoy.
			continue
		}
		// The context may be of the user's type, so it is called before anything changes.
		queued, canceled = &queuedCaller{lane: l}, ctx.Done()
		if deadline, hasDeadline := ctx.Deadline(); hasDeadline {
			queued.deadline = max(deadline.Sub(s.createdAt), 1)
		}
	}
	w := s.takeCallerWorker(local)
	l.addTotals(func(t *totals) { t.submittedCount++ })
	if !l.sampler.skip(s) {
		call.sample = l.sampler.takeSample(s)
	}
	w.startAsCaller(l, 0)
	s.unlockAndWake()
	return w, nil, nil
}

// canStartCaller reports whether a slot and a proc are available that no earlier task needs. Requires mu.
func (l *lane) canStartCaller() bool {
	s := l.sched
	if s.resuming.length > 0 || l.findFullLane() != nil {
		return false
	}
	if s.root.hasTasks() {
		if supply := l.countSupply(false); l.countDemand(supply, nil) == supply || s.searchingCount >= s.countIdleProcs() && !s.isPool {
			return false
		}
	}
	return s.isPool || s.freeProc(false)
}

// takeCallerWorker requires mu.
func (s *scheduler) takeCallerWorker(local *goroutineLocal) (w *worker) {
	if len(s.idleCallers) > 0 {
		w = popLast(&s.idleCallers)
	} else {
		w = s.newWorker()
		w.isCaller = true
	}
	w.local = local
	return w
}

// startAsCaller gives w a slot in l, and a proc if one is idle. Requires mu.
func (w *worker) startAsCaller(l *lane, state workerState) {
	w.bindLane(l)
	if w.sched.countIdleProcs() > 0 {
		w.sched.assignProc(w, state)
	} else {
		w.state.Store(state | stateProcless)
	}
	l.update()
	w.prepareToRun()
	// Callers share a core without a pause, as a busy worker's tasks do. Unless they yield, later
	// requests wait in the runtime's queues, where no deadline or weight applies.
	if s := w.sched; (state == stateSuspended || l.getMeanRunTime() >= batchDuration) && s.getTime() > s.callerYieldAt {
		w.mustYield, s.callerYieldAt = true, s.getTime()+defaultQuantum
	}
}

// A queuedCaller is the queue entry of a caller of Do, which so takes its turn among the lane's
// tasks. It never goes to a ring. It is claimed only under scheduler.mu, which guards its fields.
type queuedCaller struct {
	header
	worker    *worker
	deadline  time.Duration // Zero if there is none.
	queuedAt  time.Duration
	isSkipped bool
	hostDone  chan struct{} // Set if it runs in the slots of a task that waits for its lane.
}

func (*queuedCaller) run(context.Context, *worker) error {
	panic("gmp: internal error: a queued caller was run as a task")
}

func (*queuedCaller) getPC() uintptr { return 0 }

// finish is called only if the entry is dropped.
func (c *queuedCaller) finish(*worker, error) {
	s := c.lane.sched
	s.mu.Lock()
	s.wake(&c.worker.waiter, nil)
	s.unlock()
}

// unlockAndWait queues c, and returns once its worker has a slot or it has been dropped.
func (c *queuedCaller) unlockAndWait(canceled <-chan struct{}, call *taskCall) {
	l, s, w := c.lane, c.lane.sched, c.worker
	s.callerCount++
	c.queuedAt = s.getTime()
	l.push(l.accept(c))
	l.update()
	s.unlockAndWake()
	if !receiveEither(w.waiter.wakeup, canceled) {
		l.cancelTask(c, context.Canceled)
		<-w.waiter.wakeup
	}
	w.endSuspension()
	call.sample = sample{time.Duration(c.acceptedAt.Load()), c.sampleWeight.Load()}
}

// noteFinished precedes the release of c's worker. Requires mu.
func (c *queuedCaller) noteFinished(hasRun bool) {
	l, s := c.lane, c.lane.sched
	s.callerCount--
	now := s.getTime()
	if !hasRun && c.worker.lane != nil {
		l.addTotals(func(t *totals) { t.droppedCount++ })
	}
	if c.deadline != 0 && now > c.deadline {
		l.overloadEndsAt = max(l.overloadEndsAt, now+c.deadline-c.queuedAt)
	}
	if c.hostDone != nil {
		l.addActive(1)
		close(c.hostDone)
	}
}

// startQueuedCaller reports false unless the next task is a caller's. Requires mu.
func (s *scheduler) startQueuedCaller() bool {
	l := s.root.findNextLane()
	l.skipLateCallers()
	if l.queue.length == 0 || !l.isQueueTurn() || l.isSubmitterDue() {
		return false
	}
	caller, isCaller := (*l.queue.at(0)).(*queuedCaller)
	if !isCaller || caller.isClaimed() {
		return false
	}
	l.beginTurn()
	l.popGlobal(true)
	s.startCaller(caller)
	return true
}

// startCaller wakes a caller whose entry has been popped. Requires mu.
func (s *scheduler) startCaller(c *queuedCaller) {
	c.claim()
	c.worker.startAsCaller(c.lane, stateSuspended)
	s.wake(&c.worker.waiter, nil)
}

// unlockAndHostCaller lets c run in w's slots, and waits until it has finished.
func (w *worker) unlockAndHostCaller(c *queuedCaller) {
	c.hostDone = make(chan struct{})
	c.lane.addActive(-1)
	w.sched.startCaller(c)
	w.sched.unlockAndWake()
	Block(func() { <-c.hostDone })
}

// skipLateCallers moves callers that cannot finish in time to the back of the queue, once each.
// Under overload, arrival order alone would start every caller just before its deadline. Requires mu.
func (l *lane) skipLateCallers() {
	for l.queue.length > 1 {
		caller, isCaller := (*l.queue.at(0)).(*queuedCaller)
		if !isCaller {
			return
		}
		if caller.isClaimed() {
			l.claimEntry(l.queue.pop())
			l.countPopped(1)
			continue
		}
		now := l.sched.getTime()
		timeout, mean := caller.deadline-caller.queuedAt, l.getMeanRunTime()
		backlogTime := mean * time.Duration(l.countReady(false)) / time.Duration(l.activeCount+1)
		// The caller also needs time to use its result, such as to send a reply.
		neededTime := max(mean*5/4+4*time.Duration(l.runTimeDeviation.Load()), timeout/4)
		if caller.isSkipped || caller.deadline == 0 || now >= l.overloadEndsAt || backlogTime < timeout-mean || caller.deadline-now > neededTime {
			return
		}
		caller.isSkipped = true
		l.queue.push(l.queue.pop())
	}
}
