package bench

import (
	"fmt"
	"sync"
	"time"

	"github.com/gmp/gmp"
)

// addKeyedRow runs workload on pools that preserve the order of each key's tasks.
// The peers do so by sharding the keys among their workers.
func (s *suite) addKeyedRow(name, description string, shape Shape, workload partitionedWorkload) {
	var factories []PartitionedFactory
	for _, factory := range gmpPools {
		factories = append(factories, PartitionedFactory{factory.Name, Gmp, func(shape Shape, _ []int) PartitionedPool {
			p := factory.Open(shape)
			keyed := gmp.NewKeyed[int](p.executor)
			return PartitionedPool{func(key int, task func()) { Must(keyed.Go(key, task)) }, p.Close, p.block}
		}})
	}
	factories = append(factories, PartitionedFactory{"channel", HandWritten, func(shape Shape, _ []int) PartitionedPool {
		return ShardPools(shape.CountWorkers(), func() Pool { return openChannelPool(1, shape.ChooseQueueSize()) })
	}})
	s.addRow(name, description, newPartitionedContenders(append(factories, s.libraries.Keyed...), shape, nil, workload)...)
}

func (s *suite) addKeyedRows() {
	for _, variant := range []struct {
		keyCount int
		size     taskSize
	}{{10, emptyTask}, {1000, emptyTask}, {1_000_000, emptyTask}, {1000, 300}, {1000, task10us}} {
		keyCount, size, work := variant.keyCount, variant.size, variant.size.newWork()
		s.addKeyedRow(fmt.Sprintf("Keyed/keys=%d,task=%v", keyCount, size),
			fmt.Sprintf("Submit %s tasks round-robin to %s keys, in order per key", size.describe(), formatCount(keyCount)),
			Shape{BatchSize: size.chooseBatchSize()}, func(open func() PartitionedPool, taskCount int) Metrics {
				p := open()
				return measureTime(taskCount, func() {
					for i := range taskCount {
						p.Submit(i%keyCount, work)
					}
					p.Close()
				})
			})
	}

	work := newWork(20 * time.Microsecond)
	s.addKeyedRow("HotKey", "Start latency of cold keys beside a key with a backlog of 200 tasks of 20 µs", Shape{},
		newPartitionedScenario(func(p PartitionedPool) Metrics {
			key := 0
			defer p.startBacklog(key, 200, work)()
			latencies := collectLatencies(100*time.Millisecond, func() time.Duration { key++; return p.measureStartLatency(key) })
			return Metrics{P99: computePercentile(latencies, 99)}
		}))

	const queueSize = 16
	s.addKeyedRow("FullKey", "200 empty tasks of other keys on 16 workers, while one key's 1 ms sleeps fill a queue of 16",
		Shape{Size: 16, QueueSize: new(queueSize)}, newPartitionedScenario(func(p PartitionedPool) Metrics {
			sleep := p.newSleepTask(time.Millisecond)
			for range queueSize {
				p.Submit(0, sleep)
			}
			defer startLoops(1, func() { p.Submit(0, sleep) })()
			return measureTime(1, func() {
				var wg sync.WaitGroup
				for key := range scaleCount(200) {
					wg.Add(1)
					p.Submit(1+key, wg.Done)
				}
				wg.Wait()
			})
		}))
}
