package main

import (
	"context"
	"runtime"
	"strconv"
	"time"

	"github.com/alitto/pond/v2"
	"github.com/destel/rill"
	pkgz "github.com/go-pkgz/pool"
	"github.com/panjf2000/ants/v2"
	"github.com/sourcegraph/conc"
	conciter "github.com/sourcegraph/conc/iter"
	concpool "github.com/sourcegraph/conc/pool"
	concstream "github.com/sourcegraph/conc/stream"

	"github.com/gmp/gmp/internal/bench"
)

// libraries adapts each other library, at its best settings for a workload's shape.
var libraries = bench.Libraries{
	Pools: []bench.PoolFactory{
		{Name: "ants", Kind: bench.Library, Open: openAnts},
		{Name: "ants.Multi", Kind: bench.Library, Open: openAntsMulti, FindSkipReason: findAntsMultiSkipReason},
		{Name: "pond", Kind: bench.Library, Open: openPond, SupportsNesting: true, SupportsShutdown: true},
		{Name: "conc", Kind: bench.Library, Open: openConc},
		{Name: "pkgz", Kind: bench.Library, Open: openPkgz, RequiresQueue: true, FindSkipReason: findPkgzSkipReason},
	},
	// conc runs in its fastest form, which has no context to cancel.
	Groups: []bench.GroupFactory{
		{Name: "conc", Kind: bench.Library, Unlimited: true, Open: func(context.Context, bench.Shape) (func() bench.Group, func()) {
			return func() bench.Group { return concpool.New().WithErrors() }, func() {}
		}},
		{Name: "conc.limit", Kind: bench.Library, Open: func(_ context.Context, shape bench.Shape) (func() bench.Group, func()) {
			workerCount := shape.CountWorkers()
			return func() bench.Group { return concpool.New().WithMaxGoroutines(workerCount).WithErrors() }, func() {}
		}},
		{Name: "pond", Kind: bench.Library, Open: func(ctx context.Context, shape bench.Shape) (func() bench.Group, func()) {
			p := newPond(shape)
			return func() bench.Group { return pondGroup{p.NewGroupContext(ctx)} }, p.StopAndWait
		}},
	},
	Forks:   []bench.ForkLibrary{{Name: "conc", Fork: forkWithConc}},
	Loops:   []bench.LoopLibrary{{Name: "conc", ForEach: conciter.ForEachIdx[uint64], Map: conciter.Map[uint64, uint64]}},
	Streams: []bench.StreamLibrary{{Name: "rill", Run: runRillStream}, {Name: "conc", Run: runConcStream}},
	Lanes:   []bench.PartitionedFactory{{Name: "pond", Kind: bench.Library, Open: openPondSubpools}},
	Keyed: []bench.PartitionedFactory{
		{Name: "pond", Kind: bench.Library, Open: openPondShards},
		{Name: "pkgz", Kind: bench.Library, Open: openPkgzShards},
	},
}

func openAnts(shape bench.Shape) bench.Pool {
	p, err := ants.NewPool(shape.CountWorkers(), ants.WithDisablePurge(true))
	bench.Must(err)
	return bench.Pool{
		Submit: func(task func()) { bench.Must(p.Submit(task)) },
		Close:  func() { bench.Must(p.ReleaseTimeout(time.Hour)) },
	}
}

// openAntsMulti divides the workers evenly among up to ten pools.
func openAntsMulti(shape bench.Shape) bench.Pool {
	poolCount := 10
	for shape.CountWorkers()%poolCount != 0 {
		poolCount--
	}
	p, err := ants.NewMultiPool(poolCount, shape.CountWorkers()/poolCount, ants.RoundRobin, ants.WithDisablePurge(true))
	bench.Must(err)
	return bench.Pool{
		Submit: func(task func()) { bench.Must(p.Submit(task)) },
		// ReleaseTimeout spins in every pool, which can stall all cores until they are preempted.
		Close: func() {
			bench.Must(p.ReleaseContext(nil)) //nolint:staticcheck // ants documents that nil does not wait.
			for p.Running() > 0 {
				runtime.Gosched()
			}
		},
	}
}

func findAntsMultiSkipReason(shape bench.Shape) string {
	if shape.ManyProducers || shape.Size >= bench.HugePoolSize {
		return ""
	}
	return "omitted to save time: it reduces lock contention, so it runs only with many producers or 50,000 workers"
}

// newPond keeps the unbounded queue for nested tasks, which would deadlock on a bounded one.
func newPond(shape bench.Shape, options ...pond.Option) pond.Pool {
	options = append(options, pond.WithoutPanicRecovery())
	if (shape.QueueSize != nil || shape.Saturating) && !shape.Nested {
		options = append(options, pond.WithQueueSize(shape.ChooseQueueSize()))
	}
	return pond.NewPool(shape.CountWorkers(), options...)
}

func adaptPond(p pond.Pool) bench.Pool {
	return bench.Pool{Submit: func(task func()) { bench.Must(p.Go(task)) }, Close: p.StopAndWait}
}

