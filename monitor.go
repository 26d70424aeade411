package gmp

import (
	"log/slog"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// The monitor ticks every minMonitorPeriod while work needs a proc. The runtime's timers
	// are no finer than that on an idle core.
	minMonitorPeriod = time.Millisecond
	maxMonitorPeriod = 10 * time.Millisecond
	// scanTimePerWorker spaces out the scans of a large pool, to about 1% of one core.
	scanTimePerWorker = 2 * time.Microsecond
	// standbyTickCount is for how many ticks a retake keeps the standby searcher on. It is off
	// for tasks that only compute, where it would cost about 10% of throughput.
	standbyTickCount = 100
	// A task that has computed for this long may never end, or may spin for a queued task.
	endlessTaskTime = 3 * time.Second

	never = time.Duration(math.MaxInt64)
)

// The monitor is the counterpart of the runtime's sysmon. It flags slow tasks, turns the
// standby searcher on, and retires idle workers. It is a timer's function, and sets no
// timer while nothing can change, so an idle executor has no goroutine and a synctest
// bubble can skip a month or report a deadlock. scheduler.mu guards it.
type monitor struct {
	timer             *time.Timer
	period            time.Duration // The shortest time slice of any lane, within the bounds above.
	timerDelay        time.Duration // What the timer was last set to, or zero if it has fired or stopped.
	blockingTicks     int
	overrunWorkers    []*worker // Tasks that compute without a proc after exceeding their time slice.
	seenProgressCount uint64
	progressAt        time.Duration // When progressCount last changed.
	scannedAt         time.Duration
	epochEndsAt       time.Duration
}

// An observation times a worker by how long its counts stay the same, which spares it
// a clock reading for each task. A tenure lasts while a task keeps its proc, whatever it
// runs inside its waits. A stretch is the part of a tenure in one task's own code.
type observation struct {
	tenure, stretch     uint64
	tenureAt, stretchAt time.Duration
	slowTask            uint64 // One more than countCompleted when a slow task was last counted.
}

func (s *scheduler) noteBlocking() { s.isStandbyOn, s.blockingTicks = true, standbyTickCount }

func (s *scheduler) isStalled(now time.Duration) bool {
	return s.progressCount == s.seenProgressCount && now-s.progressAt >= stallTimeout
}

// scheduleMonitor makes the monitor run within delay. Requires mu.
func (s *scheduler) scheduleMonitor(delay time.Duration) {
	if s.timerDelay == 0 || s.timerDelay > delay {
		s.resetMonitor(delay)
	}
}

func (s *scheduler) resetMonitor(delay time.Duration) {
	if s.root.getPhase() == phaseClosed {
		return
	}
	s.timerDelay = delay
	if s.timer == nil {
		s.timer = time.AfterFunc(delay, s.runMonitor)
	} else {
		s.timer.Reset(delay)
	}
	setFlag(&s.isMonitorArmed, delay <= s.period)
}

// wakeMonitor follows a change that a worker has made without the lock. The monitor clears
// isMonitorArmed before it scans the workers, so one side sees the other.
func (s *scheduler) wakeMonitor() {
	if !s.isMonitorArmed.Load() {
		s.mu.Lock()
		s.unlockAndWake()
	}
}

// stopMonitor requires mu. If the timer has fired, runMonitor notifies exited.
func (s *scheduler) stopMonitor() {
	if s.timer != nil && s.timer.Stop() {
		s.timerDelay = 0
	}
}

func (s *scheduler) runMonitor() {
	s.mu.Lock()
	s.timerDelay = 0
	s.isMonitorArmed.Store(false)
	now := s.getTime()
	s.setProcCount(s.procCount)
	s.blockingTicks, s.unverifiedBudget = max(s.blockingTicks-1, 0), 0
	s.sawSlowSyscall = s.sawSlowSyscall && s.retakenCount > 0

	dueAt := min(s.checkOwners(now), s.scanWorkers(now), s.retireIdle(&s.idleWorkers, now), s.retireIdle(&s.idleCallers, now))
	if s.progressCount != s.seenProgressCount {
		s.seenProgressCount, s.progressAt = s.progressCount, now
	}
	dueAt = min(dueAt, s.adjustDefaultLimit(now))
	isIdle := s.busyProcCount == 0
	if now >= s.epochEndsAt || dueAt-now > s.period {
		s.beginSampleEpoch(now)
	}
	// dispatch must not set the timer for the next period, which only activity does.
	s.timerDelay = s.period
	s.dispatch()
	if s.timerDelay < s.period || s.searchingCount > 0 || s.woken != nil || s.hasWork() || s.hasProcWaiters() {
		dueAt = min(dueAt, now+s.timerDelay)
	}
	s.timerDelay = 0
	if dueAt != never {
		s.resetMonitor(max(dueAt-now, minMonitorPeriod))
	}
	s.unlock()
	s.exited.notify()
	if isIdle {
		s.poller.close()
	}
}

