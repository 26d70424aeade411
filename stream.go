package gmp

import (
	"context"
	"errors"
	"iter"
	"time"
	"unsafe"
)

// A StreamOption configures [Stream], [Stream2] or [StreamChan]. The zero
// StreamOption changes nothing.
type StreamOption struct {
	window      int
	isUnordered bool
}

// WithWindow sets how many items a stream may have read and not yet yielded, from
// 1 up. That bounds its memory, and how many items run at once.
//
// The default is at least 32, depends on the executor, and follows its SetLimit:
//
//   - On [New] it is 256, or twice the procs if that is more, but at most twice the limit.
//     A caller that is no task reads only as far into it as keeps the procs busy.
//   - On a pool, or a lane with a limit of its own, it is twice that limit, so that the
//     stream can fill it. If the limit is [Unbounded], it is 8,192.
func WithWindow(n int) StreamOption {
	checkAtLeast("WithWindow", "n", n, 1)
	return StreamOption{window: n}
}

// Unordered makes a stream yield results as they finish, so that one slow item
// delays no other.
func Unordered() StreamOption { return StreamOption{isUnordered: true} }

// Stream calls fn for each value of in, in parallel on e, and yields the results
// in the order of the input. It reads in on the caller's goroutine, a window ahead,
// so a result may wait for further input; for a live source, use [StreamChan].
//
// The first error in that order is yielded last: fn's, a [*PanicError], ctx's,
// or [ErrClosed]. After an error or a break, Stream cancels fn's context, skips
// the items that have not started, and waits for those that have. If ctx is canceled
// by the time in ends, that is an error, since in may have ended early. After success,
// fn's context lasts as long as ctx, so a result that depends on it stays usable.
func Stream[T, R any](ctx context.Context, e *Executor, in iter.Seq[T], fn func(context.Context, T) (R, error), opts ...StreamOption) iter.Seq2[R, error] {
	e.checkArgs(ctx, in == nil || fn == nil, "Stream")
	return newStream(ctx, e, fn, opts, func(s *stream[T, R]) { in(s.feed) })
}

// Stream2 is [Stream] for a source that can fail, such as another stream, so that
// stages chain. The source's error is yielded in its position in the order, and ends
// the stream.
//
// Stages that are chained directly to a [StreamChan] yield each result as soon as it is
// ready. With an iterator of your own in between, such as a filter, a result may wait
// for the next input. Behind a live source, filter in the last loop instead, or send
// to a channel and read that with [StreamChan].
func Stream2[T, R any](ctx context.Context, e *Executor, in iter.Seq2[T, error], fn func(context.Context, T) (R, error), opts ...StreamOption) iter.Seq2[R, error] {
	e.checkArgs(ctx, in == nil || fn == nil, "Stream2")
	return newStream(ctx, e, fn, opts, func(s *stream[T, R]) {
		defer context.AfterFunc(ctx, s.changed.notify)() // The previous stage does not watch this context.
		feed := func(value T, err error) bool {
			if s.inputErr == nil {
				s.inputErr = err
			}
			return s.feed(value)
		}
		reader := &getLocal().reader
		defer reader.store(reader.load())
		reader.store(&stageReader{s, getClosure(feed)})
		in(feed)
	})
}

// StreamChan is [Stream] for a live source: a pool with jobs in and results out. It
// yields each result, and notices an error or the cancellation of ctx, as soon as it can,
// however long in is idle. It ends when in is closed and drained. It receives only
// when its window has capacity, and not at all after it has ended.
func StreamChan[T, R any](ctx context.Context, e *Executor, in <-chan T, fn func(context.Context, T) (R, error), opts ...StreamOption) iter.Seq2[R, error] {
	e.checkArgs(ctx, fn == nil, "StreamChan")
	if in == nil {
		panic("gmp: StreamChan: nil channel")
	}
	return newStream(ctx, e, fn, opts, func(s *stream[T, R]) {
		for value, ok := s.receive(in); ok && s.feed(value); {
			value, ok = s.receive(in)
		}
	})
}

// A stream is one iteration of any of the three forms. Apart from streamWork, it belongs to
// its reader, which is the goroutine that ranges over it.
//
// An item's path: the source calls feed, which adds the item to the buffer. A runner starts it
// in runChunk, and stores its outcome. The reader takes that in yieldUntilReadable, and yields it.
type stream[T, R any] struct {
	streamWork[T, R]
	_          cacheLinePad
	progress   signal // Chained stages share the last one's.
	yield      func(R, error) bool
	next       stage // The stream that reads this one, or nil.
	window     int   // Zero for the default.
	isInternal bool
	helper     helper

	readStartedAt time.Duration // When the last read began, if items are long.
	isDraining    bool          // No more input will be read.
	isCanceled    bool          // The reader has seen the context's cancellation.
	inputErr      error         // Why reading stopped. It is yielded after the items.
	hasEnded      bool          // Nothing more may be yielded.
}

