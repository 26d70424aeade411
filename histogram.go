package gmp

import (
	"cmp"
	"math/bits"
	"math/rand/v2"
	"time"
)

// A Histogram is the distribution of a time over the tasks of an executor, since
// it was made. It is estimated from a sample: every task at low rates, and at
// high rates one in up to 1,024, weighted to stand for the rest.
//
// The fields are what a Prometheus constant histogram takes. None ever decreases.
type Histogram struct {
	// Count estimates the number of tasks, and SumSeconds their total time.
	Count      uint64
	SumSeconds float64
	// Buckets are cumulative. Their bounds are the same in every Histogram: two
	// for each doubling, from 128 ns to about 69 s. Longer times are only in Count.
	Buckets []Bucket
}

// A Bucket counts the tasks whose time was at most UpperBound.
type Bucket struct {
	UpperBound time.Duration
	Count      uint64
}

// Quantile estimates the time within which the fraction q of the tasks lie, by
// interpolating in a bucket. It returns 0 for an empty histogram, and never more
// than the last bound. A q outside 0 to 1 is taken as the nearer of the two.
func (h Histogram) Quantile(q float64) time.Duration {
	if h.Count == 0 {
		return 0
	}
	rank := min(max(q, 0), 1) * float64(h.Count)
	var below Bucket
	for _, b := range h.Buckets {
		if b.Count > below.Count && float64(b.Count) >= rank {
			within := (rank - float64(below.Count)) / float64(b.Count-below.Count)
			return below.UpperBound + time.Duration(within*float64(b.UpperBound-below.UpperBound))
		}
		below = b
	}
	return below.UpperBound
}

const (
	firstBoundBits = 7
	bucketCount    = 59
)

// getUpperBound returns 128 ns, 192 ns, 256 ns, 384 ns and so on.
func getUpperBound(bucket int) time.Duration {
	return time.Duration(2+bucket%2) << (firstBoundBits - 1 + bucket/2)
}

// findBucket returns the first bucket whose bound is at least d, which may be past the last.
func findBucket(d time.Duration) int {
	if d <= getUpperBound(0) {
		return 0
	}
	top := bits.Len64(uint64(d-1)) - 1
	return 2*(top-firstBoundBits) + 1 + int((d-1)>>(top-1)&1)
}

// bucketCounts is a Histogram as it is kept: not cumulative.
type bucketCounts struct {
	counts     [bucketCount + 1]uint64
	sumSeconds float64
}

func (c *bucketCounts) add(d time.Duration, weight uint64) {
	c.counts[min(findBucket(d), bucketCount)] += weight
	c.sumSeconds += d.Seconds() * float64(weight)
}

func (c *bucketCounts) toHistogram() Histogram {
	h := Histogram{SumSeconds: c.sumSeconds, Buckets: make([]Bucket, bucketCount)}
	for i := range h.Buckets {
		h.Count += c.counts[i]
		h.Buckets[i] = Bucket{getUpperBound(i), h.Count}
	}
	h.Count += c.counts[bucketCount]
	return h
}

// taskTimes holds the samples of a lane and its descendants.
type taskTimes struct {
	mu      spinLock
	buckets [2]bucketCounts
}

// The indexes of taskTimes.buckets.
const (
	queueTimes = iota
	runTimes
)

// recordRunTime also updates l's moving averages, as TCP does for a round trip (Jacobson, 1988).
// Concurrent updates may lose a sample.
func (l *lane) recordRunTime(d time.Duration, weight uint32) {
	l.recordSample(runTimes, d, weight)
	mean := cmp.Or(l.getMeanRunTime(), d)
	d = min(d, 16*mean+time.Microsecond) // A task that was descheduled must not make the others look long.
	l.meanRunTime.Store(int64(mean + (d-mean)/8))
	l.runTimeDeviation.Add((int64((d - mean).Abs()) - l.runTimeDeviation.Load()) / 4)
}

func (l *lane) getMeanRunTime() time.Duration { return time.Duration(l.meanRunTime.Load()) }

func (l *lane) recordSample(index int, d time.Duration, weight uint32) {
	for ; l != nil; l = l.parent {
		if l.times.Load() == nil {
			l.times.CompareAndSwap(nil, new(taskTimes))
		}
		times := l.times.Load()
		times.mu.Lock()
		times.buckets[index].add(d, uint64(weight))
		times.mu.Unlock()
	}
}

const (
	maxSampleWeight = 1024
	// denseSampleCount is how many consecutive tasks are sampled at the start of an epoch.
	denseSampleCount = 32
	// sampleEpochTime is how long samplers remember the recent rate.
	sampleEpochTime = 100 * time.Millisecond
)

// A sample says when a task was accepted, and how many tasks it stands for. Most are zero.
type sample struct {
	acceptedAt   time.Duration
	sampleWeight uint32
}

// A sampler selects tasks to time, without reading the clock for the others. It divides
// the tasks of an epoch into blocks, and selects one at random from each. The first blocks
// have one task, so a low rate is measured in full, and later ones grow, so a high rate
// costs almost nothing. The choice does not depend on the task, so the estimate is unbiased.
type sampler struct {
	epoch      uint32
	skipCount  uint32 // Tasks before the next sample.
	blockSize  uint32 // The size of that sample's block.
	afterCount uint32 // Tasks of that block after the sample.
	seenCount  uint32 // Tasks in this epoch's blocks so far.
}

// beginSampleEpoch requires mu.
func (s *scheduler) beginSampleEpoch(now time.Duration) {
	s.epochEndsAt = now + sampleEpochTime
	s.samplerCount.Store(0)
	s.sampleEpoch.Add(1)
}

// skip counts a task, and reports false if the caller must call takeSample for it.
func (p *sampler) skip(s *scheduler) bool {
	if p.skipCount > 0 && p.epoch == s.sampleEpoch.Load() {
		p.skipCount--
		return true
	}
	return false
}

func (p *sampler) takeSample(s *scheduler) sample {
	if epoch := s.sampleEpoch.Load(); epoch != p.epoch || p.blockSize == 0 {
		*p = sampler{epoch: epoch, blockSize: 1, seenCount: 1}
		s.samplerCount.Add(1)
	}
	taken := sample{s.now(), p.blockSize}

	// Thousands of lanes, each with a low rate, add up to a high rate.
	scale := min(1+s.samplerCount.Load()/16, maxSampleWeight)
	p.blockSize = min(1+p.seenCount*scale/denseSampleCount, maxSampleWeight)
	p.seenCount = min(p.seenCount+p.blockSize, maxSampleWeight*denseSampleCount)
	beforeCount := rand.N(p.blockSize)
	p.skipCount, p.afterCount = p.afterCount+beforeCount, p.blockSize-beforeCount-1
	return taken
}

// sampleTask is takeSample for a task of l that is being accepted. It returns the task to queue.
func (p *sampler) sampleTask(l *lane, t task) task {
	sampled, taken := addHeader(l, t), p.takeSample(l.sched)
	sampled.getHeader().acceptedAt.Store(int64(taken.acceptedAt))
	sampled.getHeader().sampleWeight.Store(taken.sampleWeight)
	return sampled
}
