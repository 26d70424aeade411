package gmp

import (
	"context"
	"runtime"
	"slices"
)

// A lanePhase only moves forward.
type lanePhase = uint32

const (
	phaseOpen    lanePhase = iota
	phaseClosing           // External callers are rejected.
	phaseAborted           // All callers are rejected, and unstarted tasks are dropped.
	phaseClosed            // No task is left.
)

// maxSynchronousDrops is how many tasks an expired Shutdown drops before it returns, which
// takes about a millisecond. A goroutine drops a longer backlog.
const maxSynchronousDrops = 8192

// Wait returns when no task of the executor or its lanes is queued, delayed or in
// flight. The executor stays open. A task that called it would wait for itself, so
// Wait panics there; use a [Group].
func (e *Executor) Wait() {
	e.checkCaller()
	if e.isHeldByCaller() {
		panic("gmp: Wait called from inside one of the executor's own tasks; use a Group")
	}
	_ = await(context.Background(), drainWait{lane: &e.lane}, helpIfNeeded) // It fails only with its context.
}

// Stop is the first half of [Executor.Close]: once it has returned, external callers
// are rejected. It waits for nothing and drops nothing, and the executor's tasks may still submit.
func (e *Executor) Stop() {
	e.checkCaller()
	e.advancePhase(phaseClosing)
}

// Stopped reports whether [Executor.Stop], [Executor.Close] or [Executor.Shutdown]
// has been called on the executor, or on one that it is a lane of.
func (e *Executor) Stopped() bool {
	e.checkInitialized()
	return e.getPhase() != phaseOpen
}

// Close rejects new tasks from external callers, including those that wait for capacity. It
// returns once every accepted task, and every call of the panic and slow task handlers, has
// finished. Running tasks may go on submitting. Close ends a pause, closes the executor's
// lanes, and, unless it is a lane, waits for the executor's goroutines to exit.
//
// Work that submits more work, such as a crawl, runs to its end. To end it early, submit with
// [Executor.GoContext] and cancel the context first.
//
// It may be called more than once. Called from one of the executor's own tasks
// or handlers, it starts the shutdown and returns.
func (e *Executor) Close() {
	_ = e.Shutdown(context.Background()) // It fails only with its context.
}

// Shutdown is like [Executor.Close] until ctx is canceled. Then it drops the tasks that
// have not started, rejects every submit, and returns ctx's error without waiting
// for running tasks, or for a long backlog to be dropped; a later Close does.
// It cancels no task's context. With nothing to wait for, it returns nil.
func (e *Executor) Shutdown(ctx context.Context) error {
	e.checkArgs(ctx, false, "Shutdown")
	e.advancePhase(phaseClosing)
	var handledLane *lane
	if local := findLocal(getCurrentGoroutine()); local != nil {
		handledLane = local.handledLane.load()
	}
	// Two handlers that close each other's lanes must not wait for each other.
	wait := drainWait{lane: &e.lane, includesHandlers: handledLane == nil}
	if e.isHeldByCaller() || e.contains(handledLane) {
		return wait.abortAtDeadline(ctx)
	}
	if err := wait.awaitOrAbort(ctx); err != nil {
		return err
	}
	if e.parent == nil {
		_ = sleepUntil(context.Background(), &e.sched.exited, e.sched.hasExited)
		e.sched.poller.close()
	}
	if e.tracer != nil {
		e.tracer.awaitWrite()
	}
	return nil
}

// getPhase includes the ancestors' phases.
func (l *lane) getPhase() lanePhase {
	phase := l.phase.Load()
	for l = l.parent; l != nil; l = l.parent {
		phase = max(phase, l.phase.Load())
	}
	return phase
}

func (l *lane) accepts(isInternal bool) bool {
	phase := l.getPhase()
	return phase == phaseOpen || phase == phaseClosing && isInternal
}

// isHeldByCaller reports whether the caller is a task with a slot in l.
func (l *lane) isHeldByCaller() bool {
	w := l.sched.findWorker()
	return w != nil && w.holds(l)
}

// advancePhase rejects the blocked submitters of l and its descendants, and ends their pauses.
func (l *lane) advancePhase(phase lanePhase) {
	s := l.sched
	s.mu.Lock()
	l.phase.Store(max(l.phase.Load(), phase))
	s.interruptWorkers()
	lanes := l.appendPendingLanes(nil)
	for _, l := range lanes {
		queues := []*waitQueue{&l.submitters, &l.deferredSubmitters, &l.limitedSubmitters}
		if phase == phaseAborted {
			queues = append(queues, &l.slotWaiters)
		}
		for _, queue := range queues {
			for waiter := range queue.all {
				s.wake(waiter, ErrClosed)
			}
		}
	}
	for _, l := range slices.Backward(lanes) {
		l.update()
	}
	s.unlockAndWake()
}

// appendPendingLanes appends l and those of its descendants that have waiting work. Requires mu.
func (l *lane) appendPendingLanes(lanes []*lane) []*lane {
	lanes = append(lanes, l)
	for child := range l.pendingChildren.all {
		lanes = child.appendPendingLanes(lanes)
	}
	return lanes
}

