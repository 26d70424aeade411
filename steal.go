package gmp

import (
	"math/rand/v2"
	"runtime"
)

// stealWithoutLock takes half of the ring of another worker in w's lane, with the lock
// released meanwhile. If every ring is empty, it clears the lane's hasLocalTasks.
// attempt is how many times w has failed to find a task in this search.
func (w *worker) stealWithoutLock(attempt int) task {
	s, l := w.sched, w.lane
	if l.workerCount == 1 {
		l.hasLocalTasks.Store(false)
		return nil
	}
	w.setVacant(true)
	// As a searcher, w keeps other workers from being woken for the same tasks.
	if !w.isSearching {
		w.isSearching = true
		s.searchingCount++
	}
	l.update()
	s.unlockAndWake()
	if attempt%4 == 3 {
		runtime.Gosched() // The victims run their tasks before w can take them.
	}
	t := w.stealOnce()
	sawTasks := w.ring.len() > 0
	if !sawTasks {
		// See announceLocalTasks.
		l.hasLocalTasks.Store(false)
		injectYield()
		for range w.allVictims {
			sawTasks = true
			break
		}
	}
	s.mu.Lock()
	if sawTasks {
		setFlag(&l.hasLocalTasks, true)
	}
	if t != nil {
		s.counts.stealCount++
	}
	if w.state.Load()&(stateProcless|stateMustLock) != 0 && t != nil { // w may no longer start a task.
		l.pushSpilled(t)
		t = nil
	}
	w.syncWithScheduler()
	return t
}

// allVictims yields the other workers of w's lane whose ring has a task, starting at a random proc.
func (w *worker) allVictims(yield func(*worker, ringState) bool) {
	procs := *w.sched.procs.Load()
	offset := rand.IntN(len(procs))
	for i := range procs {
		victim := procs[(offset+i)%len(procs)].lastOwner.Load()
		if victim == nil || victim == w {
			continue
		}
		// ringLane changes only while the ring is empty, which would make stealInto fail.
		if state := victim.ring.load(); state.len() > 0 && victim.ringLane.Load() == w.lane && !yield(victim, state) {
			return
		}
	}
}

func (w *worker) stealOnce() task {
	for victim, state := range w.allVictims {
		if state.len() == 1 && !victim.isInBlock() {
			spin(4000) // About 1.5 µs. The victim is probably about to run its only task.
		}
		if t := victim.ring.stealInto(&w.ring, state); t != nil {
			return t
		}
	}
	return nil
}
