package gmp

import (
	"runtime"
	"runtime/metrics"
	"time"
)

const (
	windowPerProc = 8
	// The live heap may grow by a quarter plus these before the window stops growing. They are guesses.
	heapBudgetBase    = 10 << 20
	heapBudgetPerTask = 64 << 10
	// minHeapHoldTime is how long after the window last grew the heap's growth is attributed to it.
	minHeapHoldTime = 2 * time.Second
	// maxBacklogTime is how long the runtime may take to run the goroutines that are runnable.
	maxBacklogTime = 2 * time.Millisecond
	// windowLifetime is how long a later burst can reuse the window.
	windowLifetime = 100 * time.Millisecond
	// stallTimeout is how long no task may start or finish before bounds are raised.
	stallTimeout = 250 * time.Millisecond
	// cpuSampleTime spans several ticks of the kernel's CPU accounting.
	cpuSampleTime = 100 * time.Millisecond
)

// A retakeWindow bounds the tasks that run without a proc after a wait outside Block. As in
// TCP slow start, it doubles until there is congestion: the runnable goroutines or the live
// heap have grown with it. Searchers resize it, because they run when a core is free.
// scheduler.mu guards it.
type retakeWindow struct {
	retakenCount          int
	window                int // Below the minimum window, it has no effect.
	threadWindow          int // The bound that keeps the process under the runtime's thread limit.
	sawSlowSyscall        bool
	baseline              processLoad // The load when retakenCount reached the minimum window.
	hasBaseline           bool
	peakActiveCount       int // Since the baseline.
	isHeldByHeap          bool
	grownAt, heapHoldTime time.Duration
	sampledAt             time.Duration
	isSampling            bool
	loadReader            loadReader // Used by the goroutine that has set isSampling.

	// A goroutine's status may not tell whether it is blocked. The process's counts then decide.
	hasUnverifiedOwner bool // The monitor has seen such a task keep its proc for a tick.
	unverifiedBudget   int  // How many such tasks may be retaken until the next tick.
	isCPUIdle          bool
	cpuTime, cpuReadAt time.Duration
}

func (s *scheduler) getMinWindow() int {
	return windowPerProc * min(s.procCount, Unbounded/windowPerProc)
}

// admitsRetake reports whether a new task may start in place of w's, which waits outside Block.
func (s *scheduler) admitsRetake(w *worker) bool {
	minWindow := s.getMinWindow()
	switch {
	case s.retakenCount < minWindow:
		s.hasBaseline = false
		return true
	case s.retakenCount >= s.threadWindow:
		return false
	case s.root.findNextLane().retakenCount < minWindow: // One lane cannot exhaust the window for another.
		return true
	}
	// A short system call computes in the kernel, so more of them would only add threads.
	return s.retakenCount < s.window && (s.sawSlowSyscall || w.local.g.readActivity() != activitySyscall)
}

func (s *scheduler) isLoadSampleDue() bool {
	if s.isPool || s.isSampling {
		return false
	}
	return s.hasUnverifiedOwner ||
		s.retakenCount >= s.getMinWindow() && (!s.hasBaseline || s.getTime()-s.sampledAt >= minMonitorPeriod)
}

// sampleLoadWithoutLock releases mu while it reads the runtime's metrics, which takes microseconds.
func (s *scheduler) sampleLoadWithoutLock() {
	s.isSampling = true
	retakenCount, maxRunnableCount := s.retakenCount, s.baseline.runnableCount+s.retakenCount/4
	canBeCongested := s.hasBaseline
	s.unlock()
	load, isCongested := s.loadReader.readLoad(), false
	if canBeCongested && load.runnableCount >= maxRunnableCount {
		// Timers and sockets wake tasks in bursts, so only a backlog that lasts is congestion.
		before := s.now()
		runtime.Gosched()
		isCongested = s.now()-before > maxBacklogTime
	}
	s.mu.Lock()
	s.isSampling = false
	now := s.getTime()
	if s.hasUnverifiedOwner {
		s.hasUnverifiedOwner, s.unverifiedBudget = false, s.estimateBlockedOwners(load, now)
	}
	s.threadWindow = retakenCount + load.countSpareThreads()
	if s.hasBaseline {
		s.resizeWindow(load, retakenCount, isCongested)
	} else {
		s.baseline, s.hasBaseline = load, retakenCount >= s.getMinWindow()
		s.peakActiveCount, s.heapHoldTime, s.grownAt = 0, minHeapHoldTime, now
		if now-s.sampledAt > windowLifetime {
			s.window = 0
		}
	}
	s.sampledAt = now
}

