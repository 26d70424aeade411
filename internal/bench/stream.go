package bench

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/gmp/gmp"
)

// A Stream passes items from Source through parallel Stages to a sequential Sink.
type Stream struct {
	Source iter.Seq[int]
	Stages []func(int) int
	Sink   func(int)
	// FromChannel means that Source can block, so gmp reads it from a channel.
	FromChannel bool
	Unordered   bool
	// WorkerCount is a peer's number of goroutines for each stage.
	WorkerCount int

	// queueSize is the channel pool's. Short items need a large one for speed, and
	// large items a small one for memory.
	queueSize int
	window    int // If not 0, gmp's window for each stage.
}

// A StreamLibrary is a peer in the stream rows.
type StreamLibrary struct {
	Name string
	Run  func(Stream)
}

// SourceBufferSize is the capacity of the channel of a Stream with FromChannel set.
const SourceBufferSize = 64

// SendToChannel sends the converted items of source to a channel, from a new goroutine.
func SendToChannel[T any](source iter.Seq[int], bufferSize int, convert func(int) T) <-chan T {
	items := make(chan T, bufferSize)
	go func() {
		defer close(items)
		for item := range source {
			items <- convert(item)
		}
	}()
	return items
}

// ApplyStages runs every stage on item, for the peers that do not chain stages.
func (s Stream) ApplyStages(item int) int {
	for _, stage := range s.Stages {
		item = stage(item)
	}
	return item
}

// RunUnordered submits each item to p, whose tasks call Sink under a mutex, and closes p.
func (s Stream) RunUnordered(p Pool) {
	var sinkMu sync.Mutex
	for item := range s.Source {
		p.Submit(func() {
			result := s.ApplyStages(item)
			sinkMu.Lock()
			defer sinkMu.Unlock()
			s.Sink(result)
		})
	}
	p.Close()
}

func (s Stream) runOnGmp(ctx context.Context, e *gmp.Executor) {
	var options []gmp.StreamOption
	if s.Unordered {
		options = append(options, gmp.Unordered())
	}
	if s.window != 0 {
		options = append(options, gmp.WithWindow(s.window))
	}
	var results iter.Seq2[int, error]
	for _, stage := range s.Stages {
		fn := func(_ context.Context, item int) (int, error) { return stage(item), nil }
		switch {
		case results != nil:
			results = gmp.Stream2(ctx, e, results, fn, options...)
		case s.FromChannel:
			results = gmp.StreamChan(ctx, e, SendToChannel(s.Source, SourceBufferSize, func(item int) int { return item }), fn, options...)
		default:
			results = gmp.Stream(ctx, e, s.Source, fn, options...)
		}
	}
	for item, err := range results {
		Must(err)
		s.Sink(item)
	}
}

// runOnChannels preserves the order with a queue of result channels.
func (s Stream) runOnChannels() {
	p := openChannelPool(s.WorkerCount, s.queueSize)
	if s.Unordered {
		s.RunUnordered(p)
		return
	}
	defer p.Close()
	for result := range SendToChannel(s.Source, s.queueSize, func(item int) chan int {
		result := make(chan int, 1)
		p.Submit(func() { result <- s.ApplyStages(item) })
		return result
	}) {
		s.Sink(<-result)
	}
}

// forEachStreamPeer calls visit for the hand-written peer and for each library.
func (s *suite) forEachStreamPeer(visit func(name string, kind Kind, run func(Stream))) {
	visit("channel", HandWritten, Stream.runOnChannels)
	for _, library := range s.libraries.Streams {
		visit(library.Name, Library, library.Run)
	}
}

func (s *suite) newStreamContenders(stream Stream, from caller, options ...gmp.Option) []Contender {
	contenders := []Contender{from.newGmpContender(stream.runOnGmp, options...)}
	s.forEachStreamPeer(func(name string, kind Kind, run func(Stream)) {
		contenders = append(contenders, newPeerContender(name, kind, func() { run(stream) }))
	})
	return contenders
}

// newStream returns a stream of the numbers 0 to itemCount-1 with one stage.
func newStream(itemCount, workerCount int, stage func(int) int) Stream {
	return Stream{
		Source: func(yield func(int) bool) {
			for i := range itemCount {
				if !yield(i) {
					return
				}
			}
		},
		Stages:      []func(int) int{stage},
		Sink:        func(int) {},
		WorkerCount: workerCount,
		queueSize:   workerCount,
	}
}

func newShortItemStream(itemCount int) Stream {
	stream := newStream(scaleCount(itemCount), CountCores(), func(i int) int { return int(computeShortItem(i)) })
	stream.queueSize = min(itemCount, 256)
	return stream
}

