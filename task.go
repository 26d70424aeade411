package gmp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync/atomic"
)

var (
	// ErrClosed is the error of a task that was rejected because the executor is
	// closed or closing, or that an expired [Executor.Shutdown] dropped.
	ErrClosed = errors.New("gmp: executor is closed")
	// ErrFull is the error of [Executor.TryGo] and similar calls when a task cannot
	// start and the queue is full.
	ErrFull = errors.New("gmp: queue is full")
	// ErrGoexit is the error of a task that ended by calling [runtime.Goexit].
	ErrGoexit = errors.New("gmp: task called runtime.Goexit")
)

// A task is an entry in a queue or a ring: a funcTask or a headerTask.
type task interface {
	getHeader() *header // It returns nil for a funcTask.
}

// A funcTask is a function passed to Go or TryGo. It fits in an interface without an
// allocation, and only its queue entry refers to it.
type funcTask func()

func (funcTask) getHeader() *header { return nil }

// A headerTask may be reachable from a queue and from a waiter at once. Whoever claims
// it calls finish exactly once, after run unless the task is dropped. If its entry is
// still in a queue, that is a tombstone, and is skipped.
type headerTask interface {
	task
	run(ctx context.Context, w *worker) error
	// finish receives run's error, a *PanicError, ErrGoexit, or the reason for a drop.
	// w is the worker if that is now between tasks, and otherwise nil. No lock is held.
	finish(w *worker, err error)
	// getPC returns the code address of the user's function, which names a slow task.
	getPC() uintptr
}

// A taskState says where a headerTask is, and so which count a claim must correct.
type taskState = uint32

const (
	taskQueued     taskState = iota // In a queue or a ring, or about to be. Anyone may claim it.
	taskClaimed                     // Started, dropped or rejected.
	taskDeferred                    // Accepted, and waiting for its limiter.
	taskDelayed                     // Accepted, and waiting for its time.
	taskDependent                   // Accepted, and waiting for its dependencies.
	taskUnaccepted                  // Waiting for its limiter, while its submitter is blocked.
)

// A header is the scheduler's part of a headerTask.
type header struct {
	lane *lane
	// The claimer clears ctx, so that the task's stack is its only reference and the
	// goroutineleak profile can report a task that is blocked on it.
	ctx     context.Context
	watch   *watch   // Set if ctx's cancellation must be noticed before the task starts.
	limiter *limiter // Set for a keyed task, and for a member of a group with a limit.
	state   atomic.Uint32
	// A sampled task stands for sampleWeight tasks. These are atomic because a waiter
	// may claim a group's member while it is being accepted.
	sampleWeight atomic.Uint32
	acceptedAt   atomic.Int64

	skipsCanceled                   bool // It is dropped if ctx is canceled before it starts.
	isUncounted                     bool // It was never submitted, so it is neither counted nor dropped.
	hasLimiterSlot, isOverQueueSize bool // Guarded by limiter.mu.
}

func (h *header) getHeader() *header { return h }

// init must precede any other goroutine's access to t, whose header h is.
func (h *header) init(ctx context.Context, l *lane, t headerTask) {
	h.lane, h.ctx = l, ctx
	if l.skipsCanceled && ctx.Done() != nil {
		h.skipsCanceled, h.watch = true, newWatch(ctx, t)
	}
}

func (h *header) claim() bool     { return h.state.CompareAndSwap(taskQueued, taskClaimed) }
func (h *header) isClaimed() bool { return h.state.Load() == taskClaimed }

func isTombstone(t task) bool {
	h := t.getHeader()
	return h != nil && h.isClaimed()
}

func isReleased(t headerTask) bool { return t.getHeader().state.Load() <= taskClaimed }

// releaseSlots must precede the notification of the task's waiter, which may submit
// another task at once and expects the limiter's slot and w's to be available.
func (h *header) releaseSlots(w *worker) {
	if h.limiter != nil {
		h.limiter.finishTask(w, h)
	}
	if w != nil && w.next == nil && w.ring.len() == 0 {
		w.setVacant(true)
	}
}

// A wrappedTask is a funcTask that needs a header: it is sampled, timed or keyed.
type wrappedTask struct {
	header
	fn funcTask
}

