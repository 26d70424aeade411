package gmp

import (
	"sync/atomic"
	"time"
)

// maxExactQueueSize is the largest queue that gives no batches, which keeps its size exact.
const maxExactQueueSize = 256

// The indexes of lane.counters. A held task is counted under its taskState.
const (
	vacantCounter    = iota // Slots of workers that are between tasks.
	tombstoneCounter        // Queue entries whose task has been claimed.
	deferredCounter
	delayedCounter
	dependentCounter
	counterKinds
)

// A lane is a global queue with a limit and a weight. The root executor is a lane too. A
// worker is bound to one lane at a time, and its ring holds only that lane's tasks, so
// batching and stealing work the same in every lane.
type lane struct {
	// These do not change.
	settings
	sched  *scheduler
	parent *lane
	tracer *tracer // Nil without WithSchedTrace.

	// These may be read without scheduler.mu, and seldom change.
	phase            atomic.Uint32 // See getPhase.
	configuredLimit  atomic.Int64  // The last limit above zero that was set for it, if any.
	hasLocalTasks    atomic.Bool   // The ring of a worker that is bound to it may have a task.
	hasInternalTasks atomic.Bool   // A task that a task submitted may be queued.
	times            atomic.Pointer[taskTimes]
	_                cacheLinePad

	// scheduler.mu guards these.
	queue   fifo[task] // Tasks in the order accepted.
	spilled fifo[task] // Tasks that were in a ring, or would have gone to one.
	// While queue is not empty and is shorter than appendLimit, a submitter only appends: the
	// worker that takes the earlier short tasks soon takes the new one.
	appendLimit     int
	sampler         sampler
	totals          totals
	limit           int
	activeCount     int // Slots in use, including those of descendants.
	workerCount     int // Workers that are bound to it.
	retakenCount    int
	batchSize       int // The latest worker's estimate for its tasks.
	turnCount       uint
	hasDefaultLimit bool
	fairShare

	submitters         waitQueue // Their tasks could start, and the queue is full.
	deferredSubmitters waitQueue // Their tasks wait for a limiter, and the queue is full.
	limitedSubmitters  waitQueue // Their limiter's own queue is full.
	slotWaiters        waitQueue // Tasks of other lanes that need a slot in this one.
	grantableNode      node[*lane]
	proxy              *proxyTask
	hasHelpers         bool // A task sleeps until this lane is full.

	// A parent refers only to children that have waiting work, so an unused lane is collectable.
	pendingChildren list[*lane]
	pendingNode     node[*lane]
	heldTasks       fifo[headerTask] // Accepted tasks that are in no queue, and some that were.
	delays          delayQueue
	overloadEndsAt  time.Duration // One timeout after a caller of Do last missed its deadline.

	// These need no lock.
	hasBacklog                    atomic.Bool // A worker's checkpoint has something to do under the lock.
	counters                      [counterKinds]struct{ own, descendants atomic.Int64 }
	meanRunTime, runTimeDeviation atomic.Int64 // Of its own sampled tasks.
	drained, readied              signal
	watches                       watchlist
}

// totals are sums over a lane and its descendants.
type totals struct {
	entryCount    int    // Entries in global queues.
	popCount      uint64 // Entries that have left them.
	droppingCount int    // Dropped tasks whose finish has not returned.
	handlerCount  int    // Calls of slow task handlers in progress.

	submittedCount, completedCount, droppedCount, rejectedCount, panickedCount, failedCount, slowCount uint64
}

// init precedes any other use of l. A limit of 0 in c means none.
func (l *lane) init(s *scheduler, parent *lane, c *config) {
	l.settings, l.sched, l.parent, l.batchSize = c.settings, s, parent, 1
	l.heapNode.value, l.grantableNode.value, l.pendingNode.value = l, l, l
	l.configuredLimit.Store(int64(c.limit))
	l.limit = c.limit
	if c.limit == 0 {
		l.limit = Unbounded
	}
	s.mu.Lock()
	s.hasLanes, s.period = parent != nil, min(s.period, max(c.timeSlice, minMonitorPeriod))
	s.mu.Unlock()
	if c.traceWriter != nil {
		l.tracer = &tracer{lane: l, writer: c.traceWriter, period: c.tracePeriod}
	}
}

// contains reports whether other, which may be nil, is l or a descendant.
func (l *lane) contains(other *lane) bool {
	for other != nil && other != l {
		other = other.parent
	}
	return other != nil
}