// checkOwners scans the workers that have a proc, and returns when it next needs to.
func (s *scheduler) checkOwners(now time.Duration) (dueAt time.Duration) {
	for waiter := range s.yielding.all {
		if now-waiter.worker.yieldedAt >= s.period {
			s.resuming.pushBack(&waiter.node)
		}
	}
	dueAt = never
	needsProc := !s.isPool && s.countIdleProcs() == 0 && (s.hasWork() || s.hasProcWaiters())
	endlessCount := 0
	for w := range s.allOwners {
		state := w.state.Or(stateInterrupted) // A task that observe flags now has until the next tick to yield.
		dueAt = min(dueAt, s.observe(w, now))
		age := now - w.observation.tenureAt
		if w.lane == nil || state&stateSuspended != 0 || w.isSearching {
			continue
		}
		if age > 0 && w.ring.len() > 0 { // Busy workers do not steal, so its tasks would wait for this one.
			w.flushRing()
			w.lane.update()
		}
		if !needsProc {
			continue
		}
		switch activity := w.local.g.readActivity(); {
		case activity >= activitySyscall || state&stateBlocked != 0:
			s.isStandbyOn = true
			s.sawSlowSyscall = s.sawSlowSyscall || activity == activitySyscall && state&stateBlocked == 0 && age >= maxMonitorPeriod
			continue
		case activity >= activityUnknown && age > 0:
			s.isStandbyOn, s.hasUnverifiedOwner = true, true
		}
		if age >= endlessTaskTime {
			endlessCount++
		}
		if s.resuming.length > s.countIdleProcs() && state&stateOverrun != 0 {
			s.retakeOverrun(w)
			if s.countIdleProcs() > 0 { // The proc is not for a queued task, whose turn it may be.
				s.resuming.front.value.worker.isRevocable = false
				s.resume(s.resuming.front.value)
			}
		}
	}
	if endlessCount >= s.procCount {
		for w := range s.allOwners {
			s.retakeOverrun(w)
		}
	}
	return dueAt
}

// retakeOverrun lets a computing task continue without its proc, within a budget of procCount.
func (s *scheduler) retakeOverrun(w *worker) {
	if state := w.state.Load(); len(s.overrunWorkers) < s.procCount && state&stateBlocked == 0 && s.retake(w, state) {
		s.overrunWorkers = append(s.overrunWorkers, w)
		s.counts.retakeCount++
	}
}

// scanWorkers scans every worker, at most once in a period.
func (s *scheduler) scanWorkers(now time.Duration) (dueAt time.Duration) {
	interval := max(s.period, scanTimePerWorker*time.Duration(s.workers.length))
	if s.root.activeCount == 0 {
		return never
	}
	if now-s.scannedAt < interval {
		return s.scannedAt + interval
	}
	s.scannedAt, dueAt = now, never
	for w := range s.workers.all {
		if w.lane != nil {
			dueAt = min(dueAt, s.observe(w, now))
			w.chargeLane()
			w.lane.update()
		}
	}
	return dueAt
}

// observe flags w's task if it has exceeded the time slice, and otherwise returns when it would.
func (s *scheduler) observe(w *worker, now time.Duration) (dueAt time.Duration) {
	o, l := &w.observation, w.activeLane
	completedCount := w.counts[countCompleted].Load()
	tenure := completedCount + w.counts[countHandoffs].Load()
	stretch := tenure + w.counts[countStretches].Load()
	state := w.state.Load()
	if l == nil || state&stateBlocked != 0 || w.isSearching {
		o.tenureAt, o.stretchAt = 0, 0
		return never
	}
	if tenure != o.tenure || o.tenureAt == 0 {
		o.tenure, o.tenureAt = tenure, now
	}
	if now-o.tenureAt >= l.timeSlice {
		w.state.Or(stateOverrun)
	}
	// A tenure includes yields, since on busy cores the monitor runs only during one.
	if state&stateSuspended != 0 {
		o.stretchAt = 0
		return never
	}
	if stretch != o.stretch || o.stretchAt == 0 {
		o.stretch, o.stretchAt = stretch, now
	}
	if l.slowTaskHandler != nil {
		w.timer.reportIfSlow(now)
	}
	if remaining := l.timeSlice - (now - o.stretchAt); remaining > 0 {
		return now + min(remaining, never-now)
	}
	if l.slowTaskHandler == nil && o.slowTask != completedCount+1 {
		o.slowTask = completedCount + 1
		l.addTotals(func(t *totals) { t.slowCount++ })
	}
	return never
}

// retireIdle retires the workers that have been idle for the timeout, and returns when the next will have been.
func (s *scheduler) retireIdle(idle *[]*worker, now time.Duration) (dueAt time.Duration) {
	for _, w := range slices.Backward(*idle) {
		if w.idleSince != 0 {
			break
		}
		w.flushCounts()
		w.idleSince, w.countedLane = now, nil // An unused lane must be collectable.
		w.ringLane.Store(nil)
	}
	for i, w := range *idle {
		if remaining := s.root.idleTimeout - (now - w.idleSince); remaining > 0 {
			if i > 0 {
				*idle = slices.Clone((*idle)[i:])
			}
			return now + min(remaining, never-now)
		}
		s.retire(w)
	}
	*idle = nil
	return never
}

