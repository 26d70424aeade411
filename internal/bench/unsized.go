package bench

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gmp/gmp"
)

// An unsizedShape describes a row that gives gmp.New no size, and compares it with
// goroutines and with channel pools of sizes around the best. Tasks call Block only
// where the description says so.
type unsizedShape struct {
	poolSizes  []int
	options    []gmp.Option
	saturating bool // As in Shape.
	busy       bool // Another executor saturates the cores.
}

// addUnsizedRow passes each trial a new pool, which runTrial must close.
func (s *suite) addUnsizedRow(name, description string, shape unsizedShape, runTrial func(Pool) Metrics) *Row {
	row := s.addRow(name, description)
	addContender := func(name string, kind Kind, skipReason string, open func() Pool) {
		row.Contenders = append(row.Contenders, Contender{name, kind, skipReason, averageTrials(func() Metrics { return runTrial(open()) })})
	}
	addContender("gmp.New", Gmp, "", func() Pool { return adaptExecutor(gmp.New(shape.options...), false) })
	addContender("goroutines", HandWritten, goroutinePool.findSkipReason(Shape{Saturating: shape.saturating}), func() Pool { return openGoroutines(Shape{}) })
	for _, size := range shape.poolSizes {
		addContender(fmt.Sprint("channel.", size), HandWritten, "", func() Pool { return openChannelPool(size, Shape{}.ChooseQueueSize()) })
	}
	if shape.busy {
		row.Description += ", in a busy process"
		row.startBackground = startBusyExecutor
	}
	return row
}

// multiplyByCores converts workers per core to pool sizes.
func multiplyByCores(factors ...int) (sizes []int) {
	for _, factor := range factors {
		sizes = append(sizes, factor*CountCores())
	}
	return sizes
}

// runTasks submits task taskCount times and closes p. After scenarioTimeout, the remaining tasks do nothing.
func runTasks(p Pool, taskCount int, measure func(opCount int, run func()) Metrics, task func()) Metrics {
	return runWithTimeout(func(ctx context.Context) Metrics {
		submit := p.bindTask(func() {
			if ctx.Err() == nil {
				task()
			}
		})
		return measure(1, func() {
			produceTasks(1, scaleCount(taskCount), submit)
			p.Close()
		})
	})
}

// measureSteadyRate saturates p with task, and counts the starts for 200 ms after a warm-up of 100 ms.
func measureSteadyRate(p Pool, task func()) Metrics {
	warmUp, duration := scaleDuration(100*time.Millisecond), scaleDuration(300*time.Millisecond)
	var startCount atomic.Int64
	start := time.Now()
	submit := p.bindTask(func() {
		elapsed := time.Since(start)
		if elapsed >= duration {
			return
		}
		if elapsed >= warmUp {
			startCount.Add(1)
		}
		task()
	})
	for time.Since(start) < duration {
		submit()
	}
	p.Close()
	return Metrics{TaskRate: float64(startCount.Load()) / (duration - warmUp).Seconds()}
}

// addUnsizedWaitRows adds the rows that show how fast New starts more tasks while others wait.
func (s *suite) addUnsizedWaitRows() {
	s.addUnsizedRow("UnsizedMixed", mixedDescription, unsizedShape{poolSizes: multiplyByCores(8, 32, 128)}, runMixedTasks)

	work := newWork(20 * time.Microsecond)
	for _, variant := range []struct {
		sleepMillis int
		poolSizes   []int
	}{{1, multiplyByCores(64, 512)}, {10, multiplyByCores(512, 2048)}, {100, []int{4096, 16384}}} {
		sleep := newSleep(time.Duration(variant.sleepMillis) * time.Millisecond)
		for _, busy := range []bool{false, true} {
			s.addUnsizedRow(fmt.Sprintf("UnsizedFetch/wait=%dms,busy=%t", variant.sleepMillis, busy),
				fmt.Sprintf("Tasks that compute for 20 µs before and after a %d ms sleep", variant.sleepMillis),
				unsizedShape{poolSizes: variant.poolSizes, saturating: true, busy: busy},
				func(p Pool) Metrics { return measureSteadyRate(p, func() { work(); sleep(); work() }) })
		}
	}

	s.addUnsizedRow("UnsizedBurst", "200 sleeps of 30 ms on a new executor", unsizedShape{poolSizes: []int{200}},
		func(p Pool) Metrics { return runTasks(p, 200, measureTime, newSleep(30*time.Millisecond)) })
	s.addUnsizedRow("BusySleeps", "500 sleeps of 100 ms", unsizedShape{poolSizes: []int{500}, busy: true},
		func(p Pool) Metrics { return runTasks(p, 500, measureTime, newSleep(100*time.Millisecond)) })

	sleep := newSleep(20 * time.Millisecond)
	s.addWaitBurstRow("WaitBursts/block=false", "without Block", sleep)
	s.addWaitBurstRow("WaitBursts/block=true", "in Block", func() { gmp.Block(sleep) })

	row := s.addUnsizedRow("UnsizedOneProc", "Sleeps of 20 ms on one proc, beside a spinning goroutine",
		unsizedShape{poolSizes: []int{400, 4096}, options: []gmp.Option{gmp.WithProcs(1)}, saturating: true},
		func(p Pool) Metrics { return measureSteadyRate(p, sleep) })
	row.startBackground = func() func() { return startLoops(1, task1us.newWork()) }
}