func addHeader(l *lane, t task) headerTask {
	if fn, isPlain := t.(funcTask); isPlain {
		return &wrappedTask{lane: l, ctx: context.Background(), fn: fn}
	}
	return t.(headerTask)
}

func (t *wrappedTask) run(context.Context, *worker) error { t.fn(); return nil }
func (t *wrappedTask) finish(w *worker, _ error)          { t.fn = nil; t.releaseSlots(w) }
func (t *wrappedTask) getPC() uintptr                     { return getFuncPC(t.fn) }

// A contextTask is a function passed to GoContext or GoAfter.
type contextTask struct {
	header
	fn func(context.Context)
}

func (t *contextTask) run(ctx context.Context, _ *worker) error { t.fn(ctx); return nil }
func (t *contextTask) finish(w *worker, _ error)                { t.fn = nil; t.releaseSlots(w) }
func (t *contextTask) getPC() uintptr                           { return getFuncPC(t.fn) }

// A PanicError is a panic that ended a task. It goes to the panic handler, and
// to whoever waits for the task.
type PanicError struct {
	// Value is what was passed to panic.
	Value any
	// Stack is the stack of the panicking goroutine, as [debug.Stack] formats it.
	Stack []byte
}

// Error returns the value, without the stack.
func (p *PanicError) Error() string { return "gmp: task panicked: " + formatValue(p.Value) }

// Unwrap returns Value if it is an error, and nil otherwise.
func (p *PanicError) Unwrap() error {
	err, _ := p.Value.(error)
	return err
}

// formatValue formats a user's value, whose methods may panic in a way that package
// fmt does not recover from.
func formatValue(value any) (text string) {
	defer func() {
		if recover() != nil {
			text = fmt.Sprintf("a %T that cannot be printed", value)
		}
	}()
	return fmt.Sprint(value)
}

// reportPanic converts a recovered value to a *PanicError, and passes it to l's handler
// unless it was reported where it first occurred. The deferred function must call it,
// while the panicking stack still exists. l is nil for a zero Group.
func reportPanic(l *lane, value any) *PanicError {
	if p, ok := value.(*PanicError); ok && p != nil {
		if p.Stack != nil {
			return p
		}
		value = p.Value
	}
	p := &PanicError{Value: value, Stack: debug.Stack()}
	var laneSettings settings
	if l != nil {
		laneSettings = l.settings
		l.sched.mu.Lock()
		l.addTotals(func(t *totals) { t.panickedCount++ })
		l.sched.mu.Unlock()
	}
	Block(func() { // A log may be slow.
		defer crashOnPanic()
		if laneSettings.panicHandler != nil {
			laneSettings.panicHandler(p)
			return
		}
		slog.Error("gmp: task panicked", "executor", laneSettings.name, "value", formatValue(p.Value), "stack", string(p.Stack))
	})
	return p
}

// crashOnPanic is deferred around a handler. It panics on a new goroutine, because a
// waiting task lower on this stack would recover the panic.
func crashOnPanic() {
	if value := recover(); value != nil {
		message := fmt.Sprintf("gmp: a handler panicked: %s\n\n%s", formatValue(value), debug.Stack())
		go func() { panic(message) }()
		select {}
	}
}

// runGuarded calls run, and then finish, whether run returns, panics or calls Goexit.
func runGuarded(l *lane, run func() error, finish func(error)) {
	hasReturned := false
	defer func() {
		if hasReturned {
			return
		}
		err := ErrGoexit
		defer func() { finish(err) }() // The panic handler may call Goexit.
		if value := recover(); value != nil {
			err = reportPanic(l, value)
		}
	}()
	err := run()
	hasReturned = true
	finish(err)
}

// A failure is an error with its rank, so that two can be compared under a lock without
// calling the methods of either.
type failure struct {
	err     error
	isPanic bool
}

// newFailure accepts nil. An error whose methods panic ranks as an ordinary error.
func newFailure(err error) (f failure) {
	f.err = err
	if err != nil {
		defer func() { _ = recover() }()
		_, f.isPanic = errors.AsType[*PanicError](err)
	}
	return f
}

// merge returns f, unless it is nil or only later is a panic.
func (f failure) merge(later failure) failure {
	if f.err == nil || later.isPanic && !f.isPanic {
		return later
	}
	return f
}
