package gmp

import (
	"context"
	"runtime"
	"runtime/trace"
	"sync/atomic"
	"time"
)

// A workerState is a set of flags. It is zero while a worker may go from task to task
// without the lock.
type workerState = uint32

const (
	stateBlocked   workerState = 1 << iota // In Block, so its proc may be retaken.
	stateProcless                          // Its proc has been retaken, or it never had one.
	stateSuspended                         // It has a proc, but is being woken or has yielded its core.
	stateOverrun                           // Its task has exceeded the time slice.
	stateMustLock                          // It must take the slow path before its next task.
	statePreempted                         // A loop or a stream must end its chunk.

	stateInterrupted = stateMustLock | statePreempted
)

const (
	// A worker reads the clock at checkpoints about batchDuration apart, and takes as
	// many tasks from a global queue at once as it runs in that time.
	batchDuration = 30 * time.Microsecond
	maxBatchSize  = ringSize - ringSize/4
	// Tasks are short, under about a microsecond, if this many fit in a batch.
	shortBatchSize = 32

	// A worker with a backlog never blocks, so the runtime would run timers and other
	// goroutines on its core only at a preemption, every 10 to 20 ms. So it yields once
	// for each quantum.
	defaultQuantum = 250 * time.Microsecond
	maxQuantum     = 5 * time.Millisecond
	// With one worker for each core, no idle core runs the timers, and a yield wakes no
	// thread. A yield takes a lock that all cores share, so the quantum is this for each.
	quantumPerCore = 20 * time.Microsecond
	// Parking polls the network too, so a worker forces a poll only this long after it parked.
	pollDelay = 2 * time.Millisecond

	// While a worker has tasks that tasks submitted, external tasks and other lanes get one
	// turn in globalTurnInterval, and the oldest task in its ring one in oldestTurnInterval.
	// These are guesses: smaller values widen a recursion, and larger ones add latency.
	globalTurnInterval = 8
	oldestTurnInterval = 15
)

// The indexes of worker.counts.
const (
	countCompleted = iota // Tasks that it took from a queue.
	countNested           // Tasks that it ran inside another task.
	countSubmitted        // Tasks that it submitted without the lock.
	countFailed
	countHandoffs
	countStretches // Changes of running code that no other count shows.
	countKinds
)

// A worker runs tasks, on its own goroutine or, as a caller-runs worker, on that of a caller of Do.
type worker struct {
	sched    *scheduler
	isCaller bool
	state    atomic.Uint32
	ring     runq
	ringLane atomic.Pointer[lane] // The lane of the tasks in ring, for thieves.
	counts   [countKinds]atomic.Uint64
	timer    stretchTimer

	// scheduler.mu guards these. Another goroutine writes them only while the worker is
	// parked, so the worker reads them without the lock.
	local      *goroutineLocal
	lane       *lane   // It has a slot here and in each ancestor, and its ring has this lane's tasks.
	extraLanes []*lane // The other lanes in which it has a slot, for nested tasks.
	activeLane *lane   // The lane of the innermost task.
	localLane  *lane   // lane, if tasks that it submits there go to the ring.
	// hasSerialBatch says that the ring has only a batch that must run in order, for a limit of 1.
	hasSerialBatch bool
	needsFrame     bool // A funcTask must be timed or dropped.
	quantum        time.Duration

	// scheduler.mu guards these.
	proc           *proc
	waiter         waiter
	registryNode   node[*worker]
	isRevocable    bool          // See unlockAndWaitForProc.
	yieldedAt      time.Duration // When it last gave up its proc in Yield.
	isSearching    bool
	needsGoroutine bool
	retakenLane    *lane // The lane whose retakenCount includes it.
	chargedAt      time.Duration
	idleSince      time.Duration // When the monitor first saw it idle.
	countedLane    *lane         // The lane that unflushed counts belong to.
	flushedCounts  [countKinds]uint64
	observation    observation

	// Only the worker's goroutine uses these.
	outer            *worker // See goroutineLocal.workers.
	next             task    // The successor of the task that has just finished. Thieves cannot take it.
	frame            frame
	frameCount       uint64
	nestingDepth     int
	labelContext     labelContext
	sampler          sampler
	isVacant         bool // Its slot counts as free, because it is between tasks.
	isInPlainTask    bool
	isClaimed        bool // Its next task was claimed under the lock.
	hasOpenRegion    bool
	hasCompetingLane bool // Lanes were competing at its last slow path.
	mustYield        bool

	countdown                      int // Tasks until the next checkpoint.
	batchSize, lastBatchSize       int
	turnCount                      uint
	checkpointCount                uint64        // countCompleted at the last checkpoint.
	checkpointAt                   time.Duration // Zero if it has parked since.
	yieldAt, pollAt                time.Duration
	coalesceSkips, coalescePenalty int
	_                              cacheLinePad
}

