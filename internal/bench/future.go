package bench

import (
	"context"
	"fmt"

	"github.com/gmp/gmp"
)

// addFutureRows adds the rows that submit tasks and then wait for each result.
func (s *suite) addFutureRows() {
	for _, size := range taskSizes {
		work := size.newWork()
		for _, taskCount := range []int{1, 1000} {
			for _, from := range callers {
				name := fmt.Sprintf("Future/n=%d,from=%s,task=%v", taskCount, from, size)
				description := fmt.Sprintf("Submit and wait for %s with a cancelable context%s", size.describeTasks(taskCount, "future"), from.describe())
				s.addRow(name, description, s.newPoolContenders(Shape{}, func(open func() Pool, opCount int) Metrics {
					ctx, cancel := context.WithCancel(context.Background())
					defer cancel()
					p := open()
					defer p.Close()
					op := newFutureOp(ctx, p, taskCount, work)
					return from.measure(p.executor, func() Metrics { return measureRepeated(opCount, op) })
				})...)
			}
		}
	}
}

// newFutureOp returns a function that submits taskCount tasks, and waits for each result
// or for ctx. The peers use result channels, which are faster than pond's futures.
func newFutureOp(ctx context.Context, p Pool, taskCount int, work func()) func() {
	if p.executor != nil {
		futures := make([]*gmp.Future[int], taskCount)
		task := func(context.Context) (int, error) { work(); return 1, nil }
		return func() {
			for i := range futures {
				futures[i] = gmp.Submit(ctx, p.executor, task)
			}
			for _, future := range futures {
				_, err := future.Wait(ctx)
				Must(err)
			}
		}
	}
	results, submit := make([]chan int, taskCount), p.Submit
	return func() {
		for i := range results {
			result := make(chan int, 1)
			results[i] = result
			submit(func() { work(); result <- 1 })
		}
		for _, result := range results {
			select {
			case <-result:
			case <-ctx.Done():
				panic(ctx.Err())
			}
		}
	}
}
