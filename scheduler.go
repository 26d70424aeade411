package gmp

import (
	"crypto/fips140"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// The scheduler follows the Go runtime's, with three terms:
//
//   - A task is a function (the runtime's G). It holds a slot in its lane, and in each
//     ancestor, from start to end. A lane's limit is its number of slots.
//   - A proc (P) is the right to compute. There are GOMAXPROCS of them by default.
//   - A worker (M) is a goroutine that runs tasks. It needs a slot and a proc to start one.
//
// And these derived ones (see also docs/design.md):
//
//   - A ring is a worker's local run queue. A plain task is a funcTask, which has no header.
//   - A searcher is a worker that has been woken and has no task yet. The standby searcher is
//     woken although no proc is idle, to take the proc of the next task that blocks.
//   - A retake takes a proc from a task that continues without it.
//   - A checkpoint is when a busy worker reads the clock, about every 30 µs.
//
// Waking. Every critical section that adds work or frees capacity ends in unlockAndWake,
// which maintains one invariant: if a task could have a slot, then a worker is searching,
// or else every proc is in use, wakeOnBlock is set and the monitor is due in a millisecond.
// A searcher that finds a task also ends in unlockAndWake, and so wakes the next.

// A proc is the right to compute.
type proc struct {
	owner *worker // Nil while it is idle. Guarded by scheduler.mu.
	// lastOwner is how thieves find rings without the lock. An idle proc's has an empty ring.
	lastOwner atomic.Pointer[worker]
}

// A scheduler is shared by an executor and its lanes.
type scheduler struct {
	// These do not change.
	root       *lane
	isPool     bool
	isInBubble bool
	createdAt  time.Time

	// These are written under mu, and may be read without it.
	procs          atomic.Pointer[[]*proc] // It only grows, as procs are first used.
	wakeOnBlock    atomic.Bool             // Work needs a proc, and no worker is searching.
	isMonitorArmed atomic.Bool             // The monitor runs within its period.
	coreCount      atomic.Int32            // How many tasks can compute at once.
	sampleEpoch    atomic.Uint32
	_              cacheLinePad

	// mu guards the slow path: the fields below, and those so marked in lanes and workers.
	// No user code runs under it. A limiter's lock may be held while acquiring it.
	mu             spinLock
	hasLanes       bool          // NewLane has been called.
	isStandbyOn    bool          // One searcher is woken even if no proc is idle.
	procCount      int           // The target number of procs.
	busyProcCount  int           // It exceeds procCount for a while after that is lowered.
	searchingCount int           // Workers that have been woken and have no task yet.
	callerCount    int           // Calls of Do that have queued and not yet returned.
	resumeCount    int           // Procs given to resuming tasks since a queued task last started.
	progressCount  uint64        // It changes when tasks start or finish, at least once in each tick.
	woken          *waiter       // A stack of waiters to wake after unlocking.
	cachedTime     time.Duration // The clock, if it was read in this critical section.
	idleProcs      []*proc
	idleWorkers    []*worker // The most recently parked is last.
	idleCallers    []*worker // Caller-runs workers for reuse.
	resuming       waitQueue // Tasks that need a proc after Block.
	yielding       waitQueue // Tasks in Yield, which resume when no other work needs the proc.
	grantableLanes list[*lane]
	workers        list[*worker] // Every worker, including caller-runs workers.
	goroutineCount int           // Workers that have their own goroutine.
	followsCores   bool          // procCount follows GOMAXPROCS.
	callerYieldAt  time.Duration // When a caller of Do should next yield.
	counts         schedulerCounts
	monitor
	retakeWindow

	// These need no lock.
	_            cacheLinePad
	samplerCount atomic.Uint32 // Samplers that have had a task in this epoch.
	limitChanged signal        // A limit has changed, or a lane that a helper watches is full.
	exited       signal        // A worker has exited, or the monitor has stopped.
	waiterPool   sync.Pool
	poller       poller
}

// errRetired tells an idle worker to exit.
var errRetired = errors.New("gmp: worker retired")

func newScheduler(root *lane, c *config, isPool bool) *scheduler {
	probeOnce.Do(probeLayout)
	s := &scheduler{root: root, isPool: isPool, createdAt: time.Now(), followsCores: c.procCount == 0}
	s.isInBubble, s.period = isInBubble(s.createdAt), maxMonitorPeriod
	s.procs.Store(new([]*proc))
	s.setProcCount(c.procCount)
	return s
}

// now is never zero.
func (s *scheduler) now() time.Duration { return time.Since(s.createdAt) + 1 }

// getTime reads the clock at most once in a critical section that ends in unlock. Requires mu.
func (s *scheduler) getTime() time.Duration {
	if s.cachedTime == 0 {
		s.cachedTime = s.now()
	}
	return s.cachedTime
}

// checkBubble rejects an external caller whose channels and timers the executor could not use.
func (s *scheduler) checkBubble(g *goroutine) {
	if s.isInBubble || g.mayBeInBubble() {
		s.checkClock()
	}
}

func (s *scheduler) checkClock() {
	if isInBubble(time.Now()) != s.isInBubble {
		panic("gmp: an executor cannot be used both inside and outside a synctest bubble; create it in the bubble that uses it")
	}
}

// findWorker returns the caller's worker, or nil if the caller is external.
func (s *scheduler) findWorker() *worker { return findLocal(getCurrentGoroutine()).findWorker(s) }

// setProcCount sets the target, or refreshes it if it follows GOMAXPROCS. Requires mu.
func (s *scheduler) setProcCount(n int) {
	coreCount := runtime.GOMAXPROCS(0)
	s.procCount = n
	if s.followsCores {
		s.procCount = coreCount
	}
	if coreCount = min(coreCount, s.procCount); int(s.coreCount.Load()) != coreCount {
		s.coreCount.Store(int32(coreCount))
	}
}

// The following methods require mu.

func (s *scheduler) countIdleProcs() int { return max(s.procCount-s.busyProcCount, 0) }

// hasWork reports whether a queued task could have a slot.
func (s *scheduler) hasWork() bool { return s.root.hasTasks() && s.root.countFreeSlots() > 0 }

func (s *scheduler) hasProcWaiters() bool { return s.resuming.length+s.yielding.length > 0 }

// allOwners yields the workers that have a proc.
func (s *scheduler) allOwners(yield func(*worker) bool) {
	for _, p := range *s.procs.Load() {
		if p.owner != nil && !yield(p.owner) {
			return
		}
	}
}

// interruptWorkers sends every worker to the slow path before its next task. One that
// has no proc goes there in any case.
func (s *scheduler) interruptWorkers() {
	for w := range s.allOwners {
		w.state.Or(stateInterrupted)
	}
}

// assignProc gives w an idle proc, and sets its state.
func (s *scheduler) assignProc(w *worker, state workerState) {
	if len(s.idleProcs) == 0 {
		s.idleProcs = append(s.idleProcs, new(proc))
		s.procs.Store(new(append(*s.procs.Load(), s.idleProcs[0])))
	}
	p := popLast(&s.idleProcs)
	w.proc, p.owner = p, w
	s.busyProcCount++
	if p.lastOwner.Load() != w {
		p.lastOwner.Store(w)
	}
	if w.state.Load() != state {
		w.state.Store(state)
	}
}

// releaseProc requires that w's ring is empty, or about to be flushed.
func (s *scheduler) releaseProc(w *worker) {
	p := w.proc
	if p == nil {
		return
	}
	w.proc, p.owner = nil, nil
	if s.isOverrunTurn() {
		p.owner = popLast(&s.overrunWorkers)
		p.owner.proc = p
		p.lastOwner.Store(p.owner)
		p.owner.state.And(^stateProcless)
		return
	}
	s.idleProcs = append(s.idleProcs, p)
	if s.busyProcCount--; s.busyProcCount >= s.procCount {
		s.wakeOnBlock.Store(false) // p was surplus, so wakeSearchers must count the tasks in Block again.
	}
}

// wake removes a waiter from its queue, and has unlock wake it.
func (s *scheduler) wake(w *waiter, err error) {
	w.node.unlink()
	w.err, w.nextWoken, s.woken = err, s.woken, w
}

// unlockAndWake hands idle procs and free slots to waiters, and then compares demand with supply.
func (s *scheduler) unlockAndWake() {
	s.dispatch()
	s.unlock()
}

// dispatch is unlockAndWake up to the unlock.
func (s *scheduler) dispatch() {
	if s.grantableLanes.length > 0 {
		s.grantSlots()
	}
	if s.hasProcWaiters() || s.callerCount > 0 {
		s.grantProcs()
	}
	if s.root.hasTasks() || s.hasProcWaiters() {
		s.wakeSearchers()
	}
	s.scheduleMonitor(s.period)
}

// maxResumeCount is how many resuming tasks in a row may precede a queued task.
const maxResumeCount = 4

// isOverrunTurn reports whether a task that lost its proc to a resuming task gets the next one. If a new
// task took it, long tasks could use up the budget, and the next resuming task would wait for one to finish.
func (s *scheduler) isOverrunTurn() bool {
	n := len(s.overrunWorkers)
	return n > 0 && s.resuming.length == 0 && s.getTime()-s.overrunWorkers[n-1].observation.tenureAt < endlessTaskTime
}

func (s *scheduler) isResumeTurn() bool {
	return s.resuming.length > 0 && (s.resumeCount < maxResumeCount || !s.hasWork())
}

// mustReleaseProc reports whether a worker that is between tasks must give up its proc.
func (s *scheduler) mustReleaseProc() bool {
	return s.busyProcCount > s.procCount || s.isResumeTurn() || s.isOverrunTurn()
}

// grantProcs gives idle procs to the goroutines that need no worker.
func (s *scheduler) grantProcs() {
	for s.countIdleProcs() > 0 || s.isPool {
		switch {
		case s.isResumeTurn():
			s.resumeCount++
			s.resume(s.resuming.front.value)
		case s.hasWork():
			if s.callerCount == 0 || !s.startQueuedCaller() {
				return
			}
		case s.yielding.length > 0:
			s.resume(s.yielding.front.value)
		default:
			return
		}
	}
}

func (s *scheduler) resume(waiter *waiter) {
	// The lane may have changed while the task had no proc to be interrupted through.
	w, state := waiter.worker, stateInterrupted|stateSuspended
	w.chargeLane()
	if w.isRevocable {
		state |= stateBlocked
	}
	s.assignProc(w, state)
	s.wake(waiter, nil)
}

// wakeSearchers wakes one worker for each batch of queued tasks, up to one for each idle
// proc. With no idle proc, the standby searcher stays runnable, so that the Go runtime
// schedules it as soon as a task blocks.
func (s *scheduler) wakeSearchers() {
	supply := s.countIdleProcs()
	if s.searchingCount >= max(supply, 1) {
		return
	}
	demand := max(min(s.root.countBatches(), s.root.countFreeSlots()), min(s.resuming.length+s.yielding.length, 1))
	if demand == 0 {
		return
	}
	if supply == 0 {
		if !s.isStandbyOn && !s.isPool && !s.armWakeOnBlock() {
			s.scheduleMonitor(minMonitorPeriod)
			return
		}
		supply = 1
	}
	for s.searchingCount < min(demand, supply) {
		w := s.takeIdleWorker()
		w.isSearching = true
		s.searchingCount++
		s.wake(&w.waiter, nil)
	}
}

// armWakeOnBlock sets wakeOnBlock, and reports whether a task entered Block too early to see it.
func (s *scheduler) armWakeOnBlock() bool {
	if s.wakeOnBlock.Load() {
		return false
	}
	s.wakeOnBlock.Store(true)
	injectYield()
	if s.countBlockedOwners() <= s.busyProcCount-s.procCount {
		return false
	}
	s.wakeOnBlock.Store(false)
	return true
}

func (s *scheduler) countBlockedOwners() (count int) {
	for w := range s.allOwners {
		if w.isInBlock() {
			count++
		}
	}
	return count
}

// takeIdleWorker returns a parked worker, or a new one that unlock starts.
func (s *scheduler) takeIdleWorker() *worker {
	if len(s.idleWorkers) > 0 {
		return popLast(&s.idleWorkers)
	}
	s.goroutineCount++
	w := s.newWorker()
	w.needsGoroutine = true
	return w
}

// unlock wakes the waiters in reverse order. The first one is readied last, so it runs next on this core.
func (s *scheduler) unlock() {
	woken := s.woken
	s.woken, s.cachedTime = nil, 0
	s.mu.Unlock()
	for woken != nil {
		next := woken.nextWoken // The waiter may be reused as soon as it is awake.
		woken.nextWoken = nil
		injectYield()
		if w := woken.worker; w != nil && w.needsGoroutine {
			w.needsGoroutine = false
			w.spawn()
		} else {
			woken.wakeup <- struct{}{}
		}
		woken = next
	}
}

// spawn starts a goroutine for w. A goroutine inherits its creator's exemption from FIPS 140
// enforcement, which unrelated tasks must not get, but a timer's goroutine has none.
func (w *worker) spawn() {
	if fips140.Enabled() && !fips140.Enforced() {
		time.AfterFunc(0, w.main)
	} else {
		go w.main()
	}
}

func (s *scheduler) getWaiter() *waiter {
	if w, ok := s.waiterPool.Get().(*waiter); ok {
		return w
	}
	return new(waiter).init()
}

func (s *scheduler) putWaiter(w *waiter) {
	w.worker, w.task, w.lane = nil, nil, nil
	s.waiterPool.Put(w)
}

// cancelWait is for a goroutine that stopped waiting without receiving a wakeup. It reports
// whether it removed the waiter from its queue; otherwise it consumes the pending wakeup.
func (s *scheduler) cancelWait(w *waiter, l *lane) bool {
	s.mu.Lock()
	wasQueued := w.node.isLinked()
	w.node.unlink()
	l.update()
	s.unlockAndWake()
	if !wasQueued {
		<-w.wakeup
	}
	return wasQueued
}
