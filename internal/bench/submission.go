package bench

import (
	"fmt"
	"os"
	"runtime/trace"
	"sync"
	"time"
)

// addSubmissionRows adds the rows that submit tasks as fast as a pool accepts them.
// An operation is one task.
func (s *suite) addSubmissionRows() {
	for _, size := range taskSizes {
		s.addProducerRows(size)
		s.addQueueRows(size)
		s.addNestedRows(size)
	}
	s.addProducerRow("Go/producers=1", "from one producer", Shape{BatchSize: task1us.chooseBatchSize()}, 1, task1us)
	s.addProducerRow("Go/producers=1", "from one producer", Shape{}, 1, 100*task1us)

	batched := Shape{BatchSize: emptyTask.chooseBatchSize()}
	s.addProducerRow("GoRecorded/producers=1", "with the flight recorder on", batched, 1, emptyTask).startBackground = func() func() {
		recorder := trace.NewFlightRecorder(trace.FlightRecorderConfig{})
		Must(recorder.Start())
		return recorder.Stop
	}
	for _, producerCount := range []int{1, 48} {
		shape := Shape{BatchSize: batched.BatchSize, ManyProducers: producerCount > 1}
		description := "Tasks that only call one WaitGroup's Done, from " + formatQuantity(producerCount, "producer")
		s.addPoolRow(fmt.Sprint("GoWaitGroup/producers=", producerCount), description, shape, func(p Pool, taskCount int) {
			var wg sync.WaitGroup
			wg.Add(taskCount)
			produceTasks(producerCount, taskCount, p.bindTask(wg.Done))
		})
	}
	s.addPoolRow("Syscall", "Tasks that make one fast system call, in Block on New", batched, func(p Pool, taskCount int) {
		produceTasks(1, taskCount, p.bindTask(p.wrapBlocking(func() {
			_, err := os.Lstat(".")
			Must(err)
		})))
	})
	hugeShape := Shape{Size: scaleCount(HugePoolSize), BatchSize: batched.BatchSize}
	s.addPoolScenario("HugePool", "200,000 empty tasks on an open pool of 50,000, per task", hugeShape, func(open func() Pool) Metrics {
		p, taskCount := open(), scaleCount(200_000)
		return measureTime(taskCount, func() {
			produceTasks(1, taskCount, p.bindTask(func() {}))
			p.Close()
		})
	})
}

func (s *suite) addProducerRow(name, condition string, shape Shape, producerCount int, size taskSize) *Row {
	work := size.newWork()
	return s.addPoolRow(fmt.Sprintf("%s,task=%v", name, size), fmt.Sprintf("Submit %s tasks %s", size.describe(), condition), shape,
		func(p Pool, taskCount int) { produceTasks(producerCount, taskCount, p.bindTask(work)) })
}

func (s *suite) addProducerRows(size taskSize) {
	for _, producerCount := range []int{1, 4, 48, 1000} {
		shape := Shape{BatchSize: size.chooseBatchSize(), ManyProducers: producerCount > 1}
		condition := "from " + formatQuantity(producerCount, "producer")
		s.addProducerRow(fmt.Sprint("Go/producers=", producerCount), condition, shape, producerCount, size)
		if producerCount != 4 {
			shape.inLane = true
			s.addProducerRow(fmt.Sprint("GoInLane/producers=", producerCount), condition+" to a lane", shape, producerCount, size)
		}
	}
	for _, poolSize := range []int{1, 100} {
		shape := Shape{Size: poolSize, BatchSize: size.chooseBatchSize(), requiresLimit: true}
		s.addProducerRow(fmt.Sprint("PoolSize/size=", poolSize), fmt.Sprint("to a pool of ", poolSize), shape, 1, size)
	}
}

// addQueueRows bounds the queue. A pool without a queue satisfies any bound.
func (s *suite) addQueueRows(size taskSize) {
	for _, queueSize := range []int{0, 16} {
		for _, poolSize := range []int{2, 500} {
			s.addProducerRow(fmt.Sprintf("Queue/queue=%d,size=%d", queueSize, poolSize),
				fmt.Sprintf("to a pool of %d with a queue of %d", poolSize, queueSize),
				Shape{Size: poolSize, QueueSize: &queueSize, requiresLimit: true}, 1, size)
		}
	}
	row := s.addProducerRow("QueueBusy/queue=16", "through a queue of 16, beside a spinning goroutine for each core",
		Shape{QueueSize: new(16), requiresLimit: true}, 1, size)
	row.startBackground = func() func() { return startLoops(CountCores(), newWork(time.Microsecond)) }
}

func (s *suite) addNestedRows(size taskSize) {
	work := size.newWork()
	for _, variant := range []struct {
		name, condition string
		shape           Shape
	}{
		{"root", "", Shape{Nested: true}},
		{"lane", ", in a lane", Shape{Nested: true, inLane: true}},
		{"queue100", ", with a queue of 100 on gmp", Shape{Nested: true, QueueSize: new(100)}},
	} {
		description := fmt.Sprintf("An unbalanced tree of %s tasks that submit their children%s", size.describe(), variant.condition)
		s.addPoolRow(fmt.Sprintf("Tree/in=%s,task=%v", variant.name, size), description, variant.shape, func(p Pool, taskCount int) {
			submit := p.Submit
			var submitSubtree func(taskCount int)
			submitSubtree = func(taskCount int) {
				submit(func() {
					work()
					leftCount := (taskCount - 1) / 10
					for _, childCount := range [...]int{leftCount, taskCount - 1 - leftCount} {
						if childCount > 0 {
							submitSubtree(childCount)
						}
					}
				})
			}
			submitSubtree(taskCount)
		})
	}

	var shape Shape
	if CountCores() == 1 {
		shape.Size = 2 // A pool without a queue needs a second worker to accept the next task.
	}
	description := fmt.Sprintf("A chain of %s tasks that each submit the next", size.describe())
	s.addPoolCPURow(fmt.Sprint("Chain/task=", size), description, shape, func(p Pool, remainingCount int) {
		done := make(chan struct{})
		var submitNext func()
		submitNext = p.bindTask(func() {
			work()
			if remainingCount--; remainingCount == 0 {
				close(done)
			} else {
				submitNext()
			}
		})
		submitNext()
		<-done
	})
}