// newWorker requires mu.
func (s *scheduler) newWorker() *worker {
	w := &worker{sched: s, batchSize: 1, quantum: defaultQuantum}
	w.waiter.init().worker, w.registryNode.value = w, w
	s.workers.pushBack(&w.registryNode)
	return w
}

// main is the worker's goroutine. If a task calls Goexit or leaves a trace region
// open, the worker continues on a new one.
func (w *worker) main() {
	s, local, isRetired := w.sched, getLocal(), false
	w.bindGoroutine(local, w)
	defer func() {
		if value := recover(); value != nil {
			panic(value) // It is a fault in the scheduler: tasks' panics are recovered earlier.
		}
		local.workers.store(nil)
		local.current.store(nil)
		if !isRetired {
			w.spawn()
			return
		}
		s.mu.Lock()
		s.goroutineCount--
		s.mu.Unlock()
		s.exited.notify()
	}()
	w.hasOpenRegion = false
	w.setLabels(nil)
	for !isRetired && !w.hasOpenRegion {
		isRetired = w.runTasks()
	}
}

// runTasks is the scheduling loop. It returns false after a funcTask panics, or to end a trace region.
func (w *worker) runTasks() (isRetired bool) {
	defer w.recoverPlainTask()
	for {
		var t task
		if w.countdown--; w.countdown >= 0 && w.state.Load() == 0 && !w.isVacant {
			t = w.popLocal()
		}
		for t == nil {
			if w.hasOpenRegion {
				return false
			}
			if t = w.findTask(); t != nil {
				break
			}
			// Parking in this frame keeps the stack shallow, which measurably shortens a round trip.
			<-w.waiter.wakeup
			if w.waiter.err != nil {
				return true
			}
			if t = w.waiter.task; t != nil {
				w.waiter.task = nil
				w.endSuspension()
			}
		}
		if fn, isPlain := t.(funcTask); isPlain && !w.needsFrame {
			if trace.IsEnabled() && !w.hasOpenRegion {
				// The tasks up to the next checkpoint share a region, which costs more than a short task.
				trace.StartRegion(context.Background(), "gmp.task")
				w.hasOpenRegion = true
			}
			w.isInPlainTask = true
			fn()
			w.finishPlainTask()
		} else if w.isClaimed || isPlain || w.lane.claimEntry(t) != nil {
			w.isClaimed = false
			w.runTask(addHeader(w.lane, t), false)
		}
	}
}

func (w *worker) finishPlainTask() {
	w.isInPlainTask = false
	w.counts[countCompleted].Add(1)
	if w.local.g.mayHaveLabels() {
		w.setLabels(nil)
	}
}

// recoverPlainTask does for a funcTask what runInFrame does, with one defer for all of them.
func (w *worker) recoverPlainTask() {
	if !w.isInPlainTask {
		return
	}
	defer w.finishPlainTask()
	if value := recover(); value != nil {
		w.counts[countFailed].Add(1)
		_ = reportPanic(w.lane, value) // No one waits for a funcTask.
	}
}