// addStreamRows adds the streams. An operation is one whole stream.
func (s *suite) addStreamRows() {
	for _, itemCount := range []int{10, 10_000} {
		for _, from := range callers {
			s.addRow(fmt.Sprintf("Stream/n=%d,from=%s", itemCount, from),
				fmt.Sprintf("An ordered stream of %s items of 3 ns%s", formatCount(itemCount), from.describe()),
				s.newStreamContenders(newShortItemStream(itemCount), from)...)
		}
	}
	stream, work := newShortItemStream(2000), task10us.newWork()
	stream.Stages = []func(int) int{func(i int) int { work(); return i }}
	s.addRow("Stream/n=2000,task=10us", "An ordered stream of 2,000 items of 10 µs", s.newStreamContenders(stream, external)...)

	stream = newShortItemStream(10_000)
	stream.FromChannel = true
	s.addRow("StreamChan/ordered=true", "An ordered stream of 10,000 items of 3 ns from a channel", s.newStreamContenders(stream, external)...)
	stream.Unordered = true
	s.addRow("StreamChan/ordered=false", "An unordered stream of 10,000 items of 3 ns from a channel", s.newStreamContenders(stream, external)...)

	s.addSlowItemRow()
	s.addLowRateStreamRow()
	s.addCompetingStreamRow()
}

func (s *suite) addSlowItemRow() {
	const limit = 16
	itemCount, longSleep := scaleCount(1000), newSleep(50*time.Millisecond)
	sleepForItem := func(i int) int {
		if i%100 == 0 {
			gmp.Block(longSleep)
		} else {
			gmp.Block(sleepMillisecond)
		}
		return i
	}
	stream := newStream(itemCount, limit, sleepForItem)
	stream.Unordered = true
	reference := external.newGmpContender(func(ctx context.Context, e *gmp.Executor) {
		_, err := gmp.Map(ctx, e, slices.Collect(stream.Source), func(_ context.Context, i int) (int, error) { return sleepForItem(i), nil })
		Must(err)
	}, gmp.WithLimit(limit))
	reference.Name, reference.Kind = "gmp.Map", Reference
	s.addRow("StreamSlowItem", "An unordered stream of 1,000 sleeps, 16 at a time; 1 in 100 takes 50 ms, the rest 1 ms",
		append(s.newStreamContenders(stream, external, gmp.WithLimit(limit)), reference)...)
}

func (s *suite) addLowRateStreamRow() {
	sendTimes := make([]time.Time, scaleCount(30))
	var latencies []time.Duration
	stream := newStream(0, CountCores(), func(i int) int { return i })
	stream.FromChannel, stream.queueSize = true, 1
	stream.Source = func(yield func(int) bool) {
		for i := range sendTimes {
			if sendTimes[i] = time.Now(); !yield(i) {
				return
			}
			time.Sleep(2 * time.Millisecond)
		}
	}
	stream.Sink = func(i int) { latencies = append(latencies, time.Since(sendTimes[i])) }
	contenders := s.newStreamContenders(stream, external)
	for i, contender := range contenders {
		contenders[i].Run = func(opCount int) Metrics {
			latencies = nil
			contender.Run(opCount)
			return Metrics{P90: computePercentile(latencies, 90)}
		}
	}
	s.addRow("StreamLowRate", "Latency from source to sink of items that arrive 2 ms apart", contenders...)
}

// addCompetingStreamRow gives the two streams of a peer one semaphore.
func (s *suite) addCompetingStreamRow() {
	const limit = 4
	sleepForItem := func(i int) int { sleepMillisecond(); return i }
	measureSmallStream := func(run func(itemCount int)) Metrics {
		var largeStream sync.WaitGroup
		defer largeStream.Wait()
		largeStream.Go(func() { run(scaleCount(600)) })
		time.Sleep(scaleDuration(20 * time.Millisecond))
		return measureTime(1, func() { run(8) })
	}
	newGmpContender := func(name string, kind Kind, run func(e *gmp.Executor, itemCount int)) Contender {
		return Contender{Name: name, Kind: kind, Run: averageTrials(func() Metrics {
			e := gmp.NewPool(limit)
			defer e.Close()
			return measureSmallStream(func(itemCount int) { run(e, itemCount) })
		})}
	}
	contenders := []Contender{
		newGmpContender("gmp.NewPool", Gmp, func(e *gmp.Executor, itemCount int) {
			newStream(itemCount, limit, sleepForItem).runOnGmp(context.Background(), e)
		}),
		newGmpContender("gmp.For", Reference, func(e *gmp.Executor, itemCount int) {
			Must(gmp.For(context.Background(), e, itemCount, func(context.Context, int) error { sleepMillisecond(); return nil }))
		}),
	}
	s.forEachStreamPeer(func(name string, kind Kind, run func(Stream)) {
		slots := make(channelSemaphore, limit)
		stage := func(i int) int {
			slots <- struct{}{}
			defer func() { <-slots }()
			return sleepForItem(i)
		}
		contenders = append(contenders, Contender{Name: name, Kind: kind, Run: averageTrials(func() Metrics {
			return measureSmallStream(func(itemCount int) { run(newStream(itemCount, limit, stage)) })
		})})
	})
	s.addRow("StreamBesideStream", "A stream of 8 sleeps of 1 ms beside a stream of 600, with a shared limit of 4", contenders...)
}
