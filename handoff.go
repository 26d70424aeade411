package gmp

import (
	"runtime"
	"runtime/trace"
	"slices"
)

// Block runs call, which waits for something other than the CPU: I/O, a lock, a timer.
// Meanwhile another worker may take the calling task's proc, so that queued tasks keep
// the core busy. The task still counts toward the limit.
//
// Block is a hint. Without it the executor notices the wait within about a millisecond.
// With it the hand-off is immediate, and on [New], tasks whose waits are all in Block compute
// at most twice Procs at once. Only a wait in C code needs it, since that looks like computing unless
// the whole process is nearly idle.
//
// Block works at any depth of calls, and may be nested. Outside a task it only calls call.
func Block(call func()) {
	checkFunc(call == nil, "Block")
	w := getCurrentWorker()
	if w == nil || w.isInBlock() {
		call()
		return
	}
	if trace.IsEnabled() {
		_, traceTask := trace.NewTask(w.getInheritedContext(), "gmp.Block") // See beginTrace.
		defer traceTask.End()
	}
	w.enterBlock()
	defer w.exitBlock()
	call()
}

// BlockValue is [Block] for a call that returns a value and an error.
func BlockValue[T any](call func() (T, error)) (value T, err error) {
	checkFunc(call == nil, "BlockValue")
	Block(func() { value, err = call() })
	return value, err
}

// Yield lets waiting tasks go first, if the calling task has been flagged for exceeding
// its time slice. The task keeps its slot under the limit and then starts a new slice.
// Anywhere else Yield returns at once, so it is cheap enough for the inner loop of a
// long computation.
func Yield() {
	if w := getCurrentWorker(); w != nil && w.hasOverrun() {
		w.yieldProc()
	}
}

func (w *worker) isInBlock() bool  { return w.state.Load()&stateBlocked != 0 }
func (w *worker) hasOverrun() bool { return w.state.Load()&(stateOverrun|stateBlocked) == stateOverrun }

// enterBlock marks w's proc as available for a retake, as runtime.entersyscall does.
func (w *worker) enterBlock() {
	w.endStretch()
	w.counts[countHandoffs].Add(1)
	state := w.state.Add(stateBlocked)
	injectYield()
	// armWakeOnBlock sets the flag and then reads the state, so one side sees the other.
	if s := w.sched; !s.isPool && (state&stateProcless != 0 || s.wakeOnBlock.Load()) {
		s.mu.Lock()
		w.endRetake()
		s.isStandbyOn = s.isStandbyOn || s.hasWork() || s.hasProcWaiters()
		s.wakeOnBlock.Store(false)
		s.unlockAndWake()
	}
}

// exitBlock returns once w has a proc. On a pool it continues without one.
func (w *worker) exitBlock() {
	s := w.sched
	for isFirst := true; !w.leaveBlockedState(); isFirst = false {
		w.yieldAt = 0
		s.mu.Lock()
		if s.freeProc(true) {
			w.chargeLane()
			s.assignProc(w, stateInterrupted)
			s.unlockAndWake()
			break
		}
		w.unlockAndWaitForProc(&s.resuming, isFirst)
	}
	s.wakeMonitor()
	w.beginStretch(false)
}

// leaveBlockedState reports false if w has lost its proc and needs one.
func (w *worker) leaveBlockedState() bool {
	for {
		state := w.state.Load()
		if state&stateProcless != 0 && !w.sched.isPool {
			return false
		}
		if w.state.CompareAndSwap(state, state&^(stateBlocked|stateSuspended|stateOverrun)) {
			return true
		}
	}
}

// unlockAndWaitForProc returns once w has been given a proc. With isRevocable, a goroutine that is
// already running may retake it before w runs, which prevents a convoy of short tasks.
func (w *worker) unlockAndWaitForProc(queue *waitQueue, isRevocable bool) {
	s := w.sched
	queue.pushBack(&w.waiter.node)
	w.isRevocable = isRevocable
	if queue == &s.resuming && queue.length == 1 {
		s.interruptWorkers()
	}
	s.unlockAndWake()
	<-w.waiter.wakeup
}

