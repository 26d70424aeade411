package gmp

import "context"

// A submitMode is a set of flags. By default an external caller waits for capacity, and
// an internal one ignores the queue size, because waiting could deadlock it.
type submitMode uint8

const (
	modeTry     submitMode = 1 << iota // Any caller gets ErrFull if there is no capacity.
	modeRunner                         // The task is a loop's or a stream's, which bounds itself and needs no capacity.
	modeInOrder                        // The task goes to the back of the global queue, never to a ring.
)

// submit queues t, or counts its rejection and claims it. ctx may be nil. Its cancellation
// ends a wait for capacity.
func (l *lane) submit(ctx context.Context, t task, mode submitMode) error {
	s, g := l.sched, getCurrentGoroutine()
	w := findLocal(g).findWorker(s)
	if w == nil {
		s.checkBubble(g)
	} else if w.localLane == l && mode&(modeTry|modeInOrder) == 0 && l.getPhase() < phaseAborted {
		w.counts[countSubmitted].Add(1)
		if !w.sampler.skip(s) {
			t = w.sampler.sampleTask(l, t)
		}
		w.pushLocal(t)
		if mode&modeRunner == 0 {
			setFlag(&l.hasInternalTasks, true)
		}
		return nil
	}
	var canceled <-chan struct{}
	if ctx != nil {
		canceled = l.prepareToSubmit(ctx, mode)
	}
	s.mu.Lock()
	if q := &l.queue; q.length > 0 && q.length < min(l.appendLimit, len(q.items)) && w == nil && l.sampler.skip(s) {
		*q.at(q.length) = t
		q.length++
		l.addTotals(func(t *totals) { t.submittedCount++; t.entryCount++ })
		s.mu.Unlock()
		return nil
	}
	return l.unlockAndSubmit(ctx, canceled, t, mode, w != nil)
}

func (l *lane) unlockAndSubmit(ctx context.Context, canceled <-chan struct{}, t task, mode submitMode, isInternal bool) error {
	s := l.sched
	switch {
	case !l.accepts(isInternal):
		return l.unlockAndReject(t, ErrClosed)
	case isInternal && mode&modeTry == 0 || mode&modeRunner != 0 || l.admits(false):
	case mode&modeTry != 0:
		return l.unlockAndReject(t, ErrFull)
	default:
		return l.unlockAndWaitForCapacity(ctx, canceled, l.addSubmitter(&l.submitters, t))
	}
	t = l.accept(t)
	if isInternal && mode&modeRunner == 0 {
		setFlag(&l.hasInternalTasks, true)
	}
	if isInternal || !l.handOffDirectly(t) {
		l.push(t)
	}
	l.update()
	s.unlockAndWake()
	return nil
}

// prepareToSubmit does what must not happen under a lock, and returns ctx's Done channel.
func (l *lane) prepareToSubmit(ctx context.Context, mode submitMode) <-chan struct{} {
	if mode&modeTry != 0 {
		if l.skipsCanceled {
			l.watches.fireCanceled()
		}
		return nil
	}
	return ctx.Done()
}

// submitWithContext is submit for a task that is rejected if its context is canceled already.
// If it returns an error, the caller must finish t.
func (l *lane) submitWithContext(ctx context.Context, t headerTask, mode submitMode) error {
	if err := ctx.Err(); err != nil {
		return l.reject(t, err)
	}
	err := l.submit(ctx, t, mode)
	if err == nil {
		t.getHeader().startWatch()
	}
	return err
}

// submitHeld accepts t into a held state, which needs no capacity. onAccept runs under mu.
func (l *lane) submitHeld(ctx context.Context, t headerTask, state taskState, onAccept func()) error {
	s, h := l.sched, t.getHeader()
	if err := ctx.Err(); err != nil {
		return l.reject(t, err)
	}
	if h.watch == nil && ctx.Done() != nil {
		h.watch = newWatch(ctx, t)
	}
	isInternal := s.findWorker() != nil
	s.mu.Lock()
	if !l.accepts(isInternal) {
		return l.unlockAndReject(t, ErrClosed)
	}
	l.hold(t, state, isInternal)
	onAccept()
	l.update()
	s.unlockAndWake()
	h.startWatch()
	return nil
}

