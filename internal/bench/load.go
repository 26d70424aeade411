package bench

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gmp/gmp"
)

// IterationsPerMillisecond converts task durations to amounts of work. If it is 0,
// NewRows measures it. Processes whose results are compared must use one value.
var IterationsPerMillisecond int

// computeInC uses the given CPU time in a C call. It is nil without cgo.
var computeInC func(time.Duration)

// iterateLCG takes about a nanosecond for each iteration, and cannot be optimized away.
//
//go:noinline
func iterateLCG(state uint64, iterationCount int) uint64 {
	for range iterationCount {
		state = state*6364136223846793005 + 1442695040888963407
	}
	return state
}

func calibrateWork() {
	const iterationCount = 1 << 20
	durations := make([]time.Duration, 15)
	for i := range durations {
		start := time.Now()
		runtime.KeepAlive(iterateLCG(1, iterationCount))
		durations[i] = max(time.Since(start), time.Microsecond)
	}
	IterationsPerMillisecond = int(iterationCount * time.Millisecond / slices.Min(durations))
}

// newWork returns a fixed amount of work, which takes about duration on an idle core.
func newWork(duration time.Duration) func() {
	if duration == 0 {
		return func() {}
	}
	if IterationsPerMillisecond == 0 {
		calibrateWork()
	}
	iterationCount := int(time.Duration(IterationsPerMillisecond) * duration / time.Millisecond)
	return func() { runtime.KeepAlive(iterateLCG(1, iterationCount)) }
}

// newSleep returns a function that sleeps for duration, scaled if Short is set.
func newSleep(duration time.Duration) func() {
	duration = scaleDuration(duration)
	return func() { time.Sleep(duration) }
}

func sleepMillisecond() { time.Sleep(time.Millisecond) }

// A taskSize is the CPU time of each task in a row.
type taskSize time.Duration

const (
	emptyTask = taskSize(0)
	task1us   = taskSize(time.Microsecond)
	task10us  = taskSize(10 * time.Microsecond)
)

// taskSizes are the sizes at which every submission shape is timed.
var taskSizes = []taskSize{emptyTask, task10us}

func (t taskSize) newWork() func() { return newWork(time.Duration(t)) }

// String returns the form for row names.
func (t taskSize) String() string {
	switch {
	case t == emptyTask:
		return "empty"
	case t < task1us:
		return fmt.Sprintf("%dns", t)
	}
	return fmt.Sprintf("%dus", t/task1us)
}

// describe returns the adjective for row descriptions.
func (t taskSize) describe() string {
	if t < task1us {
		return t.String()
	}
	return fmt.Sprintf("%d µs", t/task1us)
}

// describeTasks returns a phrase such as "10 empty tasks" or "one task of 10 µs".
func (t taskSize) describeTasks(count int, noun string) string {
	if t == emptyTask {
		return formatQuantity(count, "empty "+noun)
	}
	return formatQuantity(count, noun) + " of " + t.describe()
}

// chooseBatchSize returns the Shape.BatchSize that suits tasks of size t.
func (t taskSize) chooseBatchSize() int {
	if t <= task1us {
		return 512
	}
	return 16
}

// formatCount returns count with thousands separators.
func formatCount(count int) string {
	if count < 1000 {
		return fmt.Sprint(count)
	}
	return fmt.Sprintf("%s,%03d", formatCount(count/1000), count%1000)
}

// formatQuantity returns count and noun, in the plural unless count is 1.
func formatQuantity(count int, noun string) string {
	if count == 1 {
		return "one " + noun
	}
	return formatCount(count) + " " + noun + "s"
}

// distributeOps divides opCount among goroutineCount calls of run, and waits for them.
func distributeOps(goroutineCount, opCount int, run func(opCount int)) {
	var wg sync.WaitGroup
	for i := range goroutineCount {
		wg.Go(func() { run((opCount + i) / goroutineCount) })
	}
	wg.Wait()
}

// produceTasks calls submit taskCount times in total, from producerCount goroutines.
func produceTasks(producerCount, taskCount int, submit func()) {
	distributeOps(producerCount, taskCount, func(taskCount int) {
		for range taskCount {
			submit()
		}
	})
}

// startLoops calls step repeatedly on goroutineCount goroutines, until stop.
func startLoops(goroutineCount int, step func()) (stop func()) {
	var stopped atomic.Bool
	var wg sync.WaitGroup
	for range goroutineCount {
		wg.Go(func() {
			for !stopped.Load() {
				step()
			}
		})
	}
	return func() {
		stopped.Store(true)
		wg.Wait()
	}
}

// startBusyExecutor saturates every core with a loop on another executor, until stop.
func startBusyExecutor() (stop func()) {
	e, work := gmp.New(), newWork(200*time.Microsecond)
	ctx, cancel := context.WithCancel(context.Background())
	started := make(chan struct{})
	signalStart := sync.OnceFunc(func() { close(started) })
	Must(e.Go(func() {
		// The only possible error is the cancellation by stop.
		_ = gmp.For(ctx, e, 1<<30, func(context.Context, int) error { signalStart(); work(); return nil })
	}))
	<-started
	return func() {
		cancel()
		e.Close()
	}
}

// generateArrivals calls arrive at a constant rate for duration, as an open-loop
// load generator. Overdue arrivals are generated without delay.
func generateArrivals(perSecond float64, duration time.Duration, arrive func(dueTime time.Time)) {
	start, interval := time.Now(), time.Duration(float64(time.Second)/perSecond)
	for offset := time.Duration(0); offset < duration; offset += interval {
		dueTime := start.Add(offset)
		time.Sleep(time.Until(dueTime))
		arrive(dueTime)
	}
}
