package gmp

import "time"

const (
	// turnCost is charged for every pick, so that competitors alternate even if no time passes.
	turnCost = 100 * time.Nanosecond
	// maxInheritedDebt bounds how far behind the others a new lane starts.
	maxInheritedDebt = 100 * time.Millisecond
)

// A fairShare is a lane's state for start-time fair queueing (Goyal, Vin and Cheng, 1996).
// A lane's ready children compete with each other and with its own tasks. The competitor
// with the lowest virtual time, its charged seconds divided by its weight, runs next.
// scheduler.mu guards it.
type fairShare struct {
	readyChildren minHeap[float64, *lane] // Those with a task and a free slot.
	heapNode      heapNode[*lane]
	isOwnReady    bool
	pickCount     uint64

	virtualTime    float64 // Compared with its siblings'.
	ownVirtualTime float64 // That of its own tasks, compared with its children's.
	// minVirtualTime is that of the last competitor picked. One that becomes ready starts
	// no lower, so that it gains nothing by being idle.
	minVirtualTime float64
	// A new child starts no lower than the last new child finished its first turn. So virtual
	// time advances with service even if every task arrives in a new lane.
	newChildVirtualTime float64
}

// updateReadiness lists l with its parent if it has a task and a free slot.
func (l *lane) updateReadiness(hasOwnTasks bool) {
	if hasOwnTasks && !l.isOwnReady {
		l.ownVirtualTime = max(l.ownVirtualTime, l.minVirtualTime)
	}
	parent := l.parent
	l.isOwnReady = hasOwnTasks
	if parent == nil {
		return
	}
	isReady := (hasOwnTasks || l.readyChildren.len() > 0) && l.countFreeSlots() > 0
	if isReady && !l.heapNode.isInHeap() {
		if l.pickCount == 0 {
			l.virtualTime = min(parent.newChildVirtualTime, parent.minVirtualTime+maxInheritedDebt.Seconds())
		}
		l.virtualTime = max(l.virtualTime, parent.minVirtualTime)
		parent.readyChildren.set(&l.heapNode, l.virtualTime)
	} else if !isReady && l.heapNode.isInHeap() {
		parent.readyChildren.remove(&l.heapNode)
	}
}

// findNextLane returns the lane, l or a descendant, whose task runs next.
func (l *lane) findNextLane() *lane {
	for l.readyChildren.len() > 0 {
		virtualTime, child := l.readyChildren.peek()
		if l.ownVirtualTime < virtualTime && l.hasOwnTasks() {
			break
		}
		l = child
	}
	return l
}

// beginTurn records that l has been picked.
func (l *lane) beginTurn() {
	l.minVirtualTime = max(l.minVirtualTime, l.ownVirtualTime)
	for a := l; a.parent != nil; a = a.parent {
		a.parent.minVirtualTime = max(a.parent.minVirtualTime, a.virtualTime)
		a.pickCount++
	}
	if l.hasCompetitor() {
		l.charge(turnCost)
	}
}

// hasCompetitor reports whether l's own tasks compete with others at some level: the others
// are ready, or they are in flight while l's are ready.
func (l *lane) hasCompetitor() bool {
	if l.readyChildren.len() > 0 || l.activeCount > l.workerCount && l.hasOwnTasks() {
		return true
	}
	for ; l.parent != nil; l = l.parent {
		parent, isReady := l.parent, l.heapNode.isInHeap()
		if n := parent.readyChildren.len(); n > 1 || n == 1 && !isReady || parent.hasOwnTasks() || isReady && parent.activeCount > l.activeCount {
			return true
		}
	}
	return false
}

// charge adds the time that one of l's own tasks has used.
func (l *lane) charge(elapsed time.Duration) {
	seconds := float64(elapsed) / float64(time.Second)
	for l.ownVirtualTime += seconds; l.parent != nil; l = l.parent {
		l.virtualTime += seconds / float64(l.weight)
		if l.heapNode.isInHeap() {
			l.parent.readyChildren.set(&l.heapNode, l.virtualTime)
		}
		if l.pickCount == 1 {
			l.parent.newChildVirtualTime = max(l.parent.newChildVirtualTime, l.virtualTime)
		}
	}
}

// chargeLane charges w's lane since the last call, and must precede any change to w's proc or
// lane. Time counts only while a competitor waits, so a lane that is alone reads no clock.
// Time without a proc counts only where slots are the scarce resource. Requires mu.
func (w *worker) chargeLane() {
	if w.sched.hasLanes {
		w.chargeActiveLane()
	}
}

func (w *worker) chargeActiveLane() {
	s, l := w.sched, w.activeLane
	if w.chargedAt != 0 && (w.proc != nil || s.isPool || l.competesForSlots()) {
		l.charge(max(s.getTime()-w.chargedAt, 0))
	}
	w.chargedAt = 0
	if l != nil && l.hasCompetitor() {
		w.chargedAt = s.getTime()
	}
}

func (l *lane) competesForSlots() bool {
	if l.readyChildren.len() == 0 {
		l = l.parent // No other lane can use l's own slots.
	}
	return l.findFullLane() != nil
}