// releaseHeld queues a task that is in the given held state, and reports false if it is not.
// finisher is the calling worker if that is between tasks.
func (l *lane) releaseHeld(finisher *worker, t headerTask, state taskState) bool {
	if !t.getHeader().release(state) {
		return false
	}
	w := finisher
	if w == nil {
		w = l.sched.findWorker()
	}
	// The count falls after the push, or under the lock, so l does not appear drained.
	switch {
	case w == nil || w.localLane != l:
		l.sched.mu.Lock()
		l.push(t)
		l.addCount(state, -1)
		l.update()
		l.sched.unlockAndWake()
		return true
	case w == finisher && w.next == nil:
		w.next = t
	default:
		w.pushLocal(t)
	}
	l.addCount(state, -1)
	return true
}

// release changes a held state to taskQueued. Only a wait for a limiter counts as queue time.
func (h *header) release(state taskState) bool {
	if state != taskDeferred && h.sampleWeight.Load() > 0 {
		h.acceptedAt.Store(int64(h.lane.sched.now()))
	}
	return h.state.CompareAndSwap(state, taskQueued)
}

// reject counts the rejection of t, which may be nil, and returns err.
func (l *lane) reject(t task, err error) error {
	l.sched.mu.Lock()
	return l.unlockAndReject(t, err)
}

// unlockAndReject returns nil if a waiter has already claimed t, which then counts as accepted.
func (l *lane) unlockAndReject(t task, err error) error {
	if t != nil && t.getHeader() != nil && t.getHeader().state.Swap(taskClaimed) == taskClaimed {
		l.addCount(tombstoneCounter, -1)
		l.addTotals(func(t *totals) { t.submittedCount++ })
		err = nil
	} else {
		l.addTotals(func(t *totals) { t.rejectedCount++ })
	}
	l.sched.unlock()
	return err
}

// unlockAndWaitForCapacity returns nil once the submitter's task has been accepted.
func (l *lane) unlockAndWaitForCapacity(ctx context.Context, canceled <-chan struct{}, submitter *waiter) (err error) {
	s, t := l.sched, submitter.task
	l.update()
	s.unlockAndWake()
	isCanceled := false
	Block(func() { isCanceled = !receiveEither(submitter.wakeup, canceled) && s.cancelWait(submitter, l) })
	err = submitter.err
	if isCanceled {
		err = context.Canceled
	}
	if err != nil {
		err = l.reject(t, err)
	}
	s.putWaiter(submitter)
	if isCanceled && err != nil {
		return ctx.Err()
	}
	return err
}

// The following methods require scheduler.mu.

// accept counts t, and returns the task to queue.
func (l *lane) accept(t task) task {
	l.addTotals(func(t *totals) { t.submittedCount++ })
	if l.sampler.skip(l.sched) {
		return t
	}
	return l.sampler.sampleTask(l, t)
}

// hold accepts t into a held state. The lane lists it so that an expired Shutdown can drop it.
func (l *lane) hold(t headerTask, state taskState, isInternal bool) {
	l.accept(t)
	l.addCount(state, 1)
	t.getHeader().state.Store(state)
	l.heldTasks.pushPruning(t, isReleased)
	if isInternal {
		setFlag(&l.hasInternalTasks, true)
	}
}

// handOffDirectly gives t to a parked worker, if no other task is waiting. A burst of short
// tasks does so only once, so that it does not wake a worker for each.
func (l *lane) handOffDirectly(t task) bool {
	s := l.sched
	if len(s.idleWorkers) == 0 || s.countIdleProcs() == 0 || s.busyProcCount > 0 && l.batchSize > 1 ||
		s.root.hasTasks() || s.resuming.length > 0 || l.findFullLane() != nil {
		return false
	}
	w := popLast(&s.idleWorkers)
	w.isClaimed = t.getHeader() != nil && t.getHeader().claim()
	w.bindLane(l)
	s.assignProc(w, stateSuspended)
	w.prepareToRun()
	w.waiter.task = t
	s.wake(&w.waiter, nil)
	return true
}