// yieldProc waits until no other task needs w's proc, or for about a time slice.
func (w *worker) yieldProc() {
	s := w.sched
	w.endStretch()
	w.counts[countStretches].Add(1)
	w.state.Or(stateSuspended)
	runtime.Gosched() // Tasks that have a proc may be waiting for the core.
	s.mu.Lock()
	w.observation.tenureAt = 0
	if s.isPool {
		w.state.And(^(stateSuspended | stateOverrun))
		s.unlockAndWake()
	} else {
		w.endRetake()
		w.chargeLane()
		w.state.Store(stateBlocked | stateProcless)
		s.resumeCount = maxResumeCount // Queued tasks go before other tasks that have yielded.
		s.releaseProc(w)
		w.flushRing()
		w.lane.update()
		w.lane.turnCount, w.yieldedAt = 0, s.getTime() // External tasks go before the task's own.
		w.unlockAndWaitForProc(&s.yielding, false)
		w.endSuspension()
	}
	w.beginStretch(false)
}

// searchForProc gives w, which is between tasks, a proc if work is waiting and one is
// available. Requires mu, and may release it meanwhile.
func (w *worker) searchForProc() bool {
	s := w.sched
	for s.hasWork() || s.hasProcWaiters() {
		if s.countIdleProcs() == 0 && s.isLoadSampleDue() {
			s.sampleLoadWithoutLock()
			continue
		}
		if s.freeProc(s.isResumeTurn() || !s.hasWork()) || s.isPool && w.isSearching && s.retakeAnyProc() {
			s.assignProc(w, 0)
			return true
		}
		if w.isSearching {
			s.isStandbyOn = false
			s.wakeOnBlock.Store(false) // wakeSearchers then looks for a task in Block again.
		}
		break
	}
	return false
}

// freeProc reports whether a proc is idle, after retaking one from a blocked task if
// necessary. A resuming task ignores the retake window, because the blocked task may
// be waiting for a lock that it holds. Requires mu.
func (s *scheduler) freeProc(isForResume bool) bool {
	if s.countIdleProcs() > 0 {
		return true
	}
	for w := range s.allOwners {
		if state := w.state.Load(); state&stateBlocked != 0 && s.retake(w, state) && s.countIdleProcs() > 0 {
			return true
		}
	}
	for w := range s.allOwners {
		if state := w.state.Load(); s.isWaiting(w, state) && (s.isPool || isForResume || s.admitsRetake(w)) && s.retake(w, state) {
			s.countRetake(w)
			if s.countIdleProcs() > 0 {
				return true
			}
		}
	}
	return false
}

// isWaiting reports whether w's task is blocked outside Block. Requires mu.
func (s *scheduler) isWaiting(w *worker, state workerState) bool {
	if state&(stateBlocked|stateSuspended) != 0 || w.isSearching {
		return false
	}
	switch w.local.g.readActivity() {
	case activityUnknown:
		return s.unverifiedBudget > 0
	case activityInC:
		return s.unverifiedBudget > 0 && s.isCPUIdle
	case activityWaiting:
		return s.mu.sleeperCount.Load() == 0 // Otherwise it may be waiting for mu.
	case activitySyscall:
		return true
	}
	return false
}

// retakeAnyProc is what makes a pool run its size at once. The Go runtime has scheduled the
// searcher, so a core was available. Requires mu.
func (s *scheduler) retakeAnyProc() bool {
	for w := range s.allOwners {
		for !s.retake(w, w.state.Load()) {
		}
		if s.countIdleProcs() > 0 {
			return true
		}
	}
	return false
}

// retake makes w's proc idle while its task continues, unless w's state has changed.
// Thieves find rings through procs, so w's ring is flushed. Requires mu.
func (s *scheduler) retake(w *worker, expected workerState) bool {
	injectYield()
	if !w.state.CompareAndSwap(expected, expected|stateProcless|stateInterrupted) {
		return false
	}
	if expected&stateBlocked != 0 {
		s.noteBlocking()
	}
	w.chargeLane()
	s.releaseProc(w)
	injectYield()
	if w.ring.len() > 0 {
		w.flushRing()
		w.lane.update()
	}
	return true
}

// countRetake records that w runs without a proc after a wait outside Block. Requires mu.
func (s *scheduler) countRetake(w *worker) {
	if s.isPool {
		return
	}
	s.noteBlocking()
	w.retakenLane = w.activeLane
	w.retakenLane.retakenCount++
	s.retakenCount++
	s.unverifiedBudget--
	s.counts.retakeCount++
}

// endRetake is for a worker that has stopped computing without a proc. Requires mu.
func (w *worker) endRetake() {
	s := w.sched
	if len(s.overrunWorkers) > 0 {
		s.overrunWorkers = slices.DeleteFunc(s.overrunWorkers, func(other *worker) bool { return other == w })
	}
	if w.retakenLane != nil {
		w.retakenLane.retakenCount--
		w.retakenLane = nil
		s.retakenCount--
	}
}
