package gmp

import (
	"fmt"
	"io"
	"log/slog"
	"time"
)

// Stats is a snapshot of an executor, with its lanes included. It marshals to
// JSON, and logs as a group through [log/slog].
//
// Counters may lag while tasks run. After [Executor.Wait] or [Executor.Close]
// they are exact, and Submitted = Completed + Dropped, which is also a measure of progress.
// The figures for procs,
// workers and rings describe the scheduler, which a lane shares with its parent. A ring
// is a worker's own queue, mostly of tasks that tasks have submitted.
type Stats struct {
	// Name is that of the executor or lane, from [WithName].
	Name string
	// Uptime is the time since the executor, or a lane's root, was made.
	Uptime time.Duration
	// Procs is how many tasks may compute at once, and IdleProcs how many more
	// could. On a pool, Procs is its size. Limit is how many may be in flight: for a
	// lane without one, its nearest ancestor's.
	Procs, IdleProcs, Limit int
	// Lent counts the tasks that run without a proc, because they blocked outside
	// Block or exceeded their time slice. It is 0 on a pool.
	Lent int
	// Workers counts the goroutines that run tasks. Spinning ones are searching
	// for a task, and idle ones are parked.
	Workers, SpinningWorkers, IdleWorkers int
	// Running and Blocked count the tasks in flight with a proc, and without one.
	// A task that has a free slot and proc is in flight, even before its worker runs.
	// On a pool, one that waits outside Block counts as running.
	Running, Blocked int
	// Queued counts the tasks that cannot start yet, and GlobalQueue those in no ring.
	// Delayed counts those that wait for their time or for their dependencies.
	Queued, GlobalQueue, Delayed int
	// LocalQueues has the length of each proc's ring. It is empty for a lane.
	LocalQueues []int
	// Submitted counts accepted tasks, and Rejected the others. Completed includes Failed, which
	// counts the tasks that returned an error or panicked, and Failed includes Panicked.
	// Each attempt of a race is a task, and a loser fails if it returns its context's error.
	// Dropped counts accepted tasks that never ran: a Shutdown expired, a dependency failed,
	// a race was won, or their context was canceled, in Do or with WithSkipCanceled.
	// Halves of joins and parts of loops and streams count only where they were queued.
	Submitted, Completed, Dropped, Rejected, Panicked, Failed uint64
	// Steals counts steals from another worker's ring, and Overflows moves from a full
	// ring to the global queue. Handoffs counts the calls of Block and this package's waits,
	// and Retakes the procs retaken from tasks that were not in Block. SlowTasks counts tasks
	// whose own code ran, or waited outside Block, for longer than the time slice at a stretch.
	Steals, Overflows, Handoffs, Retakes, SlowTasks uint64
	// QueueTime is from a task's acceptance to its start. RunTime is from its
	// start to its end, time in Block included.
	QueueTime, RunTime Histogram
}

type schedulerCounts struct{ stealCount, overflowCount, handoffCount, retakeCount uint64 }

// Stats returns the executor's current figures. It visits every worker, so call it
// for each scrape; [Executor.InFlight] and [Executor.Queued] are for each request.
func (e *Executor) Stats() Stats {
	e.checkInitialized()
	stats := e.readStats()
	var buckets [2]bucketCounts
	if times := e.times.Load(); times != nil {
		times.mu.Lock()
		buckets = times.buckets
		times.mu.Unlock()
	}
	stats.QueueTime, stats.RunTime = buckets[queueTimes].toHistogram(), buckets[runTimes].toHistogram()
	return stats
}

// InFlight returns how many tasks of the executor and its lanes have started, or can start
// now, and have not finished. That is Running + Blocked in [Stats]. It allocates nothing.
func (e *Executor) InFlight() int {
	e.checkInitialized()
	e.sched.mu.Lock()
	defer e.sched.unlock()
	inFlightCount, _, _ := e.countTasks()
	return inFlightCount
}

// Queued returns how many tasks of the executor and its lanes cannot start yet,
// which is Queued in [Stats]. It allocates nothing.
func (e *Executor) Queued() int {
	e.checkInitialized()
	e.sched.mu.Lock()
	defer e.sched.unlock()
	_, queuedCount, _ := e.countTasks()
	return queuedCount
}