func (w *worker) popLocal() task {
	if t := w.next; t != nil {
		w.next = nil
		return t
	}
	return w.ring.popNewest()
}

// pushLocal queues an accepted task of w.lane. The caller is w's goroutine.
func (w *worker) pushLocal(t task) {
	if w.state.Load()&stateProcless == 0 && w.ring.push(t) {
		w.announceLocalTasks()
		return
	}
	s, l := w.sched, w.lane
	s.mu.Lock()
	if w.proc != nil {
		// The newest half moves, because the oldest task could otherwise circulate forever.
		for i, end := w.ring.claimNewest(ringSize / 2); i < end; i++ {
			l.pushSpilled(w.ring.takeCell(i))
		}
		s.counts.overflowCount++
	} else if s.countIdleProcs() > 0 && !w.isInBlock() {
		w.endRetake()
		s.assignProc(w, stateInterrupted)
	}
	l.pushSpilled(t)
	l.update()
	s.unlockAndWake()
}

// announceLocalTasks follows a publish to w's ring, and completes both lock-free handshakes.
// A retaker sets stateProcless and then flushes the ring. A thief clears hasLocalTasks and then
// scans the rings. So either they see the tasks, or w sees their write. See models/wake.pml.
func (w *worker) announceLocalTasks() {
	injectYield()
	if w.state.Load()&stateProcless == 0 && w.lane.hasLocalTasks.Load() {
		return
	}
	w.sched.mu.Lock()
	if w.proc == nil {
		w.flushRing()
	} else {
		w.lane.hasLocalTasks.Store(true)
	}
	w.lane.update()
	w.sched.unlockAndWake()
}

// flushRing moves the tasks in w's ring to its lane, in the order that w would have run
// them. Any goroutine may call it. Requires mu.
func (w *worker) flushRing() {
	for state := w.ring.load(); state.len() > 0; state = w.ring.load() {
		if w.ring.beginSteal(state, state.len()) {
			for i := range state.len() {
				if w.hasSerialBatch {
					w.lane.pushFront(w.ring.takeCell(state.head() + i))
				} else {
					w.lane.pushSpilled(w.ring.takeCell(state.tail() - 1 - i))
				}
			}
			w.ring.endSteal()
		} else if state.stealing() > 0 {
			runtime.Gosched() // The thief needs no lock to finish.
		}
	}
}

// findTask returns w's next task. If it returns nil, w is on the idle list and must park.
func (w *worker) findTask() (t task) {
	state := w.state.Load()
	isCheckpoint := w.lane != nil && (w.countdown < 0 || state != 0 || w.hasCompetingLane)
	if isCheckpoint {
		w.runCheckpoint(state)
	}
	if isCheckpoint && state == 0 && !w.isVacant && w.next == nil && !w.sched.root.hasBacklog.Load() {
		t = w.popRing()
	}
	if t == nil {
		t = w.lockAndFindTask(isCheckpoint)
	}
	if t != nil && w.mustYield {
		w.yieldCore()
	}
	return t
}

// runCheckpoint updates the estimate of the tasks' duration, and decides whether to yield.
func (w *worker) runCheckpoint(state workerState) {
	s := w.sched
	now, count := s.now(), w.counts[countCompleted].Load()
	if w.checkpointAt != 0 && count > w.checkpointCount {
		w.batchSize = min(s.estimateBatchSize(w.batchSize, int(count-w.checkpointCount), now-w.checkpointAt), maxBatchSize)
	}
	if w.checkpointAt == 0 || w.yieldAt == 0 || state&stateProcless != 0 { // It has been off its core.
		w.yieldAt, w.pollAt = now+w.quantum, now+pollDelay
	}
	w.turnCount++
	w.mustYield = now > w.yieldAt
	w.checkpointAt, w.checkpointCount, w.countdown = now, count, w.batchSize-1
}