// A stage is a stream as the previous stage sees it. The stages of a pipeline share their
// reader's goroutine. While an early stage waits, the later ones are further up its stack
// and can yield nothing, so it serves them.
type stage interface {
	// serve yields the results that are ready, here and in the later stages. It returns an
	// error once no more input is needed, which the previous stage must yield as its last.
	serve() error
	hasEvents() bool // It reports whether serve has something to do.
	help(h *helper) bool
	getProgress() *signal
}

// A stageReader lets a stream recognize that it yields directly to a Stream2: an iterator
// learns nothing of its caller but the yield function. With another iterator in between, it
// must not serve that stage, because the iterator may hold a lock that the loop's body needs.
type stageReader struct {
	stage stage
	yield unsafe.Pointer
}

// errStageEnded says that a stream has ended, or will at the error of an item that it holds.
// It never reaches the user.
var errStageEnded = errors.New("gmp: the next stage needs no more input")

// newStream returns a stream whose input comes from read, which calls feed.
func newStream[T, R any](ctx context.Context, e *Executor, fn func(context.Context, T) (R, error), opts []StreamOption, read func(*stream[T, R])) iter.Seq2[R, error] {
	var options StreamOption
	for _, opt := range opts {
		options.isUnordered = options.isUnordered || opt.isUnordered
		if opt.window > 0 {
			options.window = opt.window
		}
	}
	return func(yield func(R, error) bool) {
		local := findLocal(getCurrentGoroutine())
		s := &stream[T, R]{
			lane: &e.lane, ctx: &callContext{Context: ctx}, pc: getFuncPC(fn), isInlineLimited: true,
			fn: fn, isUnordered: options.isUnordered, window: options.window, yield: yield,
			isInternal: local.findWorker(e.sched) != nil, helper: helper{ctx: ctx, local: local},
		}
		s.work, s.changed = &s.streamWork, &s.progress
		if local != nil {
			if reader := local.reader.load(); reader != nil && reader.yield == getClosure(yield) {
				s.next, s.changed = reader.stage, reader.stage.getProgress()
			}
		}
		hasSucceeded := false
		defer func() { s.close(hasSucceeded) }()
		read(s)
		if s.inputErr == nil {
			s.inputErr = ctx.Err() // The source may have ended early because of it.
		}
		s.isDraining = true
		if s.yieldUntilReadable() && s.inputErr != nil {
			s.emit(outcome[R]{err: s.inputErr})
		}
		hasSucceeded = !s.hasEnded
	}
}

// feed adds an item, and reports whether to read another.
func (s *stream[T, R]) feed(value T) bool {
	if s.inputErr != nil || s.hasEnded {
		return false
	}
	if s.inputErr = s.ctx.Context.Err(); s.inputErr == nil && !s.lane.accepts(s.isInternal) {
		s.inputErr = ErrClosed
	}
	if s.inputErr != nil {
		s.inputErr = s.lane.reject(nil, s.inputErr)
		return false
	}
	s.mu.Lock()
	s.addItem(value)
	isReadable := !s.hasOutcome() && s.isReadable()
	s.unlockAndRecruit(s.queuedCount == 0 && !s.hasFailed.Load())
	return (isReadable || s.yieldUntilReadable()) && !s.hasFailed.Load()
}

// receive returns the next value of in, and yields results while there is none.
func (s *stream[T, R]) receive(in <-chan T) (value T, isOpen bool) {
	for isReceived := false; !isReceived; {
		if s.inputErr = s.ctx.Context.Err(); s.inputErr != nil {
			return value, false
		}
		if s.next == nil || !s.next.hasEvents() {
			select {
			case value, isOpen = <-in:
				return value, isOpen
			default:
			}
		}
		if s.inputErr = s.serve(); s.inputErr != nil {
			return value, false
		}
		value, isOpen, isReceived = s.wait(in)
	}
	return value, isOpen
}

func (s *stream[T, R]) serve() error {
	if !s.yieldUntilReadable() || s.hasFailed.Load() || !s.serveNext() {
		return errStageEnded
	}
	return s.ctx.Context.Err() // This follows the yields, since the loop's body may cancel the context.
}

// serveNext reports false if the stream has ended.
func (s *stream[T, R]) serveNext() bool {
	if s.next != nil {
		if err := s.next.serve(); err != nil {
			s.emit(outcome[R]{err: err})
		}
	}
	return !s.hasEnded
}

func (s *stream[T, R]) emit(o outcome[R]) {
	s.hasEnded = true // It stays so if the loop's body panics.
	s.hasEnded = !s.yield(o.result, o.err) || o.err != nil
}