// countTasks includes l's descendants. ringCount is how many entries are in rings. Requires mu.
func (l *lane) countTasks() (inFlightCount, queuedCount, ringCount int) {
	for w := range l.sched.allOwners {
		if l.contains(w.lane) {
			ringCount += w.ring.len()
		}
	}
	waitingCount := max(l.totals.entryCount+ringCount-l.getTotalCount(tombstoneCounter), 0)
	startableCount := 0
	if waitingCount > 0 {
		startableCount = l.countDemand(min(l.countSupply(false), waitingCount), nil)
	}
	inFlightCount = max(l.activeCount-l.getTotalCount(vacantCounter), 0) + startableCount
	return inFlightCount, waitingCount - startableCount + l.getTotalCount(deferredCounter), ringCount
}

// flushCounts adds what w has counted since the last flush to its lane's totals. Requires mu.
func (w *worker) flushCounts() {
	var deltas [countStretches]uint64
	for i := range deltas {
		count := w.counts[i].Load()
		deltas[i], w.flushedCounts[i] = count-w.flushedCounts[i], count
	}
	w.sched.counts.handoffCount += deltas[countHandoffs]
	w.countedLane.addTotals(func(t *totals) {
		t.completedCount += deltas[countCompleted] + deltas[countNested]
		t.submittedCount += deltas[countSubmitted]
		t.failedCount += deltas[countFailed]
	})
}

// readStats leaves out the histograms.
func (l *lane) readStats() Stats {
	s := l.sched
	s.mu.Lock()
	defer s.unlock()
	previousProcCount := s.procCount
	s.setProcCount(s.procCount)
	if s.procCount != previousProcCount {
		s.dispatch()
	}
	var blockedCount, runningCount int
	for w := range s.workers.all {
		w.flushCounts()
		if w.lane == nil {
			continue
		}
		state := w.state.Load()
		if state&stateBlocked == 0 && (s.isPool || state&stateProcless == 0) {
			runningCount++
		} else if w.holds(l) {
			blockedCount++
		}
	}
	inFlightCount, queuedCount, ringCount := l.countTasks()
	blockedCount = min(blockedCount, inFlightCount)
	t := &l.totals
	stats := Stats{
		Name: l.name, Uptime: s.now() - 1, Procs: s.procCount, Lent: s.retakenCount + len(s.overrunWorkers),
		Workers: s.goroutineCount, SpinningWorkers: s.searchingCount, IdleWorkers: len(s.idleWorkers),
		Running: inFlightCount - blockedCount, Blocked: blockedCount,
		Queued: queuedCount, GlobalQueue: max(queuedCount-ringCount, 0), LocalQueues: []int{},
		Delayed:   l.getTotalCount(delayedCounter) + l.getTotalCount(dependentCounter),
		Completed: t.completedCount, Dropped: t.droppedCount, Rejected: t.rejectedCount, SlowTasks: t.slowCount,
		Steals: s.counts.stealCount, Overflows: s.counts.overflowCount, Handoffs: s.counts.handoffCount, Retakes: s.counts.retakeCount,
	}
	// Workers report these at different times, and a panic may be in a part of a task.
	stats.Submitted = max(t.submittedCount, t.completedCount+t.droppedCount)
	stats.Panicked = min(t.panickedCount, t.completedCount)
	stats.Failed = min(max(t.failedCount, stats.Panicked), t.completedCount)

	limited := l
	for limited.limit == Unbounded && limited.configuredLimit.Load() == 0 && limited.parent != nil {
		limited = limited.parent
	}
	stats.Limit = limited.getLimit()
	if s.isPool {
		stats.Procs = s.root.getLimit()
	}
	stats.IdleProcs = max(stats.Procs-max(runningCount-s.root.getTotalCount(vacantCounter), stats.Running), 0)
	if l.parent == nil {
		stats.LocalQueues = s.getRingLengths()
	}
	return stats
}

// getRingLengths requires mu.
func (s *scheduler) getRingLengths() []int {
	procs := *s.procs.Load()
	lengths := make([]int, max(len(procs), min(s.procCount, int(s.root.configuredLimit.Load()))))
	for i, p := range procs {
		if p.owner != nil {
			lengths[i] = p.owner.ring.len()
		}
	}
	return lengths
}

