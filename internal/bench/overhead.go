package bench

import (
	"context"
	"fmt"
	"time"

	"github.com/gmp/gmp"
)

// addOverheadRows adds the rows for the fixed costs of a pool.
func (s *suite) addOverheadRows() {
	s.addRow("Lifecycle", "Create a pool, run one task and close it", s.newPoolContenders(Shape{}, func(open func() Pool, opCount int) Metrics {
		return measureRepeated(opCount, func() {
			p := open()
			p.Submit(func() {})
			p.Close()
		})
	})...)

	backlogSize := scaleCount(2_000_000)
	s.addPoolScenario("Shutdown", "Shut down with a timeout of 10 ms and 2,000,000 tasks queued behind blocked workers",
		Shape{Size: CountCores(), QueueSize: &backlogSize, UsesShutdown: true}, func(open func() Pool) Metrics {
			p, release := open(), make(chan struct{})
			defer p.Close()
			defer close(release)
			produceTasks(1, backlogSize, p.bindTask(func() { <-release }))
			return measureTime(1, func() {
				ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
				defer cancel()
				p.Shutdown(ctx)
			})
		})

	for _, taskCount := range []int{1_000_000, 10_000_000} {
		description := fmt.Sprintf("Queue %s tasks on a paused executor and then run them, per task", formatCount(taskCount))
		s.addRow(fmt.Sprint("Backlog/tasks=", taskCount), description, Contender{Name: "gmp.New", Run: averageTrials(func() Metrics {
			p := openNew(Shape{QueueSize: new(gmp.Unbounded)})
			return measureTime(scaleCount(taskCount), func() {
				p.executor.SetLimit(0)
				produceTasks(1, scaleCount(taskCount), p.bindTask(func() {}))
				p.executor.SetLimit(gmp.Unbounded)
				p.Close()
			})
		})})
	}

	s.addRow("Block", "Block around an empty call, with nothing queued",
		internal.newGmpContender(func(context.Context, *gmp.Executor) { gmp.Block(func() {}) }))
	s.addRow("Yield", "Yield, with nothing queued",
		internal.newGmpContender(func(context.Context, *gmp.Executor) { gmp.Yield() }))

	fullQueue := make(chan func())
	s.addRow("Reject", "TryGo on a full queue of 4,096 tasks with separate contexts, with WithSkipCanceled",
		newRejectContender("gmp.NewPool", Gmp, gmp.WithSkipCanceled()),
		newRejectContender("gmp.noSkip", Reference),
		newPeerContender("channel", HandWritten, func() {
			select {
			case fullQueue <- func() {}:
			default:
			}
		}))
}

func newRejectContender(name string, kind Kind, options ...gmp.Option) Contender {
	const queueSize = 4096
	return Contender{Name: name, Kind: kind, Run: averageTrials(func() Metrics {
		ctx, cancel := context.WithCancel(context.Background())
		e, started := gmp.NewPool(1, append(options, gmp.WithQueueSize(queueSize))...), make(chan struct{})
		defer e.Close()
		defer cancel()
		Must(e.Go(func() { close(started); <-ctx.Done() }))
		<-started
		for range queueSize {
			taskCtx, cancelTask := context.WithCancel(ctx)
			Must(e.GoContext(taskCtx, func(context.Context) { cancelTask() }))
		}
		return measureRepeated(scaleCount(1000), func() {
			if e.TryGo(func() {}) == nil {
				panic("TryGo succeeded on a full queue")
			}
		})
	})}
}