// yieldUntilReadable yields the results that are ready, and waits for more until isReadable. It
// reports false if the stream has ended.
//
// Workers would run out of long items while a slow loop body worked through many results. So
// once yielding has taken longer than the last read did, reading comes first.
func (s *stream[T, R]) yieldUntilReadable() bool {
	var now, readDueAt time.Duration
	for !s.hasEnded {
		s.mu.Lock()
		if s.itemTime >= defaultQuantum {
			now = s.lane.sched.now()
			if readDueAt == 0 {
				readDueAt = now + (now - s.readStartedAt)
			}
		}
		switch hasOutcome := s.hasOutcome(); {
		case (!hasOutcome || now > readDueAt) && s.isReadable():
			s.mu.Unlock()
			s.readStartedAt = now
			return true
		case hasOutcome:
			o := s.takeOutcome()
			s.mu.Unlock()
			s.emit(o)
		default:
			s.mu.Unlock()
			if s.serveNext() {
				s.wait(nil)
			}
		}
	}
	return false
}

// wait returns when something may have changed. With a nil in, the reader is waiting for isReadable.
func (s *stream[T, R]) wait(in <-chan T) (value T, isOpen, isReceived bool) {
	h, parent := &s.helper, s.ctx.Context
	var canceled <-chan struct{}
	if err := parent.Err(); err == nil {
		canceled = parent.Done()
	} else if !s.isCanceled || in != nil {
		s.isCanceled = true
		s.skipUnstarted(err)
		return value, false, false
	}
	progress := s.changed.listen()
	var resized <-chan struct{}
	if in == nil && s.window == 0 {
		resized = s.lane.sched.limitChanged.listen()
	}
	s.mu.Lock()
	hasEvents := s.hasOutcome() || in == nil && s.isReadable() || in != nil && s.hasFailed.Load()
	s.mu.Unlock()
	if !hasEvents && (s.next == nil || !s.next.hasEvents()) && (!h.isTask() || !s.help(h)) {
		value, isOpen, isReceived = sleep(h, canceled, progress, resized, in)
	}
	h.finishRequest()
	return value, isOpen, isReceived
}

// help runs an item of this stage or a later one, if only the reader can, and reports whether it did.
func (s *stream[T, R]) help(h *helper) bool {
	if s.next != nil && s.next.help(h) {
		return true
	}
	s.mu.Lock()
	isStalled := s.runningCount == 0 && s.countUnstarted() > 0
	s.mu.Unlock()
	if !isStalled {
		return false
	}
	t := s.findQueued()
	return t != nil && h.tryRun(t)
}

func (s *stream[T, R]) hasEvents() bool {
	s.mu.Lock()
	hasOutcome := s.hasOutcome()
	s.mu.Unlock()
	return hasOutcome || s.hasFailed.Load() || s.ctx.Context.Err() != nil || s.next != nil && s.next.hasEvents()
}

func (s *stream[T, R]) getProgress() *signal { return s.changed }

// isReadable reports whether the window has capacity for another item or, once the stream is
// draining, whether none is left. Requires mu.
func (s *stream[T, R]) isReadable() bool {
	const minWindow, usualWindow, unboundedWindow = 32, 256, 8192
	const readAheadTime = time.Millisecond
	count := int(s.addedCount - s.takenCount)
	if s.isDraining {
		return count == 0
	}
	if s.window > 0 {
		return count < s.window
	}
	limit, isExplicit := s.lane.getTightestLimit()
	coreCount, unstartedCount := int(s.lane.sched.coreCount.Load()), s.countUnstarted()
	switch {
	case isExplicit && limit > Unbounded/2:
		return count < unboundedWindow
	case isExplicit:
		return count < max(minWindow, 2*limit)
	case count >= max(minWindow, 2*min(limit, max(usualWindow/2, coreCount))):
		return false
	// An unstarted item costs memory, and serves only to keep a proc busy until the reader's next
	// turn. A task reads further, since it cannot read while it runs an item itself.
	case s.isInternal || unstartedCount < 2*coreCount:
		return true
	case s.startedCount == 0:
		return unstartedCount < minWindow
	}
	return s.finishedCount > 0 && s.itemTime*time.Duration(unstartedCount) < readAheadTime*time.Duration(coreCount)
}

// close skips the items that have not started, and waits for those that have.
func (s *stream[T, R]) close(hasSucceeded bool) {
	if !hasSucceeded {
		s.ctx.cancel(nil)
	}
	s.skipUnstarted(context.Canceled)
	_ = sleepUntil(context.Background(), s.changed, s.isIdle) // It fails only with its context.
	s.mu.Lock()
	s.cells = nil // A tombstone may keep the stream reachable.
	s.mu.Unlock()
}