// addWaitBurstRow separates the bursts by 20 ms, which is not timed.
func (s *suite) addWaitBurstRow(name, condition string, wait func()) {
	const laterBurstCount, taskCount = 4, 50
	s.addUnsizedRow(name, "Bursts of 50 sleeps of 20 ms "+condition, unsizedShape{poolSizes: []int{taskCount}}, func(p Pool) Metrics {
		defer p.Close()
		measureBurst := func() float64 {
			time.Sleep(scaleDuration(20 * time.Millisecond))
			return measureTime(1, func() { runBursts(p, 1, 1, taskCount, wait) })[Time]
		}
		result := Metrics{FirstBurstTime: measureBurst()}
		for range laterBurstCount {
			result[LaterBurstTime] += measureBurst() / laterBurstCount
		}
		return result
	})
}

// newBufferTask returns a task that holds a new buffer of byteCount bytes while it calls work.
func newBufferTask(byteCount int, work func()) func() {
	return func() {
		buffer := make([]byte, byteCount)
		work()
		runtime.KeepAlive(buffer)
	}
}

// addUnsizedMemoryRows adds the rows that show whether New starts more tasks than are useful.
func (s *suite) addUnsizedMemoryRows() {
	computeTask := newBufferTask(4<<20, newWork(scaleDuration(15*time.Millisecond)))
	s.addUnsizedRow("UnsizedPhases", "1,000 sleeps of 10 ms, then tasks that hold 4 MiB and compute for 15 ms, then the sleeps again",
		unsizedShape{poolSizes: []int{64, 256, 1024}}, func(p Pool) Metrics {
			submitSleep, submitWork := p.bindTask(newSleep(10*time.Millisecond)), p.bindTask(computeTask)
			return measureTimeAndMemory(1, func() {
				produceTasks(1, scaleCount(1000), submitSleep)
				produceTasks(1, scaleCount(12*CountCores()), submitWork)
				produceTasks(1, scaleCount(1000), submitSleep)
				p.Close()
			})
		})

	addLongTaskRow := func(name, description string, work func()) {
		s.addUnsizedRow(name, description, unsizedShape{poolSizes: multiplyByCores(1, 2)},
			func(p Pool) Metrics {
				return runTasks(p, 6*CountCores(), measureTimeAndMemory, newBufferTask(16<<20, work))
			})
	}
	longDuration := scaleDuration(40 * time.Millisecond)
	addLongTaskRow("UnsizedLongTasks/in=Go", "Tasks that hold 16 MiB and compute for 40 ms", newWork(longDuration))
	if computeInC != nil {
		addLongTaskRow("UnsizedLongTasks/in=C", "Tasks that hold 16 MiB and compute for 40 ms in C", func() { computeInC(longDuration) })
	}

	s.addWaitThenComputeRow("WaitThenCompute/block=true", "Tasks that sleep for 1 ms in Block and compute for 300 ms", func() { gmp.Block(sleepMillisecond) }, 300)
	s.addWaitThenComputeRow("WaitThenCompute/block=false", "Tasks that sleep for 1 ms and compute for 20 ms", sleepMillisecond, 20)

	runProducers := func(p Pool, consume func()) Metrics {
		var tracker concurrencyTracker
		task := newBufferTask(1<<20, consume)
		result := runTasks(p, 300, measureTimeAndMemory, func() { tracker.track(task) })
		result[PeakTasks] = float64(tracker.peak)
		return result
	}
	shape := unsizedShape{poolSizes: multiplyByCores(1, 8)}
	s.addUnsizedRow("SlowConsumer/at=mutex", "300 tasks that hold 1 MiB until they have held one mutex for 1 ms", shape, func(p Pool) Metrics {
		var mu sync.Mutex
		return runProducers(p, func() { mu.Lock(); sleepMillisecond(); mu.Unlock() })
	})
	s.addUnsizedRow("SlowConsumer/at=channel", "300 tasks that hold 1 MiB until a consumer receives from them, once a millisecond", shape, func(p Pool) Metrics {
		results := make(chan struct{})
		defer close(results)
		go func() {
			for range results {
				sleepMillisecond()
			}
		}()
		return runProducers(p, func() { results <- struct{}{} })
	})
}

// addWaitThenComputeRow reports how many of 200 tasks compute concurrently in the first 400 ms.
func (s *suite) addWaitThenComputeRow(name, description string, wait func(), computeMillis int) {
	workMillisecond := newWork(time.Millisecond)
	s.addUnsizedRow(name, description, unsizedShape{poolSizes: multiplyByCores(1)}, func(p Pool) Metrics {
		var tracker concurrencyTracker
		deadline := time.Now().Add(scaleDuration(400 * time.Millisecond))
		compute := func() {
			for i := 0; i < computeMillis && time.Now().Before(deadline); i++ {
				workMillisecond()
			}
		}
		produceTasks(1, 200, p.bindTask(func() {
			if time.Now().Before(deadline) {
				wait()
				tracker.track(compute)
			}
		}))
		p.Close()
		return Metrics{PeakTasks: float64(tracker.peak)}
	})
}