// addCount returns l's own new count.
func (l *lane) addCount(counter uint32, delta int64) int64 {
	for ancestor := l.parent; ancestor != nil; ancestor = ancestor.parent {
		ancestor.counters[counter].descendants.Add(delta)
	}
	return l.counters[counter].own.Add(delta)
}

func (l *lane) getOwnCount(counter uint32) int { return int(l.counters[counter].own.Load()) }

func (l *lane) getTotalCount(counter uint32) int {
	return l.getOwnCount(counter) + int(l.counters[counter].descendants.Load())
}

// getTightestLimit ignores pauses. isExplicit says that tasks are meant to fill the limit:
// it is a pool's, or a lane has one of its own.
func (l *lane) getTightestLimit() (limit int, isExplicit bool) {
	limit, isExplicit = Unbounded, l.sched.isPool
	for ; l != nil; l = l.parent {
		if configured := int(l.configuredLimit.Load()); configured > 0 {
			limit, isExplicit = min(limit, configured), isExplicit || l.parent != nil
		}
	}
	return limit, isExplicit
}

// isSerial reports whether l has a limit of 1, so that queue's order is the exact order of starts.
func (l *lane) isSerial() bool {
	for l != nil && l.configuredLimit.Load() != 1 {
		l = l.parent
	}
	return l != nil
}

// isExact reports whether l's queue is too small for batches.
func (l *lane) isExact() bool { return l.queueSize <= maxExactQueueSize }

// claimEntry claims the task of an entry that has left l's queues. It returns nil for a tombstone.
func (l *lane) claimEntry(entry task) headerTask {
	t := addHeader(l, entry)
	if !t.getHeader().claim() {
		l.addCount(tombstoneCounter, -1)
		return nil
	}
	return t
}

// The following methods require scheduler.mu.

func (l *lane) addTotals(add func(*totals)) {
	for ; l != nil; l = l.parent {
		add(&l.totals)
	}
}

// getLimit ignores a pause once l is closing.
func (l *lane) getLimit() int {
	if l.limit == 0 && l.getPhase() != phaseOpen {
		if configured := l.configuredLimit.Load(); configured > 0 {
			return int(configured)
		}
		return Unbounded
	}
	return l.limit
}

// countFreeSlots is negative for a while after the limit is lowered.
func (l *lane) countFreeSlots() int { return l.getLimit() - l.activeCount }

// countAvailableSlots includes the slots of workers that are between tasks.
func (l *lane) countAvailableSlots() int {
	return l.getLimit() - max(l.activeCount-l.getTotalCount(vacantCounter), 0)
}

// findFullLane returns the nearest of l and its ancestors that has no free slot, or nil.
func (l *lane) findFullLane() *lane {
	for l != nil && l.countFreeSlots() > 0 {
		l = l.parent
	}
	return l
}

func (l *lane) addActive(delta int) {
	for ; l != nil; l = l.parent {
		l.activeCount += delta
	}
}

func (l *lane) hasGlobalTasks() bool { return l.queue.length+l.spilled.length+l.submitters.length > 0 }
func (l *lane) hasOwnTasks() bool    { return l.hasGlobalTasks() || l.hasLocalTasks.Load() }
func (l *lane) hasTasks() bool       { return l.hasOwnTasks() || l.readyChildren.len() > 0 }

// countBatches estimates how many workers could find a task in l or below it.
func (l *lane) countBatches() int {
	count := l.queue.length + l.spilled.length
	if count > 1 && l.batchSize > 1 && !l.isExact() {
		count = (count + l.batchSize - 1) / l.batchSize
	}
	if l.hasLocalTasks.Load() {
		count++
	}
	return count + l.submitters.length + l.readyChildren.len()
}

func (l *lane) hasReadyInternalTasks() bool {
	for _, entry := range l.readyChildren.entries {
		if entry.node.value.hasReadyInternalTasks() {
			return true
		}
	}
	return l.hasInternalTasks.Load() && l.hasOwnTasks()
}

func (l *lane) push(t task) {
	l.queue.push(t)
	l.addTotals(func(t *totals) { t.entryCount++ })
}

func (l *lane) pushFront(t task) {
	l.queue.pushFront(t)
	l.addTotals(func(t *totals) { t.entryCount++ })
}

func (l *lane) pushSpilled(t task) {
	l.spilled.push(t)
	l.addTotals(func(t *totals) { t.entryCount++ })
}

