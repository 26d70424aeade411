package bench

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/gmp/gmp"
)

// requestTimeout is the time that a request may take.
const requestTimeout = 100 * time.Millisecond

type requestFunc = func(context.Context) (int, error)

// A doFunc runs task under a limit and returns its result, unless ctx is canceled first.
type doFunc func(ctx context.Context, task requestFunc) (int, error)

func bindDo(e *gmp.Executor) doFunc {
	return func(ctx context.Context, task requestFunc) (int, error) { return gmp.Do(ctx, e, task) }
}

// A channelSemaphore has a buffer element for each task in flight.
type channelSemaphore chan struct{}

func (s channelSemaphore) do(ctx context.Context, task requestFunc) (int, error) {
	select {
	case s <- struct{}{}:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	defer func() { <-s }()
	return task(ctx)
}

// doWithFastPath first tries a non-blocking send, which is much cheaper than a select of two cases.
func (s channelSemaphore) doWithFastPath(ctx context.Context, task requestFunc) (int, error) {
	select {
	case s <- struct{}{}:
		defer func() { <-s }()
		return task(ctx)
	default:
		return s.do(ctx, task)
	}
}

func newWeightedDo() doFunc {
	slots := semaphore.NewWeighted(int64(CountCores()))
	return func(ctx context.Context, task requestFunc) (int, error) {
		if err := slots.Acquire(ctx, 1); err != nil {
			return 0, err
		}
		defer slots.Release(1)
		return task(ctx)
	}
}

// newSheddingDo acquires the semaphores in order, but fails after half of requestTimeout,
// so that a task that starts can finish. It yields before the task, because a release
// otherwise passes the core directly to the next caller and starves other goroutines.
func newSheddingDo(semaphores ...channelSemaphore) doFunc {
	return func(ctx context.Context, task requestFunc) (int, error) {
		deadline, _ := ctx.Deadline()
		acquireCtx, cancel := context.WithDeadline(ctx, deadline.Add(-requestTimeout/2))
		defer cancel()
		var acquireFrom func(index int) (int, error)
		acquireFrom = func(index int) (int, error) {
			if err := acquireCtx.Err(); err != nil {
				return 0, err
			}
			if index == len(semaphores) {
				runtime.Gosched()
				return task(ctx)
			}
			return semaphores[index].doWithFastPath(acquireCtx, func(context.Context) (int, error) { return acquireFrom(index + 1) })
		}
		return acquireFrom(0)
	}
}

// addDoRows adds the rows in which a caller runs its own work under a limit.
func (s *suite) addDoRows() {
	for _, size := range taskSizes {
		for _, callerCount := range []int{1, 256} {
			s.addDoRow(callerCount, size)
		}
	}
	for _, load := range []float64{2, 8} {
		description := fmt.Sprintf("Requests of 5 ms with a 100 ms timeout, at %g times the capacity", load)
		s.addLimiterRow(fmt.Sprintf("Overload/load=%gx", load), description, 1, func(tenants []doFunc) Metrics { return runOverload(tenants[0], load) })
	}
}

// addDoRow times one call. A pool without such a call submits the task and waits for it.
func (s *suite) addDoRow(callerCount int, size taskSize) {
	work := size.newWork()
	task := func(context.Context) (int, error) { work(); return 1, nil }
	measureCalls := func(do doFunc, callCount int) Metrics {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		return measureTime(callCount, func() {
			distributeOps(callerCount, callCount, func(callCount int) {
				for range callCount {
					_, err := do(ctx, task)
					Must(err)
				}
			})
		})
	}
	contenders := s.newPoolContenders(Shape{requiresLimit: true, ManyProducers: callerCount > 1}, func(open func() Pool, callCount int) Metrics {
		p := open()
		defer p.Close()
		if p.executor != nil {
			return measureCalls(bindDo(p.executor), callCount)
		}
		return measureTime(callCount, func() { runBursts(p, callerCount, callCount, 1, work) })
	})
	addSemaphore := func(name string, kind Kind, do doFunc) {
		contenders = append(contenders, Contender{Name: name, Kind: kind, Run: func(callCount int) Metrics { return measureCalls(do, callCount) }})
	}
	addSemaphore("semaphore", HandWritten, make(channelSemaphore, CountCores()).do)
	addSemaphore("semaphore.fast", HandWritten, make(channelSemaphore, CountCores()).doWithFastPath)
	addSemaphore("weighted", Library, newWeightedDo())
	s.addRow(fmt.Sprintf("Do/callers=%d,task=%v", callerCount, size),
		fmt.Sprintf("Do: run %s tasks under a limit, from %s", size.describe(), formatQuantity(callerCount, "caller")), contenders...)
}

// addLimiterRow passes runTrial a doFunc for each of tenantCount tenants.
func (s *suite) addLimiterRow(name, description string, tenantCount int, runTrial func(tenants []doFunc) Metrics) {
	var contenders []Contender
	for _, factory := range gmpPools {
		contenders = append(contenders, Contender{Name: factory.Name, Run: averageTrials(func() Metrics {
			p := factory.Open(Shape{})
			defer p.Close()
			if tenantCount == 1 {
				return runTrial([]doFunc{bindDo(p.executor)})
			}
			var tenants []doFunc
			for range tenantCount {
				tenants = append(tenants, bindDo(p.executor.NewLane()))
			}
			return runTrial(tenants)
		})})
	}
	s.addRow(name, description, append(contenders,
		Contender{Name: "semaphore", Kind: HandWritten, Run: averageTrials(func() Metrics {
			return runTrial(slices.Repeat([]doFunc{make(channelSemaphore, CountCores()).doWithFastPath}, tenantCount))
		})},
		// A semaphore for each tenant keeps its backlog out of the shared semaphore's queue.
		Contender{Name: "shedding", Kind: HandWritten, Run: averageTrials(func() Metrics {
			shared := make(channelSemaphore, CountCores())
			var tenants []doFunc
			for range tenantCount {
				tenants = append(tenants, newSheddingDo(make(channelSemaphore, CountCores()), shared))
			}
			return runTrial(tenants)
		})},
	)...)
}

// newRequest returns a task that computes for duration, unless its context is canceled.
func newRequest(duration time.Duration) requestFunc {
	work := newWork(duration)
	return func(ctx context.Context) (int, error) {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		work()
		return 1, nil
	}
}

// computeCapacity returns how many tasks of taskDuration the cores can run in a second.
func computeCapacity(taskDuration time.Duration) float64 {
	return float64(CountCores()) / taskDuration.Seconds()
}

// A replyCounter counts the replies that meet their deadlines, after a warm-up.
type replyCounter struct {
	start, end time.Time
	count      atomic.Int64
}

func newReplyCounter(duration time.Duration) *replyCounter {
	now := time.Now()
	return &replyCounter{start: now.Add(scaleDuration(2 * requestTimeout)), end: now.Add(duration)}
}

func (c *replyCounter) recordReply(deadline time.Time) {
	if now := time.Now(); now.Before(deadline) && now.After(c.start) && now.Before(c.end) {
		c.count.Add(1)
	}
}

func (c *replyCounter) computeRate() float64 {
	return float64(c.count.Load()) / c.end.Sub(c.start).Seconds()
}

func runOverload(do doFunc, load float64) Metrics {
	const taskDuration = 5 * time.Millisecond
	task, duration, capacity := newRequest(scaleDuration(taskDuration)), scaleDuration(600*time.Millisecond), computeCapacity(taskDuration)
	var requests sync.WaitGroup
	counter := newReplyCounter(duration)
	generateArrivals(load*capacity, duration, func(dueTime time.Time) {
		requests.Go(func() {
			deadline := dueTime.Add(requestTimeout)
			ctx, cancel := context.WithDeadline(context.Background(), deadline)
			defer cancel()
			if _, err := do(ctx, task); err == nil {
				counter.recordReply(deadline)
			}
		})
	})
	requests.Wait()
	return Metrics{CapacityShare: 100 * counter.computeRate() / capacity}
}