// String formats s as GODEBUG=schedtrace does, with GlobalQueue as runqueue:
//
//	SCHED 1001ms: procs=4 idleprocs=1 workers=6 spinning=1 idleworkers=2 runqueue=0 [1 0 0 0]
func (s Stats) String() string {
	return fmt.Sprintf("SCHED %dms: procs=%d idleprocs=%d workers=%d spinning=%d idleworkers=%d runqueue=%d %v",
		s.Uptime.Milliseconds(), s.Procs, s.IdleProcs, s.Workers, s.SpinningWorkers, s.IdleWorkers, s.GlobalQueue, s.LocalQueues)
}

// LogValue implements [slog.LogValuer]. It has Name, Lent, Delayed and Failed only when they are not zero.
func (s Stats) LogValue() slog.Value {
	attrs := []slog.Attr{
		slog.Duration("uptime", s.Uptime),
		slog.Int("procs", s.Procs), slog.Int("idle_procs", s.IdleProcs), slog.Int("limit", s.Limit),
		slog.Int("workers", s.Workers),
		slog.Int("running", s.Running), slog.Int("blocked", s.Blocked), slog.Int("queued", s.Queued),
		slog.Uint64("submitted", s.Submitted), slog.Uint64("completed", s.Completed),
		slog.Uint64("dropped", s.Dropped), slog.Uint64("rejected", s.Rejected), slog.Uint64("panicked", s.Panicked),
		slog.Uint64("steals", s.Steals), slog.Uint64("overflows", s.Overflows),
		slog.Uint64("handoffs", s.Handoffs), slog.Uint64("retakes", s.Retakes), slog.Uint64("slow_tasks", s.SlowTasks),
		slog.Duration("queue_p50", s.QueueTime.Quantile(0.5)), slog.Duration("queue_p99", s.QueueTime.Quantile(0.99)),
		slog.Duration("run_p50", s.RunTime.Quantile(0.5)), slog.Duration("run_p99", s.RunTime.Quantile(0.99)),
	}
	addIf := func(isSet bool, attr slog.Attr) {
		if isSet {
			attrs = append(attrs, attr)
		}
	}
	addIf(s.Lent != 0, slog.Int("lent", s.Lent))
	addIf(s.Delayed != 0, slog.Int("delayed", s.Delayed))
	addIf(s.Failed != 0, slog.Uint64("failed", s.Failed))
	addIf(s.Name != "", slog.String("name", s.Name))
	return slog.GroupValue(attrs...)
}

// A tracer writes a lane's SCHED lines. Its timer runs only while the lane is in use.
type tracer struct {
	lane   *lane
	writer io.Writer
	period time.Duration

	// scheduler.mu guards these.
	timer     *time.Timer
	isArmed   bool
	wasActive bool          // A task has been in flight since the last line.
	written   chan struct{} // Closed when the last write has returned.
}

// noteActivity requires mu.
func (t *tracer) noteActivity() {
	t.wasActive = true
	if !t.isArmed {
		t.isArmed, t.timer = true, time.AfterFunc(max(t.period, minMonitorPeriod), t.writeLine)
	}
}

// stop requires mu.
func (t *tracer) stop() {
	if t.isArmed {
		t.timer.Stop()
	}
}

func (t *tracer) writeLine() {
	l, written := t.lane, make(chan struct{})
	defer close(written)
	l.sched.mu.Lock()
	shouldWrite := t.wasActive && l.getPhase() != phaseClosed && (t.written == nil || isClosed(t.written))
	t.isArmed, t.wasActive = false, false
	if l.activeCount > 0 {
		t.noteActivity()
	}
	if shouldWrite {
		t.written = written
	}
	l.sched.unlock()
	if shouldWrite {
		_, _ = fmt.Fprintln(t.writer, l.readStats()) // A trace is best effort.
	}
}

// awaitWrite lets the writer be closed or read after Close, unless it is stuck.
func (t *tracer) awaitWrite() {
	const timeout = 100 * time.Millisecond
	t.lane.sched.mu.Lock()
	written := t.written
	t.lane.sched.unlock()
	if written == nil {
		return
	}
	Block(func() {
		select {
		case <-written:
		case <-time.After(timeout):
		}
	})
}
