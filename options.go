package gmp

import (
	"context"
	"fmt"
	"io"
	"math"
	"time"
)

// Unbounded is a limit, a pool size or a queue size that is never reached.
const Unbounded = math.MaxInt

// defaultLimit is well under 10,000, the number of threads at which the runtime ends a program.
const defaultLimit = 4096

// An Option configures [New], [NewPool] or [Executor.NewLane]. Where two set the
// same thing, the later wins. The zero Option changes nothing.
type Option struct{ apply func(*config) }

// settings do not change once an executor is made.
type settings struct {
	name            string
	weight          int
	queueSize       int
	timeSlice       time.Duration
	idleTimeout     time.Duration
	panicHandler    func(*PanicError)
	slowTaskHandler func(SlowTask)
	skipsCanceled   bool
}

type config struct {
	settings
	procCount, limit int // Each is 0 if it is not set.
	traceWriter      io.Writer
	tracePeriod      time.Duration
}

func newDefaultConfig() config {
	return config{weight: 1, queueSize: 4096, timeSlice: 10 * time.Millisecond, idleTimeout: time.Second}
}

func (c *config) apply(opts []Option) *config {
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(c)
		}
	}
	return c
}

// WithName names the executor in [Stats], in [SlowTask] and in the log of a panic.
func WithName(name string) Option {
	return Option{func(c *config) { c.name = name }}
}

// WithProcs sets how many tasks compute at once. By default that follows
// GOMAXPROCS as it changes. It does not apply to a pool or a lane.
func WithProcs(n int) Option {
	checkAtLeast("WithProcs", "n", n, 1)
	return Option{func(c *config) { c.procCount = n }}
}

// WithLimit sets how many tasks may be in flight at once, computing or blocked.
// It is a hard bound. Without it, a lane has only its ancestors' limits.
//
// The default for [New] is 4,096: each task in a blocking system call takes a thread,
// and the runtime ends a program that has 10,000. If every slot is in use, a task that a
// task submitted is queued, and none has started or finished for 250 ms, that default rises
// until tasks make progress, unless they hold threads.
func WithLimit(n int) Option {
	checkLimit("WithLimit", "n", n)
	return Option{func(c *config) { c.limit = n }}
}

// WithQueueSize sets how many tasks may wait to start before [Executor.Go] waits
// and [Executor.TryGo] rejects. The default is 4,096. A task that could start at
// once needs no capacity, so with 0 only such a task is accepted. While a task is blocked,
// [New] also accepts one that will start on its proc. Callers of [Do] wait whatever
// the size; to reject a request, use [TrySubmit].
//
// A size up to 256 is exact. A larger queue is faster, because workers take
// tasks from it in batches, and those no longer count.
func WithQueueSize(n int) Option {
	checkAtLeast("WithQueueSize", "n", n, 0)
	return Option{func(c *config) { c.queueSize = n }}
}

// WithTimeSlice sets how long a task may compute, or wait outside [Block], at a stretch before it
// counts as slow. The default is 10 ms. [Block], [Yield] and this package's
// waits each end a stretch.
func WithTimeSlice(d time.Duration) Option {
	checkAtLeast("WithTimeSlice", "d", d, time.Nanosecond)
	return Option{func(c *config) { c.timeSlice = d }}
}

// WithIdleTimeout sets how long a worker with nothing to do is kept. The default
// is one second. A lane has no workers of its own, and ignores it.
func WithIdleTimeout(d time.Duration) Option {
	checkAtLeast("WithIdleTimeout", "d", d, 0)
	return Option{func(c *config) { c.idleTimeout = d }}
}

// WithPanicHandler sets the function that is called for each panic in a task, as it
// happens and on the task's goroutine. The default, and nil, log it through
// [log/slog]. Calls may overlap. A handler that panics crashes the program.
func WithPanicHandler(h func(*PanicError)) Option {
	return Option{func(c *config) { c.panicHandler = h }}
}

// WithSlowTaskHandler sets a function that is called once for each task that
// overruns the time slice: while it runs if the executor notices in time, else as it
// ends. Each call has a goroutine of its own, which [Executor.Close] waits for.
// A handler that panics crashes the program.
//
// To miss none, the executor then reads the clock twice for every task and every
// item of a loop.
func WithSlowTaskHandler(h func(SlowTask)) Option {
	return Option{func(c *config) { c.slowTaskHandler = h }}
}

// WithWeight sets a lane's share of time while it and its siblings have a backlog:
// time on a proc, or time in flight on a pool and while the parent's slots are all in use.
// The default is 1, which is also the weight of the parent's own tasks.
func WithWeight(n int) Option {
	checkAtLeast("WithWeight", "n", n, 1)
	return Option{func(c *config) { c.weight = n }}
}

// WithSkipCanceled drops a task whose context is canceled before it has started. Whoever
// waits for it gets the context's error, it counts as dropped, and its queue capacity goes to
// the next task that needs it. That holds for every call that takes a context, and
// for a group's members. Without it, an accepted task always runs.
func WithSkipCanceled() Option {
	return Option{func(c *config) { c.skipsCanceled = true }}
}

// WithSchedTrace writes [Stats.String] to w, a line every period while the
// executor is busy. Errors are ignored, and lines are skipped while a write is
// still under way. Lanes do not inherit it.
func WithSchedTrace(w io.Writer, every time.Duration) Option {
	if w == nil {
		panic("gmp: WithSchedTrace: nil writer")
	}
	checkAtLeast("WithSchedTrace", "the period every", every, time.Nanosecond)
	return Option{func(c *config) { c.traceWriter, c.tracePeriod = w, every }}
}

// Each public call checks its arguments with these before it changes anything.

func checkAtLeast[N int | time.Duration](caller, parameter string, value, minimum N) {
	if value < minimum {
		panic(fmt.Sprintf("gmp: %s: %s must be >= %v, got %v", caller, parameter, minimum, value))
	}
}

func checkLimit(caller, parameter string, value int) {
	if value < 1 {
		panic(fmt.Sprintf("gmp: %s: %s must be >= 1, got %d; for no limit, use gmp.Unbounded", caller, parameter, value))
	}
}

func checkFunc(isNil bool, caller string) {
	if isNil {
		panic("gmp: " + caller + ": nil task function")
	}
}

func checkContext(ctx context.Context, caller string) {
	if ctx == nil {
		panic("gmp: " + caller + ": nil context")
	}
}
