package bench

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gmp/gmp"
)

const graphLimit = 8

// A graphShape appends the indexes of a node's dependencies, which are below index.
type graphShape func(indexes []int, index int) []int

// appendLayered gives a node three dependencies in the previous layer of 20.
func appendLayered(indexes []int, index int) []int {
	const width = 20
	if previous := (index/width - 1) * width; previous >= 0 {
		return append(indexes, previous+index%width, previous+(index+1)%width, previous+(index+7)%width)
	}
	return indexes
}

// appendChained makes independent chains of 10 nodes, declared one chain after another.
func appendChained(indexes []int, index int) []int {
	if index%10 > 0 {
		return append(indexes, index-1)
	}
	return indexes
}

func (s *suite) addGraphRows() {
	work, nodeCount := newSleep(scaleDuration(5*time.Millisecond)), 300
	s.addRow("Graph/shape=layers", "300 nodes that sleep 5 ms at a limit of 8, in layers of 20 with 3 dependencies each",
		newGraphContenders(nodeCount, appendLayered, work)...)
	s.addRow("Graph/shape=chains", "300 nodes that sleep 5 ms at a limit of 8, in 30 chains of 10",
		newGraphContenders(nodeCount, appendChained, work)...)
	s.addRow("GraphMillion", "A million empty nodes at a limit of 8, in layers of 20, all declared before the first layer completes",
		addPeakMemory(newGraphContenders(scaleCount(1_000_000), appendLayered, func() {}))...)
}

// newGraphContenders times a whole graph. Nodes without dependencies wait until every
// node is declared, so each contender has the whole graph pending at once.
func newGraphContenders(nodeCount int, shape graphShape, work func()) []Contender {
	newRun := func(runGraph func(nodeCount int, shape graphShape, work func())) func(int) Metrics {
		return func(opCount int) Metrics {
			return measureRepeated(opCount, func() { runGraph(nodeCount, shape, work) })
		}
	}
	return []Contender{
		{Name: "gmp.NewPool", Kind: Gmp, Run: newRun(runGraphOnPool)},
		{Name: "semaphore", Kind: HandWritten, Run: newRun(runGraphOnGoroutines)},
	}
}

func runGraphOnPool(nodeCount int, shape graphShape, work func()) {
	ctx, e := context.Background(), gmp.NewPool(graphLimit)
	defer e.Close()
	e.SetLimit(0)
	task := func(context.Context) (struct{}, error) { work(); return struct{}{}, nil }
	futures := make([]*gmp.Future[struct{}], nodeCount)
	var indexes []int
	var deps []gmp.Dependency
	for i := range futures {
		indexes, deps = shape(indexes[:0], i), deps[:0]
		for _, index := range indexes {
			deps = append(deps, futures[index])
		}
		futures[i] = gmp.SubmitWithDeps(ctx, e, deps, task)
	}
	e.SetLimit(graphLimit)
	e.Wait()
}

func runGraphOnGoroutines(nodeCount int, shape graphShape, work func()) {
	slots, declared, done := make(chan struct{}, graphLimit), make(chan struct{}), make([]chan struct{}, nodeCount)
	var wg sync.WaitGroup
	for i := range done {
		done[i] = make(chan struct{})
		indexes := shape(nil, i)
		wg.Go(func() {
			if len(indexes) == 0 {
				<-declared
			}
			for _, index := range indexes {
				<-done[index]
			}
			slots <- struct{}{}
			work()
			<-slots
			close(done[i])
		})
	}
	close(declared)
	wg.Wait()
}

const (
	hedgedCallCount  = 50
	hedgeDelay       = 20 * time.Millisecond
	hedgeMaxAttempts = 2
)

// callBackend takes 10 ms, or 200 ms for one call in a hundred.
func callBackend(ctx context.Context) (int, error) {
	latency := 10 * time.Millisecond
	if rand.N(100) == 0 {
		latency *= 20
	}
	select {
	case <-time.After(scaleDuration(latency)):
		return 1, nil
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

func (s *suite) addHedgeRows() {
	newRun := func(opts ...gmp.Option) func(int) Metrics {
		return averageTrials(func() Metrics {
			e := gmp.New(opts...)
			defer e.Close()
			return measureRequests(func(ctx context.Context, results []int) error { return fanOutWithHedge(ctx, e, results) })
		})
	}
	s.addRow("Hedge", "200 concurrent requests of 50 calls of 10 ms, 1% of them 200 ms, with a second attempt after 20 ms",
		Contender{Name: "gmp.New", Kind: Gmp, Run: newRun()},
		Contender{Name: "gmp.New-unbounded", Kind: Reference, Run: newRun(gmp.WithLimit(gmp.Unbounded))},
		Contender{Name: "errgroup", Kind: Library, Run: averageTrials(func() Metrics { return measureRequests(fanOutWithErrgroup) })})
}

// measureRequests runs 200 clients, each of which makes 3 requests in sequence.
func measureRequests(serve func(ctx context.Context, results []int) error) Metrics {
	var log latencyLog
	var clients sync.WaitGroup
	for range scaleCount(200) {
		clients.Go(func() {
			for range 3 {
				start := time.Now()
				Must(serve(context.Background(), make([]int, hedgedCallCount)))
				log.add(time.Since(start))
			}
		})
	}
	clients.Wait()
	return Metrics{P50: computePercentile(log.latencies, 50), P99: computePercentile(log.latencies, 99)}
}

func fanOutWithHedge(ctx context.Context, e *gmp.Executor, results []int) error {
	g, ctx := gmp.NewGroup(ctx, e)
	for i := range results {
		g.Go(func() (err error) {
			results[i], err = gmp.Hedge(ctx, e, hedgeDelay, hedgeMaxAttempts, callBackend)
			return err
		})
	}
	return g.Wait()
}

func fanOutWithErrgroup(ctx context.Context, results []int) error {
	g, ctx := errgroup.WithContext(ctx)
	for i := range results {
		g.Go(func() error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			type outcome struct {
				value int
				err   error
			}
			outcomes := make(chan outcome, hedgeMaxAttempts)
			for startedCount, failedCount := 0, 0; ; {
				var due <-chan time.Time
				if startedCount < hedgeMaxAttempts {
					go func() {
						value, err := callBackend(ctx)
						outcomes <- outcome{value, err}
					}()
					startedCount++
					due = time.After(hedgeDelay)
				}
				select {
				case <-due:
				case o := <-outcomes:
					if failedCount++; o.err == nil || failedCount == hedgeMaxAttempts {
						results[i] = o.value
						return o.err
					}
				}
			}
		})
	}
	return g.Wait()
}
