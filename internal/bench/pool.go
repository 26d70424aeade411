package bench

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/gmp/gmp"
)

// HugePoolSize is the Shape.Size of the largest pools.
const HugePoolSize = 50_000

// A Shape describes a workload, so that each pool can choose its best settings.
type Shape struct {
	// Size limits the tasks in flight. If it is 0, gmp.New has its defaults and
	// the pools have a worker for each core.
	Size int
	// QueueSize limits the queued tasks. If it is nil, each pool chooses.
	QueueSize *int
	// BatchSize is how many tasks a pool may buffer before it runs any. It is 0 if
	// a caller waits for a task before Close.
	BatchSize     int
	ManyProducers bool // Several goroutines submit concurrently.
	Nested        bool // Tasks submit any number of tasks.
	Saturating    bool // Only backpressure stops the producer.
	UsesShutdown  bool // The workload calls Pool.Shutdown.

	inLane        bool // gmp runs the tasks in a lane.
	requiresLimit bool // A contender without a limit is only a Reference.
}

// CountWorkers returns the size for a pool that requires one.
func (s Shape) CountWorkers() int { return cmp.Or(s.Size, CountCores()) }

// ChooseQueueSize returns the queue size for a peer that requires one. A peer's
// workers yield only when its queue is empty, so a short queue suits a saturating
// workload. Otherwise it is gmp's default.
func (s Shape) ChooseQueueSize() int {
	switch {
	case s.QueueSize != nil:
		return *s.QueueSize
	case s.Saturating:
		return 16
	}
	return 4096
}

func (s Shape) buildOptions() (options []gmp.Option) {
	if s.Size != 0 {
		options = append(options, gmp.WithLimit(s.Size))
	}
	if s.QueueSize != nil {
		options = append(options, gmp.WithQueueSize(*s.QueueSize))
	}
	return options
}

// A Pool adapts an open pool. Only Submit and Close are always set.
type Pool struct {
	Submit func(task func())
	// Close waits for every task, and releases the pool.
	Close func()
	// Shutdown waits for the tasks until ctx is canceled, and then drops the queued ones.
	Shutdown func(ctx context.Context)

	convertTask func(task func()) (submit func()) // For a pool with another task type.
	block       func(call func())                 // Marks a blocking call.
	executor    *gmp.Executor
}

// bindTask returns a function that submits task as cheaply as the pool allows.
func (p Pool) bindTask(task func()) (submit func()) {
	if p.convertTask != nil {
		return p.convertTask(task)
	}
	submitTask := p.Submit
	return func() { submitTask(task) }
}

// wrapBlocking wraps call in gmp.Block, if the pool uses it.
func (p Pool) wrapBlocking(call func()) func() {
	block := p.block
	if block == nil {
		return call
	}
	return func() { block(call) }
}

// A PoolFactory is a contender in the pool rows.
type PoolFactory struct {
	Name string
	Kind Kind
	Open func(Shape) Pool

	SupportsNesting  bool // A task never blocks when it submits.
	SupportsShutdown bool
	RequiresQueue    bool // A queue size of 0 is not possible.
	// FindSkipReason, if set, excludes further shapes by returning a reason.
	FindSkipReason func(Shape) string

	unlimited bool
}

var (
	gmpPools = []PoolFactory{
		{Name: "gmp.New", Open: openNew, SupportsNesting: true, SupportsShutdown: true},
		{Name: "gmp.NewPool", Open: openNewPool, SupportsNesting: true, SupportsShutdown: true},
	}
	goroutinePool = PoolFactory{Name: "goroutines", Kind: HandWritten, Open: openGoroutines, SupportsNesting: true, unlimited: true}
	peerPools     = []PoolFactory{
		goroutinePool,
		{Name: "channel", Kind: HandWritten, RequiresQueue: true, Open: func(s Shape) Pool { return openChannelPool(s.CountWorkers(), s.ChooseQueueSize()) }},
		{Name: "unbuffered", Kind: HandWritten, Open: func(s Shape) Pool { return openChannelPool(s.CountWorkers(), 0) }},
		{Name: "errgroup", Kind: Library, Open: openErrgroup},
	}
)

