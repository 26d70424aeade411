package bench

import (
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gmp/gmp"
)

// addLaneRow runs workload on a pool with a lane for each weight. shape.QueueSize applies to each lane.
func (s *suite) addLaneRow(name, description string, shape Shape, weights []int, workload partitionedWorkload) {
	var factories []PartitionedFactory
	for _, factory := range gmpPools {
		factories = append(factories, PartitionedFactory{factory.Name, Gmp, func(shape Shape, weights []int) PartitionedPool {
			p, lanes := factory.Open(Shape{Size: shape.Size}), make([]*gmp.Executor, len(weights))
			for i, weight := range weights {
				lanes[i] = p.executor.NewLane(append(shape.buildOptions(), gmp.WithWeight(weight))...)
			}
			return PartitionedPool{func(lane int, task func()) { Must(lanes[lane].Go(task)) }, p.Close, p.block}
		}})
	}
	factories = append(factories, PartitionedFactory{"channel", HandWritten, openChannelLanes})
	contenders := newPartitionedContenders(append(factories, s.libraries.Lanes...), shape, weights, workload)
	for i := range contenders {
		if contenders[i].Kind != Gmp && slices.Min(weights) != slices.Max(weights) {
			contenders[i].SkipReason = "has no weights"
		}
	}
	s.addRow(name, description, contenders...)
}

// openChannelLanes gives each lane its own channel and workers, which share one semaphore.
func openChannelLanes(shape Shape, weights []int) PartitionedPool {
	slots, lanes := make(channelSemaphore, shape.CountWorkers()), make([]chan func(), len(weights))
	var workers sync.WaitGroup
	for i := range lanes {
		// The buffers are preallocated, so their total size is bounded.
		lanes[i] = make(chan func(), min(shape.ChooseQueueSize(), 1<<20/len(lanes)))
		for range shape.CountWorkers() {
			workers.Go(func() {
				for task := range lanes[i] {
					slots <- struct{}{}
					task()
					<-slots
				}
			})
		}
	}
	return PartitionedPool{
		Submit: func(lane int, task func()) { lanes[lane] <- task },
		Close: func() {
			for _, lane := range lanes {
				close(lane)
			}
			workers.Wait()
		},
	}
}

func (s *suite) addLaneRows() {
	for _, laneCount := range []int{1, 10, 1000, 10_000} {
		s.addLaneThroughputRow(laneCount, 200_000, emptyTask)
	}
	for _, laneCount := range []int{10, 1000} {
		s.addLaneThroughputRow(laneCount, 10_000, task10us)
	}

	const us = time.Microsecond
	s.addLaneShareRow("1:1", "50 µs and 5 ms", []int{1, 1}, []time.Duration{50 * us, 5000 * us})
	s.addLaneShareRow("1:2:8", "500 µs, 50 µs and 5 ms", []int{1, 2, 8}, []time.Duration{500 * us, 50 * us, 5000 * us})

	work, backlogSize := newWork(50*us), scaleCount(100_000)
	s.addLaneRow("QuietLane", "Start latency in an idle lane beside a lane with a backlog of 100,000 tasks of 50 µs",
		Shape{QueueSize: &backlogSize}, []int{1, 1}, newPartitionedScenario(func(p PartitionedPool) Metrics {
			defer p.startBacklog(0, backlogSize, work)()
			latencies := collectLatencies(150*time.Millisecond, func() time.Duration { sleepMillisecond(); return p.measureStartLatency(1) })
			return Metrics{P99: computePercentile(latencies, 99)}
		}))
	s.addLaneRow("LightLane", "Start latency in a lane of sleeps that needs 1 of 4 slots, beside a lane that needs 5",
		Shape{Size: 4}, []int{1, 1}, newPartitionedScenario(runLightLane))
	s.addRow("LaneBesideStats", "Maximum start latency in a lane during one call of Stats on 100,000 lanes",
		Contender{Name: "gmp.New", Run: averageTrials(runLaneBesideStats)})
}

