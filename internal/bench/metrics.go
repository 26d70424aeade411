package bench

import (
	"context"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"time"
)

// Metrics maps a unit to its measured value.
type Metrics map[string]float64

// The units of Metrics.
const (
	Time           = "ns/op"
	CPUTime        = "cpu-ns/op"
	FirstBurstTime = "first-ns"
	LaterBurstTime = "later-ns"
	WaitTime       = "wait-ns"
	P50            = "p50-ns"
	P90            = "p90-ns"
	P99            = "p99-ns"
	QuietTenantP99 = "quiet-p99-ns"
	HealthCheckP99 = "health-p99-ns"
	TaskRate       = "tasks/s"
	ReplyRate      = "replies/s"
	CapacityShare  = "capacity-%"
	ShareError     = "error-%"
	PeakTasks      = "peak-tasks"
	PeakMemory     = "peak-MiB"
	// TimedOut is positive if a scenario reached its timeout, so that its time is a lower bound.
	TimedOut = "timed-out"
)

// readCPUTime returns the user and system time of the process. It is 0 except on Unix.
var readCPUTime = func() time.Duration { return 0 }

// measureTime calls run, which performs opCount operations.
func measureTime(opCount int, run func()) Metrics {
	start := time.Now()
	run()
	return Metrics{Time: float64(time.Since(start)) / float64(opCount)}
}

// measureRepeated times opCount calls of op.
func measureRepeated(opCount int, op func()) Metrics {
	return measureTime(opCount, func() {
		for range opCount {
			op()
		}
	})
}

func measureTimeAndMemory(opCount int, run func()) Metrics {
	stop := startMemorySampler()
	result := measureTime(opCount, run)
	result[PeakMemory] = stop()
	return result
}

// averageTrials converts a scenario of a fixed size to a Contender's Run.
func averageTrials(runTrial func() Metrics) func(opCount int) Metrics {
	return func(opCount int) Metrics {
		means := Metrics{}
		for range opCount {
			for unit, value := range runTrial() {
				means[unit] += value / float64(opCount)
			}
		}
		return means
	}
}

// addPeakMemory makes each contender also report the peak memory of a separate run.
// In the timed run, the sampler would slow only the contenders that yield a core to it.
func addPeakMemory(contenders []Contender) []Contender {
	for i, contender := range contenders {
		contenders[i].Run = func(opCount int) Metrics {
			stop := startMemorySampler()
			contender.Run(1)
			peak := stop()
			result := contender.Run(opCount)
			result[PeakMemory] = peak
			return result
		}
	}
	return contenders
}

// startMemorySampler samples the heap and the stacks until stop, which returns
// their maximum growth in MiB.
func startMemorySampler() (stop func() float64) {
	samples := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	readBytesInUse := func() uint64 {
		metrics.Read(samples)
		return samples[0].Value.Uint64() + samples[1].Value.Uint64()
	}
	runtime.GC()
	runtime.GC() // The second collection empties every sync.Pool.
	initial, growth, done := readBytesInUse(), make(chan uint64), make(chan struct{})
	go func() {
		peak := initial
		for ticks := time.Tick(5 * time.Millisecond); ; {
			select {
			case <-ticks:
				peak = max(peak, readBytesInUse())
			case <-done:
				growth <- max(peak, readBytesInUse()) - initial
				return
			}
		}
	}()
	return func() float64 {
		close(done)
		return float64(<-growth) / (1 << 20)
	}
}

// scenarioTimeout bounds a scenario that can stall.
const scenarioTimeout = 3 * time.Second

// runWithTimeout runs a scenario whose tasks skip their work once ctx is canceled.
func runWithTimeout(runScenario func(ctx context.Context) Metrics) Metrics {
	ctx, cancel := context.WithTimeout(context.Background(), scaleDuration(scenarioTimeout))
	defer cancel()
	result := runScenario(ctx)
	if ctx.Err() != nil {
		result[TimedOut] = 1
	}
	return result
}

// collectLatencies calls probe, at least once, until duration has elapsed.
func collectLatencies(duration time.Duration, probe func() time.Duration) []time.Duration {
	start := time.Now()
	latencies := []time.Duration{probe()}
	for time.Since(start) < scaleDuration(duration) {
		latencies = append(latencies, probe())
	}
	return latencies
}

// measureStartLatency submits one task, and returns the time until it started.
func measureStartLatency(submit func(task func())) time.Duration {
	latency, submitTime := make(chan time.Duration, 1), time.Now()
	submit(func() { latency <- time.Since(submitTime) })
	return <-latency
}

func computePercentile(latencies []time.Duration, percent int) float64 {
	slices.Sort(latencies)
	return float64(latencies[len(latencies)*percent/100])
}

// A latencyLog collects latencies from many goroutines.
type latencyLog struct {
	mu        sync.Mutex
	latencies []time.Duration
}

func (l *latencyLog) add(latency time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.latencies = append(l.latencies, latency)
}

// A concurrencyTracker records the maximum number of concurrent calls of track.
type concurrencyTracker struct {
	mu            sync.Mutex
	current, peak int
}

func (t *concurrencyTracker) track(section func()) {
	t.add(1)
	section()
	t.add(-1)
}

func (t *concurrencyTracker) add(delta int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.current += delta
	t.peak = max(t.peak, t.current)
}