func (l *lane) addSubmitter(queue *waitQueue, t task) *waiter {
	submitter := l.sched.getWaiter()
	submitter.task = t
	l.moveSubmitter(queue, submitter)
	return submitter
}

func (l *lane) moveSubmitter(queue *waitQueue, submitter *waiter) {
	submitter.position = l.queue.popCount + uint64(l.queue.length)
	queue.pushBack(&submitter.node)
}

// admitSubmitter queues the first submitter's task, and wakes it.
func (l *lane) admitSubmitter() {
	submitter := l.submitters.front.value
	l.sched.wake(submitter, nil)
	l.push(l.accept(submitter.task))
}

// admitSubmitters gives free capacity to blocked submitters. A large queue admits one at a
// time and lets it submit more, so that capacity for a hundred tasks does not wake a hundred.
func (l *lane) admitSubmitters() {
	for isFirst := true; isFirst || l.isExact(); isFirst = false {
		ready, deferred := l.submitters.front, l.deferredSubmitters.front
		switch {
		case deferred != nil && (ready == nil || deferred.value.position <= ready.value.position) && l.hasCapacity(true):
			l.sched.wake(deferred.value, nil)
			l.hold(deferred.value.task.(headerTask), taskDeferred, false)
		case ready != nil && l.hasCapacity(false):
			l.admitSubmitter()
		default:
			return
		}
	}
}

// admits reports whether a new submitter need not wait. Only in a large queue may it pass blocked ones.
func (l *lane) admits(isDeferred bool) bool {
	return l.hasCapacity(isDeferred) && (l.submitters.length == 0 || !l.isExact())
}

// hasCapacity reports whether another task could start now, or else fits in the queue.
func (l *lane) hasCapacity(isDeferred bool) bool {
	readyCount, deferredCount := l.countReady(l.isExact()), l.getOwnCount(deferredCounter)
	if readyCount+deferredCount < l.queueSize {
		return true
	}
	supply := l.countSupply(true)
	supply -= l.countChildDemand(supply, nil)
	return !isDeferred && readyCount < supply || max(readyCount-supply, 0)+deferredCount < l.queueSize
}

// countReady counts l's own tasks that need only a worker.
func (l *lane) countReady(includesRings bool) int {
	count := l.queue.length + l.spilled.length - l.getOwnCount(tombstoneCounter)
	if includesRings && l.hasLocalTasks.Load() {
		for w := range l.sched.allOwners {
			if w.lane == l {
				count += w.ring.len()
			}
		}
	}
	return max(count, 0)
}

// countSupply returns how many tasks of l and its descendants could start now, after those
// of other lanes. With expectsRetake, that includes one for a task that waits outside Block.
func (l *lane) countSupply(expectsRetake bool) int {
	s, supply := l.sched, l.countAvailableSlots()
	switch {
	case supply <= 0:
		return 0
	case l.parent != nil:
		parentSupply := l.parent.countSupply(expectsRetake)
		return min(supply, parentSupply-l.parent.countDemand(parentSupply, l))
	case s.isPool:
		return supply
	}
	procCount := s.procCount - s.busyProcCount + l.getTotalCount(vacantCounter) - s.resuming.length
	for w := range s.allOwners {
		if state := w.state.Load(); state&stateBlocked != 0 {
			procCount++
		} else if expectsRetake && state&stateSuspended == 0 && w.local.g.readActivity() >= activitySyscall {
			procCount, expectsRetake = procCount+1, false
		}
	}
	return max(min(supply, procCount), 0)
}

// countDemand counts, up to bound, the ready tasks of l and its descendants that their own
// lanes have slots for. It leaves out the child excluded.
func (l *lane) countDemand(bound int, excluded *lane) int {
	bound = max(min(bound, l.countAvailableSlots()), 0)
	count := min(l.countReady(true), bound)
	return count + l.countChildDemand(bound-count, excluded)
}

func (l *lane) countChildDemand(bound int, excluded *lane) (count int) {
	for _, entry := range l.readyChildren.entries {
		if count == bound {
			break
		}
		if child := entry.node.value; child != excluded {
			count += child.countDemand(bound-count, nil)
		}
	}
	return count
}
