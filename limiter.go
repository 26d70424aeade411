package gmp

import "context"

// A limiter bounds how many tasks of a group or a key are queued or in flight, as max_active
// does in Linux's workqueues. The other tasks are deferred, and are released in arrival order.
//
// A blocked submitter's task has its position in that order, but is not accepted. The submitter
// waits in one of the lane's queues, and moves on as its obstacle changes: limitedSubmitters
// while the limiter's queue is full, deferredSubmitters while the lane's is, and submitters
// once the task has been released. The lane accepts the task from either of the last two.
type limiter struct {
	lane    *lane
	changed signal // A task has been released, or has finished.

	mu            spinLock // Guards the rest. It is acquired before scheduler.mu.
	limit         int
	queueSize     int // How many deferred tasks it accepts before external submitters block.
	activeCount   int
	deferred      fifo[deferredTask] // Some have been dropped.
	deferredCount int                // Those that have not.
	blocked       fifo[deferredTask] // Those over the queue size, and some that were.
	blockedCount  int
	released      fifo[headerTask] // Tasks that a waiter may run, oldest first. Some have started.
	// An ordered limiter releases a task only when the previous one has started.
	isOrdered bool
	unstarted *header
	owner     limiterOwner // If it is set, it is called once, when the limiter becomes idle.
	isRemoved bool
}

type limiterOwner interface{ removeLimiter() }

// A deferredTask's submitter is valid only while the task's state is taskUnaccepted.
type deferredTask struct {
	task      headerTask
	submitter *waiter
}

// unlockAndSubmit is lane.submit under the limit. If it returns an error, the caller must finish t.
func (m *limiter) unlockAndSubmit(ctx context.Context, canceled <-chan struct{}, t headerTask, mode submitMode) error {
	l, s, h := m.lane, m.lane.sched, t.getHeader()
	if m.deferredCount == 0 && m.canRelease() {
		h.limiter = m
		m.grantSlot(t)
		m.mu.Unlock()
		m.changed.notify()
		return l.submit(ctx, t, mode)
	}
	isInternal, isOverQueueSize := s.findWorker() != nil, m.deferredCount >= m.getCapacity()
	waitsForSlot := m.deferredCount >= m.limit-m.activeCount // Otherwise only for its predecessor's start.
	entry := deferredTask{task: t}
	var err error
	h.limiter = m
	s.mu.Lock()
	switch {
	case !l.accepts(isInternal):
		err = ErrClosed
	case isInternal && mode&modeTry == 0 || !isOverQueueSize && l.admits(waitsForSlot):
		l.hold(t, taskDeferred, isInternal)
	case mode&modeTry != 0:
		err = ErrFull
	case isOverQueueSize:
		entry.submitter, h.isOverQueueSize = l.addSubmitter(&l.limitedSubmitters, t), true
		m.blocked.pushPruning(entry, func(entry deferredTask) bool { return !entry.task.getHeader().isOverQueueSize })
		m.blockedCount++
	default:
		entry.submitter = l.addSubmitter(&l.deferredSubmitters, t)
	}
	if err != nil {
		h.limiter = nil
		m.mu.Unlock()
		return l.unlockAndReject(t, err)
	}
	if entry.submitter != nil {
		h.state.Store(taskUnaccepted)
	}
	m.deferred.pushPruning(entry, func(entry deferredTask) bool { return entry.task.getHeader().isClaimed() })
	m.deferredCount++
	m.mu.Unlock()
	if entry.submitter != nil {
		return l.unlockAndWaitForCapacity(ctx, canceled, entry.submitter)
	}
	l.appendLimit = 0
	if l.heldTasks.length == 1 || l.isExact() { // Otherwise no other derived state has changed.
		l.update()
	}
	s.unlock()
	return nil
}

func (m *limiter) findQueued() headerTask {
	m.mu.Lock()
	defer m.mu.Unlock()
	for ; m.released.length > 0; m.released.pop() {
		if t := *m.released.at(0); !t.getHeader().isClaimed() {
			return t
		}
	}
	return nil
}

func (m *limiter) startTask() {
	if m.isOrdered {
		m.mu.Lock()
		m.unstarted = nil
		m.unlockAndAdvance(nil)
	}
}

// finishTask is for a task that has finished, or has been dropped or rejected.
func (m *limiter) finishTask(finisher *worker, h *header) {
	m.mu.Lock()
	if h.hasLimiterSlot {
		m.activeCount--
	} else {
		m.deferredCount--
		m.unblock(h)
	}
	if m.unstarted == h {
		m.unstarted = nil
	}
	m.unlockAndAdvance(finisher)
}

// The following methods require m.mu.

func (m *limiter) canRelease() bool { return m.activeCount < m.limit && m.unstarted == nil }

// getCapacity returns how many deferred tasks are within the queue size.
func (m *limiter) getCapacity() int {
	return m.queueSize + min(m.limit-m.activeCount, Unbounded-m.queueSize)
}

func (m *limiter) grantSlot(t headerTask) {
	h := t.getHeader()
	h.hasLimiterSlot = true
	m.activeCount++
	if m.isOrdered {
		m.unstarted = h
	}
	m.addReleased(t)
}

func (m *limiter) unblock(h *header) {
	if h.isOverQueueSize {
		h.isOverQueueSize = false
		m.blockedCount--
	}
}

func (m *limiter) addReleased(t headerTask) {
	m.released.pushPruning(t, func(t headerTask) bool { return t.getHeader().isClaimed() })
}

// unlockAndAdvance releases deferred tasks, and lets blocked submitters within the queue size.
func (m *limiter) unlockAndAdvance(finisher *worker) {
	l := m.lane
	for m.deferred.length > 0 && m.canRelease() {
		entry := m.deferred.pop()
		if m.advanceSubmitter(entry, &l.submitters) || l.releaseHeld(finisher, entry.task, taskDeferred) {
			m.deferredCount--
			m.unblock(entry.task.getHeader())
			m.grantSlot(entry.task)
		}
	}
	for ; m.blocked.length > 0; m.blocked.pop() {
		if entry := *m.blocked.at(0); entry.task.getHeader().isOverQueueSize {
			if m.deferredCount-m.blockedCount >= m.getCapacity() {
				break
			}
			m.unblock(entry.task.getHeader())
			m.advanceSubmitter(entry, &l.deferredSubmitters)
		}
	}
	if m.owner != nil && m.activeCount+m.deferredCount == 0 && !m.isRemoved {
		m.isRemoved = true
		m.owner.removeLimiter()
	}
	m.mu.Unlock()
	m.changed.notify()
}

// advanceSubmitter reports false unless the entry's task is unaccepted. Moving its submitter to
// lane.submitters releases the task.
func (m *limiter) advanceSubmitter(entry deferredTask, queue *waitQueue) bool {
	l, h := m.lane, entry.task.getHeader()
	if h.state.Load() != taskUnaccepted {
		return false
	}
	l.sched.mu.Lock()
	defer l.sched.unlockAndWake()
	if h.state.Load() != taskUnaccepted {
		return false
	}
	if queue == &l.submitters {
		h.state.Store(taskQueued)
	}
	// A submitter that is in no queue is about to reject its task.
	if current := entry.submitter.node.list; current != nil && current != queue {
		l.moveSubmitter(queue, entry.submitter)
		l.update()
	}
	return true
}