func (l *lane) countPopped(count int) {
	l.addTotals(func(t *totals) { t.entryCount -= count; t.popCount += uint64(count) })
}

// isQueueTurn reports whether queue, rather than spilled, supplies the next task. Spilled
// tasks go first as a rule, because tasks in flight may be waiting for them.
func (l *lane) isQueueTurn() bool {
	return l.spilled.length == 0 || l.turnCount%globalTurnInterval == 0 && l.queue.length+l.submitters.length > 0
}

// isSubmitterDue reports whether every task that was accepted before the first submitter
// blocked has left the queue. Internal tasks can keep the queue full forever, so it then gets in.
func (l *lane) isSubmitterDue() bool {
	return l.submitters.length > 0 && l.queue.popCount >= l.submitters.front.value.position
}

// popGlobal returns l's next entry, if any, and the queue from which a batch may follow.
func (l *lane) popGlobal(prefersQueue bool) (t task, source *fifo[task]) {
	source = &l.spilled
	if l.isQueueTurn() || prefersQueue && l.queue.length+l.submitters.length > 0 {
		source = &l.queue
		if l.sched.callerCount > 0 {
			l.skipLateCallers()
		}
	}
	l.turnCount++
	switch {
	case source == &l.queue && l.isSubmitterDue():
		l.admitSubmitter()
	case source.length == 0:
		return nil, nil
	}
	l.countPopped(1)
	return source.pop(), source
}

// removeTombstones compacts the global queues once they are mostly tombstones.
func (l *lane) removeTombstones() {
	if 2*l.getOwnCount(tombstoneCounter) > l.queue.length+l.spilled.length {
		count := l.queue.deleteFunc(isTombstone) + l.spilled.deleteFunc(isTombstone)
		l.countPopped(count)
		l.addCount(tombstoneCounter, -int64(count))
	}
}

// update must follow every change to l's queues, waiters or slots, before the lock is
// released. It derives the state of l and its ancestors, and notifies their listeners.
func (l *lane) update() {
	for ; l != nil; l = l.parent {
		if l.getOwnCount(tombstoneCounter) > 0 && !l.hasLocalTasks.Load() {
			l.removeTombstones()
		}
		if l.submitters.length+l.deferredSubmitters.length > 0 {
			l.admitSubmitters()
		}
		if l.heldTasks.length > 0 && l.heldTasks.length > 8*(l.getOwnCount(deferredCounter)+l.getOwnCount(delayedCounter)+l.getOwnCount(dependentCounter)) {
			l.heldTasks.deleteFunc(isReleased)
		}
		l.appendLimit = 0
		if l.batchSize >= shortBatchSize && (!l.isExact() || l.submitters.length == 0 && !l.hasLocalTasks.Load()) && l.getPhase() == phaseOpen {
			l.appendLimit = l.queueSize - l.spilled.length - l.getOwnCount(deferredCounter)
		}
		hasOwnTasks := l.hasOwnTasks()
		if l.hasInternalTasks.Load() && !hasOwnTasks && l.heldTasks.length == 0 && l.getOwnCount(vacantCounter) == 0 {
			l.hasInternalTasks.Store(false)
		}
		if l.proxy != nil && !l.hasTasks() {
			l.retractProxy()
		}
		hasBacklog := l.hasGlobalTasks() || l.deferredSubmitters.length+l.pendingChildren.length > 0
		setFlag(&l.hasBacklog, hasBacklog)
		l.updateReadiness(hasOwnTasks)
		if l.parent != nil {
			isPending := hasBacklog || hasOwnTasks || l.heldTasks.length+l.limitedSubmitters.length+l.slotWaiters.length > 0
			l.parent.pendingChildren.setMember(&l.pendingNode, isPending)
			l.sched.grantableLanes.setMember(&l.grantableNode, l.slotWaiters.length > 0 && l.countFreeSlots() > 0)
		}
		l.notifyListeners()
	}
}

func (l *lane) notifyListeners() {
	if l.hasHelpers && l.countAvailableSlots() <= 0 {
		l.hasHelpers = false
		l.sched.limitChanged.notify()
	}
	if l.readied.hasListener() && l.hasTasks() {
		l.readied.notify()
	}
	if l.activeCount > 0 {
		if l.tracer != nil {
			l.tracer.noteActivity()
		}
	} else if (l.drained.hasListener() || l.phase.Load() != phaseOpen) && l.isDrained() {
		l.finishDraining()
	}
}