// estimateBatchSize returns how many tasks run in batchDuration, given that count took
// elapsed. The size at most doubles, since a few short tasks prove little.
func (s *scheduler) estimateBatchSize(previous, count int, elapsed time.Duration) int {
	if s.isInBubble { // Computing takes no time there.
		return 1
	}
	return int(max(min(batchDuration*time.Duration(count)/max(elapsed, 1), 2*time.Duration(previous)), 1))
}

// yieldCore lets the runtime run timers, the network poller and other goroutines. Beside
// goroutines that never yield, w would get a fortieth of its core, so the longer it was
// descheduled, the longer its next quantum.
func (w *worker) yieldCore() {
	s := w.sched
	w.state.Or(stateSuspended)
	before := s.now()
	if s.isInBubble || before < w.pollAt || !s.poller.poll(before) {
		runtime.Gosched()
	}
	w.endSuspension()
	now := s.now()
	if w.checkpointAt != 0 {
		w.checkpointAt += now - before
	}
	w.mustYield, w.yieldAt = false, now+min(max((now-before)/2, w.quantum), maxQuantum)
}

func (w *worker) endSuspension() {
	w.state.And(^stateSuspended)
	w.sched.wakeMonitor()
}

func (w *worker) popRing() task {
	if w.turnCount%oldestTurnInterval == 0 && !w.hasSerialBatch {
		return w.ring.popOldest()
	}
	return w.ring.popNewest()
}

// lockAfterCoalescing delays a worker that runs short tasks faster than they are
// submitted, so that it takes them in batches. It backs off while that gains nothing.
func (w *worker) lockAfterCoalescing() {
	shouldDelay := w.batchSize >= shortBatchSize && w.lastBatchSize > 1 && w.lastBatchSize < w.batchSize && w.ring.len() == 0
	if shouldDelay && w.coalesceSkips > 0 {
		w.coalesceSkips--
		shouldDelay = false
	}
	if !shouldDelay {
		w.sched.mu.Lock()
		return
	}
	spin(12000) // About 4 µs.
	w.sched.mu.Lock()
	w.coalescePenalty = min(2*w.coalescePenalty+1, 255)
	if w.lane.queue.length >= shortBatchSize/2 {
		w.coalescePenalty = 0
	}
	w.coalesceSkips = w.coalescePenalty
}

// lockAndFindTask is the slow path.
func (w *worker) lockAndFindTask(isCheckpoint bool) task {
	s := w.sched
	w.lockAfterCoalescing()
	if isCheckpoint {
		s.cachedTime, w.lane.batchSize = w.checkpointAt, w.batchSize
	}
	previous := w.lane
	if previous != nil {
		w.syncWithScheduler()
	}
	for attempt := 0; w.acquireSlotAndProc(); attempt++ {
		l := w.lane
		t := w.popTask()
		if t == nil && l.hasLocalTasks.Load() {
			t = w.stealWithoutLock(attempt)
		}
		if caller, isCaller := t.(*queuedCaller); isCaller && !caller.isClaimed() {
			w.unbindLane()
			s.releaseProc(w)
			s.startCaller(caller)
			break
		}
		if t != nil && t.getHeader() != nil {
			// A waiter that sees w's slot in use must also see that its task has started.
			if w.isClaimed = l.claimEntry(t) != nil; !w.isClaimed {
				t = nil
			}
		}
		l.update()
		if t != nil {
			w.stopSearching()
			w.prepareToRun()
			s.unlockAndWake()
			return t
		}
	}
	w.unlockAndPark(previous)
	return nil
}