func (s *scheduler) resizeWindow(load processLoad, retakenCount int, isCongested bool) {
	now := s.getTime()
	s.baseline.runnableCount = min(s.baseline.runnableCount, load.runnableCount)
	s.peakActiveCount = max(s.peakActiveCount, s.root.activeCount)
	heapBudget := s.baseline.liveHeapBytes/4 + heapBudgetBase + heapBudgetPerTask*int64(s.peakActiveCount)
	wasHeld, isStalled := s.isHeldByHeap, s.isStalled(now) // If so, the tasks may be waiting for a queued one.
	s.isHeldByHeap = load.liveHeapBytes-s.baseline.liveHeapBytes > heapBudget
	switch {
	case isCongested && !isStalled:
		s.window = retakenCount / 2
	case !s.isHeldByHeap || isStalled:
		if 2*retakenCount > s.window {
			s.window, s.grownAt = 2*retakenCount, now
		}
	case now-s.grownAt < s.heapHoldTime:
		s.window = min(s.window, retakenCount)
	default: // The heap may have grown for another reason. The next hold is four times as long.
		s.baseline.liveHeapBytes = load.liveHeapBytes
		if wasHeld {
			s.heapHoldTime *= 4
		}
	}
}

// estimateBlockedOwners returns how many retakes the goroutine counts justify.
func (s *scheduler) estimateBlockedOwners(load processLoad, now time.Duration) int {
	if elapsed := now - s.cpuReadAt; elapsed >= cpuSampleTime {
		cpuTime := readCPUTime()
		s.isCPUIdle = s.cpuReadAt != 0 && elapsed < 2*cpuSampleTime && cpuTime-s.cpuTime < elapsed/8
		s.cpuTime, s.cpuReadAt = cpuTime, now
	}
	const startupCgoCalls = 1
	busyCount := load.runningCount + load.runnableCount - 1 // The caller is running.
	if !s.isCPUIdle && runtime.NumCgoCall() > startupCgoCalls {
		busyCount += load.notInGoCount
	}
	taskCount := s.busyProcCount + s.retakenCount + len(s.overrunWorkers)
	// In a process that is busy with other goroutines, the counts tell nothing, and the window decides alone.
	if busyCount <= 0 || busyCount > 2*taskCount+1 || s.isStalled(now) && busyCount != taskCount {
		return max(s.busyProcCount, s.retakenCount)
	}
	return s.busyProcCount - busyCount
}

// A processLoad has the runtime's metrics for the whole process.
type processLoad struct {
	runningCount, runnableCount, notInGoCount int // Goroutines. The last are in a system call or in C.
	threadCount, coreCount                    int
	liveHeapBytes                             int64
}

// countSpareThreads keeps the process well under 10,000 threads, at which the runtime ends
// it. The thread count never falls, so it has the higher bound. Other executors may be
// growing at the same moment, so one gets only a part.
func (load processLoad) countSpareThreads() int {
	return min(5000-load.notInGoCount, 9000-load.threadCount) / 4
}

// A loadReader holds the buffer for the metrics. Reading them stops nothing.
type loadReader struct{ samples *[6]metrics.Sample }

func (r *loadReader) readGoroutineCounts() processLoad { return r.read(5) }

func (r *loadReader) readLoad() processLoad {
	load := r.read(6)
	load.liveHeapBytes = int64(r.samples[5].Value.Uint64())
	return load
}

func (r *loadReader) read(sampleCount int) processLoad {
	if r.samples == nil {
		r.samples = &[...]metrics.Sample{
			{Name: "/sched/goroutines/running:goroutines"},
			{Name: "/sched/goroutines/runnable:goroutines"},
			{Name: "/sched/goroutines/not-in-go:goroutines"},
			{Name: "/sched/threads/total:threads"},
			{Name: "/sched/gomaxprocs:threads"},
			{Name: "/gc/heap/live:bytes"},
		}
	}
	metrics.Read(r.samples[:sampleCount])
	getCount := func(index int) int { return int(r.samples[index].Value.Uint64()) }
	return processLoad{
		runningCount: getCount(0), runnableCount: getCount(1), notInGoCount: getCount(2),
		threadCount: getCount(3), coreCount: getCount(4),
	}
}