func openPond(shape bench.Shape) bench.Pool {
	if shape.UsesShutdown {
		return openCancelablePond(shape)
	}
	p := newPond(shape)
	pool := adaptPond(p)
	if shape.Nested {
		// A stopped pool rejects nested tasks, and a WaitGroup would slow each task.
		pool.Close = func() {
			for p.CompletedTasks() != p.SubmittedTasks() {
				time.Sleep(100 * time.Microsecond)
			}
			p.StopAndWait()
		}
	}
	return pool
}

func openCancelablePond(shape bench.Shape) bench.Pool {
	poolCtx, cancel := context.WithCancel(context.Background())
	p := newPond(shape, pond.WithContext(poolCtx))
	pool := adaptPond(p)
	pool.Shutdown = func(ctx context.Context) {
		defer cancel()
		select {
		case <-p.Stop().Done():
		case <-ctx.Done():
		}
	}
	return pool
}

type pondGroup struct{ pond.TaskGroup }

func (g pondGroup) Go(member func() error) { g.SubmitErr(member) }

func openPondSubpools(shape bench.Shape, weights []int) bench.PartitionedPool {
	parent := newPond(bench.Shape{Size: shape.Size})
	subpools := bench.ShardPools(len(weights), func() bench.Pool { return adaptPond(parent.NewSubpool(shape.CountWorkers())) })
	return bench.PartitionedPool{Submit: subpools.Submit, Close: func() { subpools.Close(); parent.StopAndWait() }}
}

func openPondShards(shape bench.Shape, _ []int) bench.PartitionedPool {
	return bench.ShardPools(shape.CountWorkers(), func() bench.Pool { return openPond(bench.Shape{Size: 1, QueueSize: shape.QueueSize}) })
}

func openConc(shape bench.Shape) bench.Pool {
	p := concpool.New().WithMaxGoroutines(shape.CountWorkers())
	return bench.Pool{Submit: p.Go, Close: p.Wait}
}

func forkWithConc(left, right func()) {
	var wg conc.WaitGroup
	wg.Go(right)
	left()
	wg.Wait()
}

func runConcStream(s bench.Stream) {
	if s.Unordered {
		s.RunUnordered(openConc(bench.Shape{Size: s.WorkerCount}))
		return
	}
	stream := concstream.New().WithMaxGoroutines(s.WorkerCount)
	for item := range s.Source {
		stream.Go(func() concstream.Callback {
			result := s.ApplyStages(item)
			return func() { s.Sink(result) }
		})
	}
	stream.Wait()
}

func runRillStream(s bench.Stream) {
	bufferSize, addStage := 0, rill.OrderedMap[int, int]
	if s.FromChannel {
		bufferSize = bench.SourceBufferSize
	}
	if s.Unordered {
		addStage = rill.Map[int, int]
	}
	items := bench.SendToChannel(s.Source, bufferSize, func(item int) rill.Try[int] { return rill.Try[int]{Value: item} })
	for _, stage := range s.Stages {
		items = addStage(items, s.WorkerCount, func(item int) (int, error) { return stage(item), nil })
	}
	for item := range items {
		bench.Must(item.Error)
		s.Sink(item.Value)
	}
}

// newPkgz enables batching only if shape allows it. A batch is buffered until it is
// full, so a caller that waited for one of its tasks would deadlock.
func newPkgz[T any](shape bench.Shape, run pkgz.WorkerFunc[T]) *pkgz.WorkerGroup[T] {
	// Each worker has a batch and two channels, so a large pool keeps the default sizes.
	isLarge, p := shape.CountWorkers() >= 1000, pkgz.New(shape.CountWorkers(), run)
	switch {
	case shape.BatchSize > 0 && isLarge:
		return p
	case shape.BatchSize > 0:
		return p.WithBatchSize(shape.BatchSize).WithWorkerChanSize(shape.ChooseQueueSize() / shape.BatchSize)
	case isLarge:
		return p.WithBatchSize(0)
	}
	return p.WithBatchSize(0).WithWorkerChanSize(shape.ChooseQueueSize())
}

func openPkgz(shape bench.Shape) bench.Pool {
	p := newPkgz(shape, func(_ context.Context, task func()) error { task(); return nil })
	bench.Must(p.Go(context.Background()))
	submit := p.Submit
	if shape.BatchSize > 0 && shape.ManyProducers {
		submit = p.Send // Submit fills batches without a lock.
	}
	return bench.Pool{Submit: submit, Close: func() { bench.Must(p.Close(context.Background())) }}
}

func findPkgzSkipReason(shape bench.Shape) string {
	if shape.Size >= bench.HugePoolSize {
		return "often stalls with 50,000 workers, with or without batches"
	}
	return ""
}

func openPkgzShards(shape bench.Shape, _ []int) bench.PartitionedPool {
	type keyedTask struct {
		key int
		run func()
	}
	// strconv.Itoa does not allocate for numbers below 100.
	p := newPkgz(shape, func(_ context.Context, task keyedTask) error { task.run(); return nil }).
		WithChunkFn(func(task keyedTask) string { return strconv.Itoa(task.key % 100) })
	bench.Must(p.Go(context.Background()))
	return bench.PartitionedPool{
		Submit: func(key int, task func()) { p.Submit(keyedTask{key, task}) },
		Close:  func() { bench.Must(p.Close(context.Background())) },
	}
}
