package bench

import (
	"fmt"
	"sync"
)

// addRoundTripRows adds the rows in which a client waits for the tasks that it
// submits. An operation is one burst.
func (s *suite) addRoundTripRows() {
	for _, clientCount := range []int{1, 8, 300} {
		for _, size := range []taskSize{emptyTask, task1us, task10us} {
			if clientCount > 1 || size != task1us {
				s.addBurstRow(fmt.Sprintf("RoundTrip/clients=%d,task=%v", clientCount, size), clientCount, 1, size)
			}
		}
	}
	for _, size := range taskSizes {
		for _, burst := range []struct{ taskCount, clientCount int }{{10, 1}, {10, 8}, {1000, 1}} {
			name := fmt.Sprintf("Burst/tasks=%d,clients=%d,task=%v", burst.taskCount, burst.clientCount, size)
			s.addBurstRow(name, burst.clientCount, burst.taskCount, size)
		}
	}
	s.addBurstRow("FanOut/task=60us", 1, 2*CountCores(), 60*task1us)

	for _, taskCount := range []int{1, 100} {
		description := fmt.Sprintf("Submit %s every millisecond", formatQuantity(taskCount, "empty task"))
		s.addPoolCPURow(fmt.Sprint("LowRate/tasks=", taskCount), description, Shape{}, func(p Pool, burstCount int) {
			submit := p.bindTask(func() {})
			for range burstCount {
				for range taskCount {
					submit()
				}
				sleepMillisecond()
			}
		})
	}
}

func (s *suite) addBurstRow(name string, clientCount, taskCount int, size taskSize) {
	description := fmt.Sprintf("Submit %s and wait, from %s", size.describeTasks(taskCount, "task"), formatQuantity(clientCount, "client"))
	work := size.newWork()
	s.addPoolRow(name, description, Shape{ManyProducers: clientCount > 1}, func(p Pool, burstCount int) {
		runBursts(p, clientCount, burstCount, taskCount, work)
	})
}

// runBursts has each client submit taskCount tasks and wait for them, until the
// clients have completed burstCount bursts in total.
func runBursts(p Pool, clientCount, burstCount, taskCount int, work func()) {
	distributeOps(clientCount, burstCount, func(burstCount int) {
		var wg sync.WaitGroup
		submit := p.bindTask(func() { work(); wg.Done() })
		for range burstCount {
			wg.Add(taskCount)
			for range taskCount {
				submit()
			}
			wg.Wait()
		}
	})
}