// abort drops the unstarted tasks of l and its descendants. Workers drop any that they find meanwhile.
func (l *lane) abort() {
	s := l.sched
	l.advancePhase(phaseAborted)
	s.mu.Lock()
	for w := range s.allOwners {
		if l.contains(w.lane) {
			w.flushRing()
			w.lane.update()
		}
	}
	lanes := l.appendPendingLanes(nil)
	count := len(lanes) + l.totals.entryCount + l.countHeld()
	s.unlockAndWake()
	dropAll := func() {
		for _, l := range lanes {
			for l.dropNext() {
			}
		}
	}
	if count > maxSynchronousDrops {
		go dropAll()
	} else {
		dropAll()
	}
}

// dropNext reports false if l has no unstarted task. Held tasks go first, since dropping a
// queued task may release one of them.
func (l *lane) dropNext() bool {
	s := l.sched
	s.mu.Lock()
	if l.heldTasks.length > 0 {
		t := l.heldTasks.pop()
		l.update()
		s.unlock()
		l.cancelTask(t, ErrClosed)
		return true
	}
	var t headerTask
	entry, _ := l.popGlobal(false)
	if entry != nil {
		t = l.claimEntry(entry)
	}
	if t != nil {
		l.countDrop(t.getHeader(), ErrClosed)
	}
	l.update()
	s.unlockAndWake()
	if t != nil {
		t.finish(nil, ErrClosed)
		l.endDrop(t)
	}
	return entry != nil
}

// The following methods require scheduler.mu.

func (l *lane) countHeld() int {
	return l.getTotalCount(deferredCounter) + l.getTotalCount(delayedCounter) + l.getTotalCount(dependentCounter)
}

func (l *lane) hasUnstartedTasks() bool {
	return l.totals.entryCount+l.totals.droppingCount+l.countHeld() > 0
}

func (l *lane) isDrained() bool {
	return l.activeCount == 0 && !l.hasUnstartedTasks() && !l.grantableNode.isLinked()
}

// finishDraining is for a lane that is drained. Closing the root retires its workers.
func (l *lane) finishDraining() {
	if phase := l.phase.Load(); phase != phaseOpen && phase != phaseClosed {
		l.phase.Store(phaseClosed)
		if l.parent == nil {
			s := l.sched
			for _, w := range slices.Concat(s.idleWorkers, s.idleCallers) {
				s.retire(w)
			}
			s.idleWorkers, s.idleCallers = nil, nil
			s.stopMonitor()
		}
		if l.tracer != nil {
			l.tracer.stop()
		}
	}
	l.drained.notify()
}

func (s *scheduler) hasExited() bool {
	s.mu.Lock()
	defer s.unlock()
	return s.goroutineCount == 0 && s.timerDelay == 0
}

// A drainWait is a wait for all the tasks of a lane.
type drainWait struct {
	lane             *lane
	includesHandlers bool
}

func (d drainWait) getSignals() (done, queued *signal) { return &d.lane.drained, &d.lane.readied }

func (d drainWait) isDone() bool {
	l := d.lane
	l.sched.mu.Lock()
	defer l.sched.unlock()
	return l.isDrained() && (!d.includesHandlers || l.totals.handlerCount == 0)
}

func (d drainWait) findQueued() headerTask {
	s := d.lane.sched
	s.mu.Lock()
	defer s.unlock()
	if l := d.lane.findNextLane(); l.hasGlobalTasks() {
		return &proxyTask{lane: l, isUncounted: true, target: l}
	}
	return nil
}

// hasOnlyVacantSlots reports whether all that is left is workers that are about to release their slots.
func (d drainWait) hasOnlyVacantSlots() bool {
	l := d.lane
	l.sched.mu.Lock()
	defer l.sched.unlock()
	return l.activeCount > 0 && l.activeCount == l.getTotalCount(vacantCounter) && !l.hasUnstartedTasks()
}

// awaitOrAbort returns ctx's error if ctx is canceled while there is something to wait for.
func (d drainWait) awaitOrAbort(ctx context.Context) error {
	if ctx.Done() == nil {
		return await(ctx, d, helpIfNeeded)
	}
	for ctx.Err() != nil && d.hasOnlyVacantSlots() {
		runtime.Gosched()
	}
	if d.isDone() {
		return nil
	}
	aborted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() { // It is on time even if the caller is running a task.
		defer close(aborted)
		d.lane.abort()
	})
	err := await(ctx, d, helpIfNeeded)
	switch {
	case !stop():
		<-aborted
	case err != nil:
		d.lane.abort()
	default:
		return nil
	}
	return ctx.Err()
}

// abortAtDeadline is for a caller that would wait for itself.
func (d drainWait) abortAtDeadline(ctx context.Context) error {
	if ctx.Done() == nil || d.isDone() {
		return nil
	}
	if err := ctx.Err(); err != nil {
		d.lane.abort()
		return err
	}
	go func() { _ = d.awaitOrAbort(ctx) }() // The caller has returned by then.
	return nil
}