func (f PoolFactory) findSkipReason(shape Shape) string {
	switch {
	case shape.Nested && !f.SupportsNesting:
		return "deadlocks when every worker blocks in a submit"
	case shape.ChooseQueueSize() == 0 && f.RequiresQueue:
		return "has no setting without a queue"
	case shape.Saturating && f.unlimited:
		return "has no backpressure, so the producer would exhaust memory"
	case shape.UsesShutdown && !f.SupportsShutdown:
		return "has no call that drops a backlog"
	case f.FindSkipReason != nil:
		return f.FindSkipReason(shape)
	}
	return ""
}

// newPoolContenders returns a contender for each pool. run must close what it opens.
func (s *suite) newPoolContenders(shape Shape, run func(open func() Pool, opCount int) Metrics) (contenders []Contender) {
	for _, factory := range slices.Concat(gmpPools, peerPools, s.libraries.Pools) {
		kind := factory.Kind
		if shape.requiresLimit && factory.unlimited {
			kind = Reference
		}
		contenders = append(contenders, Contender{factory.Name, kind, factory.findSkipReason(shape), func(opCount int) Metrics {
			return run(func() Pool { return factory.Open(shape) }, opCount)
		}})
	}
	return contenders
}

// addPoolRow times workload on each open pool, until the pool has closed.
func (s *suite) addPoolRow(name, description string, shape Shape, workload func(p Pool, opCount int)) *Row {
	return s.addRow(name, description, s.newPoolContenders(shape, func(open func() Pool, opCount int) Metrics {
		p := open()
		return measureTime(opCount, func() {
			workload(p, opCount)
			p.Close()
		})
	})...)
}

// addPoolCPURow measures the CPU time of workload on each open pool.
func (s *suite) addPoolCPURow(name, description string, shape Shape, workload func(p Pool, opCount int)) {
	s.addRow(name, description, s.newPoolContenders(shape, func(open func() Pool, opCount int) Metrics {
		p := open()
		defer p.Close()
		initial := readCPUTime()
		workload(p, opCount)
		return Metrics{CPUTime: float64(readCPUTime()-initial) / float64(opCount)}
	})...)
}

// addPoolScenario runs a scenario of a fixed size on each pool. runTrial must close what it opens.
func (s *suite) addPoolScenario(name, description string, shape Shape, runTrial func(open func() Pool) Metrics) *Row {
	return s.addRow(name, description, s.newPoolContenders(shape, func(open func() Pool, opCount int) Metrics {
		return averageTrials(func() Metrics { return runTrial(open) })(opCount)
	})...)
}

// adaptExecutor returns a Pool that submits to root, or to a new lane of it.
func adaptExecutor(root *gmp.Executor, inLane bool) Pool {
	e := root
	if inLane {
		e = root.NewLane()
	}
	return Pool{
		Submit:   func(task func()) { Must(e.Go(task)) },
		Close:    root.Close,
		Shutdown: func(ctx context.Context) { _ = root.Shutdown(ctx) }, // The timeout is expected.
		executor: e,
	}
}

func openNew(shape Shape) Pool {
	p := adaptExecutor(gmp.New(shape.buildOptions()...), shape.inLane)
	p.block = gmp.Block
	return p
}

func openNewPool(shape Shape) Pool {
	options := Shape{QueueSize: shape.QueueSize}.buildOptions()
	return adaptExecutor(gmp.NewPool(shape.CountWorkers(), options...), shape.inLane)
}

func openGoroutines(Shape) Pool {
	var wg sync.WaitGroup
	return Pool{Submit: wg.Go, Close: wg.Wait, convertTask: func(task func()) func() {
		countedTask := func() { task(); wg.Done() }
		return func() { wg.Add(1); go countedTask() }
	}}
}

func openChannelPool(size, queueSize int) Pool {
	tasks := make(chan func(), queueSize)
	var workers sync.WaitGroup
	for range size {
		workers.Go(func() {
			for task := range tasks {
				task()
			}
		})
	}
	return Pool{Submit: func(task func()) { tasks <- task }, Close: func() { close(tasks); workers.Wait() }}
}

func openErrgroup(shape Shape) Pool {
	var g errgroup.Group
	g.SetLimit(shape.CountWorkers())
	return Pool{
		Submit: func(task func()) { g.Go(func() error { task(); return nil }) },
		Close:  func() { Must(g.Wait()) },
		convertTask: func(task func()) func() {
			member := func() error { task(); return nil }
			return func() { g.Go(member) }
		},
	}
}