// addLaneThroughputRow excludes creating and closing the lanes from the time.
func (s *suite) addLaneThroughputRow(laneCount, taskCount int, size taskSize) {
	description := fmt.Sprintf("Submit %s tasks round-robin to %s", size.describe(), formatQuantity(laneCount, "lane"))
	work, weights := size.newWork(), slices.Repeat([]int{1}, scaleCount(laneCount))
	taskCount = scaleCount(taskCount)
	s.addLaneRow(fmt.Sprintf("Lanes/lanes=%d,task=%v", laneCount, size), description, Shape{}, weights, newPartitionedScenario(func(p PartitionedPool) Metrics {
		var wg sync.WaitGroup
		wg.Add(taskCount)
		task := func() { work(); wg.Done() }
		return measureTime(taskCount, func() {
			for i := range taskCount {
				p.Submit(i%len(weights), task)
			}
			wg.Wait()
		})
	}))
}

// addLaneShareRow keeps a backlog in every lane for 400 ms, and reports the largest
// relative deviation of a lane from its share of the completed work.
func (s *suite) addLaneShareRow(ratio, durationList string, weights []int, taskDurations []time.Duration) {
	description := fmt.Sprintf("Shares of lanes with weights %s and tasks of %s", ratio, durationList)
	s.addLaneRow("LaneShares/weights="+ratio, description, Shape{}, weights, newPartitionedScenario(func(p PartitionedPool) Metrics {
		start, workTimes := time.Now(), make([]atomic.Int64, len(weights))
		warmUp, duration := scaleDuration(50*time.Millisecond), scaleDuration(450*time.Millisecond)
		for lane, taskDuration := range taskDurations {
			work := newWork(taskDuration)
			defer p.startBacklog(lane, 16*CountCores(), func() {
				if elapsed := time.Since(start); elapsed < duration {
					work()
					if elapsed >= warmUp {
						workTimes[lane].Add(int64(taskDuration))
					}
				}
			})()
		}
		time.Sleep(duration)
		return Metrics{ShareError: computeShareError(weights, workTimes)}
	}))
}

func computeShareError(weights []int, workTimes []atomic.Int64) (maxPercent float64) {
	var totalWeight, totalTime float64
	for lane, weight := range weights {
		totalWeight += float64(weight)
		totalTime += float64(workTimes[lane].Load())
	}
	for lane, weight := range weights {
		expected := max(totalTime*float64(weight)/totalWeight, 1)
		maxPercent = max(maxPercent, 100*math.Abs(float64(workTimes[lane].Load())/expected-1))
	}
	return maxPercent
}

// runLightLane submits a 3 ms sleep to lane 0 and a 20 ms sleep to lane 1 every 4 ms.
func runLightLane(p PartitionedPool) Metrics {
	var log latencyLog
	var lightTasks sync.WaitGroup
	var finished atomic.Bool
	shortSleep, longSleep := p.newSleepTask(3*time.Millisecond), p.newSleepTask(20*time.Millisecond)
	generateArrivals(250, scaleDuration(300*time.Millisecond), func(time.Time) {
		submitTime := time.Now()
		lightTasks.Add(1)
		p.Submit(0, func() { log.add(time.Since(submitTime)); shortSleep(); lightTasks.Done() })
		p.Submit(1, func() {
			if !finished.Load() {
				longSleep()
			}
		})
	})
	lightTasks.Wait()
	finished.Store(true)
	return Metrics{P90: computePercentile(log.latencies, 90)}
}

func runLaneBesideStats() Metrics {
	e := gmp.New()
	defer e.Close()
	lanes := make([]*gmp.Executor, scaleCount(100_000))
	for i := range lanes {
		lanes[i] = e.NewLane()
	}
	// The closure keeps every lane reachable.
	submit := func(task func()) { Must(lanes[0].Go(task)) }
	maxima := collectLatencies(100*time.Millisecond, func() (maxLatency time.Duration) {
		var finished atomic.Bool
		go func() { e.Stats(); finished.Store(true) }()
		for !finished.Load() {
			maxLatency = max(maxLatency, measureStartLatency(submit))
		}
		return maxLatency
	})
	return Metrics{WaitTime: computePercentile(maxima, 50)}
}
