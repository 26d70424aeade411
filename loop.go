package gmp

import (
	"context"
	"sync/atomic"
)

// cancelCheckInterval is how many items a loop runs between checks of its context, if that
// many fit in a chunk. It checks longer items one by one.
const cancelCheckInterval = 32

// A loop shares the items 0 to n-1 among runners, which take chunks from the front as they need
// them. The caller is the first runner, if it can be. A chunk may turn out slow, so a runner
// that finds nothing left preempts the others, which return what they have not started.
type loop struct {
	runnerSet
	body         loopBody
	isCancelable bool
	progress     signal

	// runnerSet.mu guards these.
	remaining  indexRange
	returned   []indexRange  // None is empty.
	splittable list[*runner] // Runners whose chunk has several items.
	failure    failure
}

// A loopBody runs at least one item, from lo until hi, an error, or statePreempted in state.
// It returns the first item that it did not run.
type loopBody func(ctx context.Context, state *atomic.Uint32, lo, hi int) (next int, err error)

type indexRange struct{ lo, hi int }

func (r indexRange) len() int { return r.hi - r.lo }

func runLoop(ctx context.Context, e *Executor, n int, pc uintptr, hasLargeItems bool, body loopBody) error {
	if err := ctx.Err(); n == 0 {
		return err
	} else if err != nil {
		return e.reject(nil, err)
	}
	l := &loop{lane: &e.lane, ctx: &callContext{Context: ctx}, pc: pc, hasLargeItems: hasLargeItems, body: body, remaining: indexRange{0, n}}
	l.work, l.changed, l.isCancelable = l, &l.progress, ctx.Done() != nil
	l.runToCompletion(ctx)
	l.mu.Lock() // A runner that is being dropped may still be finishing.
	first := l.failure
	l.mu.Unlock()
	if first.err != nil {
		l.ctx.cancel(first.err)
		return first.err
	}
	return ctx.Err()
}

// runToCompletion returns once no item is running, even if one that the caller ran has called Goexit.
func (l *loop) runToCompletion(ctx context.Context) {
	defer func() {
		_ = await(context.Background(), l, helpEagerly) // It fails only with its context.
		l.retractQueued()
	}()
	err, first := ErrFull, l.newRunner()
	if w := l.lane.sched.findWorker(); w == nil {
		run := func() error {
			err := first.run(l.ctx, getCurrentWorker())
			if err == nil && l.hasOnlyCaller() {
				l.retractQueued() // This is cheapest while the runner is in the caller's ring.
			}
			return err
		}
		err = l.lane.runInCaller(ctx, &taskCall{ctx: l.ctx, pc: l.pc}, modeTry, run, func(err error) { first.finish(nil, err) })
	} else if w.activeLane == l.lane {
		err, first.isUncounted = nil, true
		w.runAsCurrent(func() { w.runNested(first) })
		w.adoptLabels(ctx)
	}
	if err == ErrFull { //nolint:errorlint // runInCaller returns this value itself.
		l.mu.Lock()
		l.unlockAndRecruit(true)
		err = nil
	}
	if err == nil {
		err = await(ctx, l, helpEagerly)
	}
	if err != nil {
		l.fail(err)
	}
}

// hasOnlyCaller reports whether every item has run, and the caller is the last runner.
func (l *loop) hasOnlyCaller() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.runningCount == 1 && !l.hasUnstarted()
}

func (l *loop) runChunk(r *runner, size int) (count int, err error) {
	chunk := l.takeChunk(r, size)
	step, next := chunk.len(), chunk.lo
	if l.isCancelable {
		step = 1
		if size >= cancelCheckInterval {
			step = cancelCheckInterval
		}
	}
	for state := &r.worker.state; next < chunk.hi; {
		if err = l.ctx.Context.Err(); err == nil {
			next, err = l.body(l.ctx, state, next, next+min(step, chunk.hi-next))
		}
		if err != nil {
			l.fail(err)
			return 0, err
		}
		if next < chunk.hi && state.Load()&statePreempted != 0 {
			l.returnChunk(indexRange{next, chunk.hi})
			break
		}
	}
	return next - chunk.lo, nil
}

// takeChunk returns up to size items. It keeps a runner queued while any other item is
// unstarted, even in this chunk: if no running runner asks for them, that one will.
func (l *loop) takeChunk(r *runner, size int) (chunk indexRange) {
	l.mu.Lock()
	source := &l.remaining
	if len(l.returned) > 0 {
		source = &l.returned[len(l.returned)-1]
		size = min(size, (source.len()+1)/2) // Another runner has asked for a part.
	}
	chunk = indexRange{source.lo, source.lo + min(size, source.len())}
	source.lo = chunk.hi
	if source != &l.remaining && source.len() == 0 {
		popLast(&l.returned)
	}
	l.splittable.setMember(&r.node, chunk.len() > 1)
	if chunk.len() == 0 {
		l.preemptRunners()
	}
	l.unlockAndRecruit(l.queuedCount == 0 && (chunk.len() > 1 || l.hasUnstarted()))
	return chunk
}

func (l *loop) returnChunk(rest indexRange) {
	l.mu.Lock()
	if l.failure.err == nil {
		l.returned = append(l.returned, rest)
	}
	l.mu.Unlock()
}

// fail abandons the unstarted items, and cancels the running ones' context.
func (l *loop) fail(err error) {
	f := newFailure(err)
	l.mu.Lock()
	l.abandon(f)
	l.mu.Unlock()
	l.ctx.cancel(err)
}

func (l *loop) isDone() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.hasUnstarted() && l.runningCount == 0
}

func (l *loop) getSignals() (done, queued *signal) { return l.changed, l.changed }

// The following methods require mu.

func (l *loop) hasUnstarted() bool { return l.remaining.len() > 0 || len(l.returned) > 0 }

func (l *loop) preemptRunners() {
	for r := range l.splittable.all {
		r.worker.state.Or(statePreempted)
		r.node.unlink()
	}
}

func (l *loop) abandon(f failure) {
	l.failure, l.remaining, l.returned = l.failure.merge(f), indexRange{}, nil
	l.preemptRunners()
}

// finishRunner ignores a runner's drop unless items were left for it.
func (l *loop) finishRunner(r *runner, reason failure) bool {
	r.node.unlink()
	if reason.err != nil && (r.worker != nil || l.hasUnstarted()) {
		l.abandon(reason)
		// A panic, a Goexit or a drop has not passed through fail, and no user code may run under mu.
		l.mu.Unlock()
		l.ctx.cancel(reason.err)
		l.mu.Lock()
	}
	return l.hasUnstarted()
}