// adjustDefaultLimit doubles the default limit while it causes a deadlock: every slot
// is in use, no task makes progress, and the tasks may be waiting for one that a task submitted.
func (s *scheduler) adjustDefaultLimit(now time.Duration) (dueAt time.Duration) {
	root := s.root
	switch {
	case !root.hasDefaultLimit:
		return never
	case root.activeCount < defaultLimit:
		root.limit = defaultLimit
		return never
	case root.countFreeSlots() > 0 || !root.hasReadyInternalTasks():
		return never
	case !s.isStalled(now):
		return s.progressAt + stallTimeout
	}
	threadCount := 0
	for w := range s.workers.all {
		if w.lane != nil && w.local != nil && w.local.g.holdsThread() {
			threadCount++
		}
	}
	if !canPeek {
		threadCount = new(loadReader).readGoroutineCounts().notInGoCount
	}
	if threadCount < defaultLimit/4 {
		root.limit = 2 * root.activeCount
	}
	return now + stallTimeout
}

// A SlowTask describes a task that computed, or waited outside [Block], for longer than the time slice.
type SlowTask struct {
	// ExecutorName is the name of the executor or lane that ran it. Func is the
	// submitted function. File and Line say where it begins, and are zero for a
	// method value, of which Go keeps no position.
	ExecutorName, Func, File string
	Line                     int
	// Elapsed is how long the stretch had lasted when it was noticed.
	Elapsed time.Duration
}

// LogValue implements [slog.LogValuer].
func (t SlowTask) LogValue() slog.Value {
	return slog.GroupValue(
		slog.String("executor", t.ExecutorName),
		slog.String("func", t.Func),
		slog.String("file", t.File),
		slog.Int("line", t.Line),
		slog.Duration("elapsed", t.Elapsed),
	)
}

// A stretchTimer times a stretch exactly, for a lane that has a slow task handler.
type stretchTimer struct {
	// startedAt is zero between stretches, and once the task has been reported. The worker
	// and the monitor race to clear it, and the winner reports.
	startedAt atomic.Int64
	pc        atomic.Uintptr
	lane      atomic.Pointer[lane]
}

// beginStretch starts timing the current frame. isHidden says that no count has changed
// that the monitor would notice.
func (w *worker) beginStretch(isHidden bool) {
	if isHidden {
		w.counts[countStretches].Add(1)
		w.sched.wakeMonitor()
	}
	if w.frame.pc != 0 && !w.frame.isReported {
		w.timer.pc.Store(w.frame.pc)
		w.timer.lane.Store(w.frame.lane)
		w.timer.startedAt.Store(int64(w.sched.now()))
	}
}

func (w *worker) endStretch() {
	if w.frame.pc != 0 && !w.frame.isReported {
		w.stopStretchTimer()
	}
}

// stopStretchTimer reports the task if it was slow and the monitor has not done so.
func (w *worker) stopStretchTimer() {
	s := w.sched
	if startedAt := w.timer.startedAt.Load(); startedAt != 0 && s.now()-time.Duration(startedAt) > w.frame.lane.timeSlice {
		s.mu.Lock()
		w.timer.reportIfSlow(s.getTime())
		s.unlock()
	}
	w.frame.isReported = w.timer.startedAt.Swap(0) == 0
	w.timer.lane.Store(nil)
}

// reportIfSlow calls the handler on a new goroutine. Requires mu, so that the call is
// counted before the task can finish and its lane can close.
func (t *stretchTimer) reportIfSlow(now time.Duration) {
	startedAt, l, pc := t.startedAt.Load(), t.lane.Load(), t.pc.Load()
	elapsed := now - time.Duration(startedAt)
	if startedAt == 0 || l == nil || elapsed <= l.timeSlice || !t.startedAt.CompareAndSwap(startedAt, 0) {
		return
	}
	l.addTotals(func(t *totals) { t.slowCount++; t.handlerCount++ })
	go func() {
		local := getLocal()
		local.handledLane.store(l)
		defer func() {
			local.handledLane.store(nil)
			l.sched.mu.Lock()
			l.addTotals(func(t *totals) { t.handlerCount-- })
			l.update()
			l.sched.unlockAndWake()
		}()
		defer crashOnPanic() // Otherwise Close could return first, and the program exit with status 0.
		fn := runtime.FuncForPC(pc)
		report := SlowTask{ExecutorName: l.name, Func: strings.TrimSuffix(fn.Name(), "-fm"), Elapsed: elapsed}
		if file, line := fn.FileLine(pc); file != "<autogenerated>" {
			report.File, report.Line = file, line
		}
		l.slowTaskHandler(report)
	}()
}
