package bench

import (
	"sync"
	"sync/atomic"
	"time"
)

// A PartitionedPool is a pool whose tasks each belong to a lane or to a key.
type PartitionedPool struct {
	Submit func(partition int, task func())
	// Close waits for every task, and releases the pool.
	Close func()

	block func(call func()) // As in Pool.
}

// A PartitionedFactory is a contender in the lane rows or in the keyed rows.
type PartitionedFactory struct {
	Name string
	Kind Kind
	// Open receives the weight of each lane, or nil for keys.
	Open func(shape Shape, weights []int) PartitionedPool
}

// ShardPools maps partitions to shardCount separate pools.
func ShardPools(shardCount int, open func() Pool) PartitionedPool {
	pools := make([]Pool, shardCount)
	for i := range pools {
		pools[i] = open()
	}
	return PartitionedPool{
		Submit: func(partition int, task func()) { pools[partition%shardCount].Submit(task) },
		Close: func() {
			for _, p := range pools {
				p.Close()
			}
		},
	}
}

// A partitionedWorkload runs opCount operations on an open pool, and closes it.
type partitionedWorkload func(open func() PartitionedPool, opCount int) Metrics

// newPartitionedScenario runs each trial on a new pool, and closes it afterwards.
func newPartitionedScenario(runTrial func(PartitionedPool) Metrics) partitionedWorkload {
	return func(open func() PartitionedPool, opCount int) Metrics {
		return averageTrials(func() Metrics {
			p := open()
			defer p.Close()
			return runTrial(p)
		})(opCount)
	}
}

func newPartitionedContenders(factories []PartitionedFactory, shape Shape, weights []int, run partitionedWorkload) (contenders []Contender) {
	for _, factory := range factories {
		contenders = append(contenders, Contender{Name: factory.Name, Kind: factory.Kind, Run: func(opCount int) Metrics {
			return run(func() PartitionedPool { return factory.Open(shape, weights) }, opCount)
		}})
	}
	return contenders
}

func (p PartitionedPool) newSleepTask(duration time.Duration) func() {
	return Pool{block: p.block}.wrapBlocking(func() { time.Sleep(duration) })
}

func (p PartitionedPool) measureStartLatency(partition int) time.Duration {
	return measureStartLatency(func(task func()) { p.Submit(partition, task) })
}

// startBacklog keeps taskCount tasks in partition until stop. Each calls work and resubmits itself.
func (p PartitionedPool) startBacklog(partition, taskCount int, work func()) (stop func()) {
	var stopped atomic.Bool
	var wg sync.WaitGroup
	var task func()
	task = func() {
		if stopped.Load() {
			wg.Done()
			return
		}
		work()
		p.Submit(partition, task)
	}
	wg.Add(taskCount)
	for range taskCount {
		p.Submit(partition, task)
	}
	return func() {
		stopped.Store(true)
		wg.Wait()
	}
}