// syncWithScheduler brings the shared state up to date after w has run tasks. Requires mu.
func (w *worker) syncWithScheduler() {
	w.sched.progressCount++
	w.setVacant(false)
	w.endRetake()
	w.chargeLane()
	if w.state.Load()&^stateProcless != 0 {
		w.state.And(stateProcless)
	}
	if w.next != nil { // At the back of the queue, a busy key delays no other task for long.
		w.lane.push(w.popLocal())
	}
}

// prepareToRun precedes the unlock before a task that w has a slot for. Requires mu.
func (w *worker) prepareToRun() {
	s, l := w.sched, w.lane
	s.progressCount++
	s.resumeCount = 0
	s.isStandbyOn = s.blockingTicks > 0
	w.needsFrame = l.slowTaskHandler != nil || l.getPhase() >= phaseAborted
	w.quantum = defaultQuantum
	if w.batchSize < shortBatchSize && s.root.activeCount == s.procCount && s.searchingCount == 0 {
		w.quantum = min(quantumPerCore*time.Duration(s.procCount), defaultQuantum)
	}
	w.chargeLane()
	w.hasCompetingLane = w.chargedAt != 0
}

// acquireSlotAndProc binds w to the lane whose task runs next. It reports false if there
// is none, or if w has no proc for it. Requires mu, and may release it meanwhile.
func (w *worker) acquireSlotAndProc() bool {
	s := w.sched
	if l := w.lane; l != nil && (w.proc == nil || s.mustReleaseProc() || !w.canKeepSlot()) {
		w.unbindLane()
	}
	if w.lane != nil {
		return true
	}
	if s.grantableLanes.length > 0 {
		s.grantSlots()
	}
	if w.proc == nil && !w.searchForProc() || s.mustReleaseProc() || !s.hasWork() {
		return false
	}
	l := s.root
	if s.hasLanes {
		l = l.findNextLane()
		l.beginTurn()
	}
	w.bindLane(l)
	if w.hasCompetingLane || l.parent != nil {
		w.batchSize, w.countdown = l.batchSize, min(w.countdown, l.batchSize-1)
	}
	return true
}

// canKeepSlot reports whether w may take another task of its lane without a new pick. Requires mu.
func (w *worker) canKeepSlot() bool {
	l := w.lane
	for a := l; a != nil; a = a.parent {
		if a.countFreeSlots() < 0 || a.slotWaiters.length > 0 {
			return false
		}
	}
	return !l.hasCompetitor() && (w.ring.len() > 0 || l.hasOwnTasks())
}

// bindLane gives w a slot in l and in each ancestor. Requires mu.
func (w *worker) bindLane(l *lane) {
	w.lane, w.hasSerialBatch = l, false
	w.setActiveLane(l)
	if w.ringLane.Load() != l {
		w.ringLane.Store(l)
	}
	l.workerCount++
	l.addActive(1)
}

// setActiveLane requires mu.
func (w *worker) setActiveLane(l *lane) {
	w.activeLane, w.localLane, w.chargedAt = l, nil, 0
	if l == w.lane && !w.hasSerialBatch {
		w.localLane = l
	}
	if w.countedLane != l {
		w.flushCounts()
		w.countedLane = l
	}
}

// unbindLane frees w's slots, and returns the tasks in its ring to their lane. Requires mu.
func (w *worker) unbindLane() {
	l := w.lane
	if w.ring.len() > 0 {
		w.flushRing()
	}
	w.lane, w.activeLane, w.localLane, w.chargedAt = nil, nil, nil, 0
	if l.workerCount--; l.workerCount == 0 {
		setFlag(&l.hasLocalTasks, false)
	}
	l.addActive(-1)
	l.update()
}

