package bench

import (
	"context"
	"sync"
	"time"
)

// addSleepRows adds the rows whose tasks sleep on a pool of a given size, or are delayed.
func (s *suite) addSleepRows() {
	s.addPoolScenario("Sleep", "300,000 sleeps of 10 ms, 50,000 at a time, in Block on New", Shape{Size: scaleCount(HugePoolSize)},
		func(open func() Pool) Metrics {
			return measureTimeAndMemory(1, func() {
				p := open()
				produceTasks(1, scaleCount(300_000), p.bindTask(p.wrapBlocking(newSleep(10*time.Millisecond))))
				p.Close()
			})
		})
	s.addPoolScenario("Mixed", mixedDescription+", 32 at a time for each core", Shape{Size: 32 * CountCores()},
		func(open func() Pool) Metrics { return runMixedTasks(open()) })

	work := task10us.newWork()
	s.addPoolScenario("Fetch", "10,000 tasks that compute for 10 µs before and after a 1 ms sleep, 1,000 at a time", Shape{Size: 1000},
		func(open func() Pool) Metrics {
			p := open()
			sleep := p.wrapBlocking(sleepMillisecond)
			return measureTime(1, func() {
				produceTasks(1, scaleCount(10_000), p.bindTask(func() { work(); sleep(); work() }))
				p.Close()
			})
		})

	s.addRow("GoAfter", "200,000 empty tasks, each delayed by 100 ms",
		newDelayContender("gmp.New", Gmp, func() Pool { return openNew(Shape{}) }),
		newDelayContender("AfterFunc", HandWritten, func() Pool { return Pool{Submit: func(task func()) { task() }, Close: func() {}} }),
		newDelayContender("channel", HandWritten, func() Pool { return openChannelPool(CountCores(), Shape{}.ChooseQueueSize()) }),
	)
}

const mixedDescription = "5,000 tasks, of which six in seven compute for 50 µs and the rest sleep for 2 ms"

func runMixedTasks(p Pool) Metrics {
	submitSleep := p.bindTask(p.wrapBlocking(newSleep(2 * time.Millisecond)))
	submitWork := p.bindTask(newWork(50 * time.Microsecond))
	return measureTime(1, func() {
		for i := range scaleCount(5000) {
			if i%7 == 0 {
				submitSleep()
			} else {
				submitWork()
			}
		}
		p.Close()
	})
}

// newDelayContender uses GoAfter on gmp, and otherwise a timer that submits each task.
func newDelayContender(name string, kind Kind, open func() Pool) Contender {
	taskCount, delay := scaleCount(200_000), scaleDuration(100*time.Millisecond)
	return Contender{Name: name, Kind: kind, Run: averageTrials(func() Metrics {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		p := open()
		defer p.Close()
		var wg sync.WaitGroup
		wg.Add(taskCount)
		task, submit := func(context.Context) { wg.Done() }, p.bindTask(wg.Done)
		return measureTimeAndMemory(1, func() {
			for range taskCount {
				if p.executor != nil {
					Must(p.executor.GoAfter(ctx, delay, task))
				} else {
					time.AfterFunc(delay, submit)
				}
			}
			wg.Wait()
		})
	})}
}
