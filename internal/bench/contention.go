package bench

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gmp/gmp"
)

// addUnsizedContentionRows adds the rows in which tasks on New wait for each other, or for a core.
func (s *suite) addUnsizedContentionRows() {
	s.addUnsizedRow("OnceValues", "100 sync.Once values that take 20 ms, each used by 30 consecutive tasks", unsizedShape{poolSizes: []int{3000}}, runOnceValues)
	s.addUnsizedRow("BehindMutex", "Start latency of an unrelated task after 2,000 tasks that each hold one mutex for 1 ms",
		unsizedShape{poolSizes: []int{4096}}, runBehindMutex)

	s.addUnsizedRow("BusyWaitForLast", "12 tasks that wait on a channel for a 13th", unsizedShape{poolSizes: []int{13}, busy: true}, func(p Pool) Metrics {
		return runWithTimeout(func(ctx context.Context) Metrics {
			ctx, release := context.WithCancel(ctx)
			defer release()
			return measureTime(1, func() {
				produceTasks(1, 12, p.bindTask(func() { <-ctx.Done() }))
				p.Submit(release)
				p.Close()
			})
		})
	})
	s.addUnsizedRow("BusyMutexAcrossBlock", "100 tasks that hold one mutex across a 1 ms sleep in Block",
		unsizedShape{poolSizes: multiplyByCores(1, 8), busy: true}, func(p Pool) Metrics {
			var mu sync.Mutex
			return runTasks(p, 100, measureTime, func() { mu.Lock(); gmp.Block(sleepMillisecond); mu.Unlock() })
		})

	work := newWork(100 * time.Microsecond)
	s.addBehindLongTasksRow("loops", "200 loops of 8 items of 100 µs", 200, func(p Pool) {
		if p.executor != nil {
			Must(gmp.For(context.Background(), p.executor, 8, func(context.Context, int) error { work(); return nil }))
			return
		}
		splitStatically(8, func(lo, hi int) {
			for range hi - lo {
				work()
			}
		})
	})
	s.addBehindLongTasksRow("blocks", "20 sleeps of 1 ms in Block", 20, func(Pool) { gmp.Block(sleepMillisecond) })

	s.addUnsizedRow("DuringRecursion", "Start latency of a task that arrives 20 ms into a 300 ms recursion of joins",
		unsizedShape{poolSizes: multiplyByCores(2)}, runDuringRecursion)
}

func runOnceValues(p Pool) Metrics {
	return runWithTimeout(func(ctx context.Context) Metrics {
		values, sleep := make([]sync.Once, scaleCount(100)), newSleep(20*time.Millisecond)
		return measureTime(1, func() {
			for i := range values {
				submit := p.bindTask(func() {
					if ctx.Err() == nil {
						values[i].Do(sleep)
					}
				})
				for range 30 {
					submit()
				}
			}
			p.Close()
		})
	})
}

func runBehindMutex(p Pool) Metrics {
	return runWithTimeout(func(ctx context.Context) Metrics {
		ctx, cancel := context.WithCancel(ctx)
		defer p.Close()
		defer cancel()
		var mu sync.Mutex
		produceTasks(1, scaleCount(2000), p.bindTask(func() {
			mu.Lock()
			defer mu.Unlock()
			if ctx.Err() == nil {
				sleepMillisecond()
			}
		}))
		return Metrics{WaitTime: float64(measureStartLatency(p.Submit))}
	})
}

// addBehindLongTasksRow times a task that makes callCount short calls, while 8 tasks
// that compute until it returns are queued.
func (s *suite) addBehindLongTasksRow(name, calls string, callCount int, call func(Pool)) {
	work := newWork(100 * time.Microsecond)
	s.addUnsizedRow("BehindLongTasks/calls="+name, "A task that runs "+calls+" while 8 long computations are queued",
		unsizedShape{poolSizes: multiplyByCores(1)}, func(p Pool) Metrics {
			return runWithTimeout(func(ctx context.Context) (result Metrics) {
				ctx, cancel := context.WithCancel(ctx)
				defer cancel()
				started, queued := make(chan struct{}), make(chan struct{})
				p.Submit(func() {
					defer cancel()
					close(started)
					<-queued
					result = measureTime(1, func() {
						for i := 0; i < scaleCount(callCount) && ctx.Err() == nil; i++ {
							call(p)
						}
					})
				})
				<-started
				produceTasks(1, 8, p.bindTask(func() {
					for ctx.Err() == nil {
						work()
					}
				}))
				close(queued)
				<-ctx.Done()
				p.Close()
				return result
			})
		})
}

func runDuringRecursion(p Pool) Metrics {
	fork, work := forkGoroutine, newWork(100*time.Microsecond)
	if p.executor != nil {
		fork = bindJoin(p.executor)
	}
	var finished atomic.Bool
	var runSubtree func(leafCount int)
	runSubtree = func(leafCount int) {
		switch {
		case finished.Load():
		case leafCount == 1:
			work()
		default:
			fork(func() { runSubtree(leafCount / 2) }, func() { runSubtree(leafCount - leafCount/2) })
		}
	}
	defer p.Close()
	defer finished.Store(true)
	p.Submit(func() { runSubtree(scaleCount(3000 * CountCores())) })
	time.Sleep(scaleDuration(20 * time.Millisecond))
	return Metrics{WaitTime: float64(measureStartLatency(p.Submit))}
}