// popTask returns a task from w's ring or from its lane's global queues. With the ring
// empty, it also moves a batch there. Requires mu.
func (w *worker) popTask() task {
	l := w.lane
	if w.ring.len() > 0 && (w.turnCount%globalTurnInterval != 0 || !l.hasGlobalTasks() || w.hasSerialBatch) {
		if t := w.popRing(); t != nil {
			return t
		}
	}
	// A worker's ring has already had the other turns.
	hasRingTasks := w.ring.len() > 0
	t, source := l.popGlobal(hasRingTasks && w.turnCount/globalTurnInterval%2 == 0)
	isSerial := source == &l.queue && l.isSerial()
	count := 0
	if source != nil && !l.isExact() && (!isSerial || !hasRingTasks) {
		count = min(w.batchSize-1, source.length, int(w.ring.load().free()))
	}
	for i := 0; i < count && w.sched.callerCount > 0; i++ {
		if _, isCaller := (*source.at(i)).(*queuedCaller); isCaller {
			count = i
		}
	}
	w.hasSerialBatch, w.localLane = isSerial && count > 0, l
	if w.hasSerialBatch {
		w.localLane = nil
	}
	w.lastBatchSize = count + 1
	if count > 0 {
		w.ring.pushBatch(source, uint(count))
		l.countPopped(count)
		setFlag(&l.hasLocalTasks, true)
		if w.checkpointAt != 0 {
			w.countdown = count
		}
	}
	return t
}

func (w *worker) stopSearching() {
	if w.isSearching {
		w.isSearching = false
		w.sched.searchingCount--
	}
}

// setVacant marks w's slot as free for the purposes of capacity and statistics. Only
// syncWithScheduler, or a thief, clears the mark, and both hold mu.
func (w *worker) setVacant(isVacant bool) {
	if w.isVacant == isVacant {
		return
	}
	w.isVacant = isVacant
	if isVacant {
		w.lane.addCount(vacantCounter, 1)
	} else {
		w.lane.addCount(vacantCounter, -1)
	}
}

// unlockAndPark releases w's proc and puts it on the idle list. w has no slot. previous is the lane
// of its last task, or nil if it has run none since it was woken.
func (w *worker) unlockAndPark(previous *lane) {
	s := w.sched
	w.stopSearching()
	s.releaseProc(w)
	// The first tasks after a wakeup are not timed, so that a round trip reads no clock.
	w.checkpointAt, w.countdown, w.lastBatchSize = 0, max(w.countdown, 2), 0
	w.hasCompetingLane, w.mustYield = false, false
	// As its own standby searcher, w would run before the goroutine that it has just woken.
	s.dispatch()
	s.addIdle(&s.idleWorkers, w)
	shouldSpin := previous != nil && s.busyProcCount > 0 && s.countIdleProcs() > 0
	s.unlock()
	if shouldSpin {
		previous.spinBeforeParking(func() bool { return len(w.waiter.wakeup) > 0 })
	}
}

// spinBeforeParking is for a goroutine that another task of l may wake soon. A parked one takes
// tens of microseconds to get an idle core, which work that forks and joins would pay in every
// round. Very short tasks are faster if they stay on one core.
func (l *lane) spinBeforeParking(isWoken func() bool) {
	const minRunTime, maxSpinTime = 3 * time.Microsecond, 100 * time.Microsecond
	s := l.sched
	if l.getMeanRunTime() < minRunTime || s.coreCount.Load() < 2 || s.isInBubble {
		return
	}
	for deadline := s.now() + maxSpinTime; !isWoken() && s.now() < deadline; {
		runtime.Gosched() // Any other goroutine needs the core more.
		for i := 0; i < 16 && !isWoken(); i++ {
			spin(512)
		}
	}
}

// addIdle requires mu.
func (s *scheduler) addIdle(idle *[]*worker, w *worker) {
	w.idleSince = 0
	if s.root.getPhase() == phaseClosed {
		s.retire(w)
	} else {
		*idle = append(*idle, w)
	}
}

// retire removes an idle worker, which is in no idle list. Requires mu.
func (s *scheduler) retire(w *worker) {
	w.flushCounts()
	w.registryNode.unlink()
	if !w.isCaller {
		s.wake(&w.waiter, errRetired)
	}
}
