package gmp

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// Race submits every task to e, and returns the first success as soon as there is one. It
// cancels the other tasks' contexts and skips those that have not started. The winner's
// context stays alive, so a result that depends on it, such as an HTTP body, stays usable.
//
// If every task fails, Race returns their errors in the order of the tasks, joined by
// [errors.Join]. If ctx is canceled first, it returns ctx's error. It does not wait for the
// losers, but [Executor.Wait] and [Executor.Close] do. Their results are discarded.
//
// A task may call it at any limit: with no slot free, the caller runs the tasks in order, and
// returns only when the one that it is running has.
func Race[T any](ctx context.Context, e *Executor, tasks ...func(context.Context) (T, error)) (T, error) {
	e.checkArgs(ctx, false, "Race")
	checkAtLeast("Race", "len(tasks)", len(tasks), 1)
	for i, task := range tasks {
		if task == nil {
			panic(fmt.Sprintf("gmp: Race: nil task function at tasks[%d]", i))
		}
	}
	return runRace(ctx, e, 0, len(tasks), func(index int) func(context.Context) (T, error) { return tasks[index] })
}

// Hedge is a [Race] of up to maxAttempts calls of task that start one at a time: the next
// after delay, or at once when one fails. An attempt that is not yet due holds no slot. It
// cuts the tail latency of a request that is safe to repeat.
//
// With a delay of 0 or less, every attempt starts at once. A task that has to run an attempt
// itself, because no slot is free, starts no other until that has returned. So set the limit
// above the number of tasks that hedge at once.
func Hedge[T any](ctx context.Context, e *Executor, delay time.Duration, maxAttempts int, task func(context.Context) (T, error)) (T, error) {
	e.checkArgs(ctx, task == nil, "Hedge")
	checkAtLeast("Hedge", "maxAttempts", maxAttempts, 1)
	return runRace(ctx, e, delay, maxAttempts, func(int) func(context.Context) (T, error) { return task })
}

// A race is one call of Race or Hedge. Its caller submits the attempts.
type race[T any] struct {
	changed     signal
	winner      atomic.Pointer[attempt[T]]
	failedCount atomic.Int64
	isDue       atomic.Bool // The delay since the last attempt has passed.
	seenCount   int64       // Failures that the caller has reacted to.

	mu       spinLock // Guards attempts against the winner, which cancels them.
	attempts []*attempt[T]
}

type attempt[T any] struct {
	Future[T]
	race    *race[T]
	context *callContext
}

func runRace[T any](ctx context.Context, e *Executor, delay time.Duration, maxAttempts int, getTask func(index int) func(context.Context) (T, error)) (value T, err error) {
	if err := ctx.Err(); err != nil {
		return value, e.reject(nil, err)
	}
	r := new(race[T])
	var timer *time.Timer
	defer func() {
		if timer != nil {
			timer.Stop()
		}
		r.cancelLosers()
	}()
	for r.isDue.Store(true); err == nil; err = await(ctx, r, helpIfNeeded) {
		if winner := r.winner.Load(); winner != nil {
			return winner.value, nil
		}
		hasFailure := r.failedCount.Load() > r.seenCount
		if hasFailure {
			r.seenCount++
		}
		if err = ctx.Err(); err != nil {
			break
		}
		if r.seenCount == int64(maxAttempts) {
			return value, r.joinErrors()
		}
		if isDue := r.isDue.Swap(false); len(r.attempts) == maxAttempts || !isDue && !hasFailure {
			continue
		}
		r.submitAttempt(ctx, &e.lane, getTask(len(r.attempts)))
		switch {
		case len(r.attempts) == maxAttempts:
		case delay <= 0:
			r.isDue.Store(true)
		case timer == nil:
			timer = time.AfterFunc(delay, func() { r.isDue.Store(true); r.changed.notify() })
		default:
			timer.Reset(delay)
		}
	}
	return value, err
}

func (r *race[T]) submitAttempt(ctx context.Context, l *lane, task func(context.Context) (T, error)) {
	a := &attempt[T]{fn: task, race: r, context: &callContext{Context: ctx}}
	a.lane, a.ctx, a.skipsCanceled = l, a.context, true
	r.mu.Lock()
	isWon := r.winner.Load() != nil
	if !isWon {
		r.attempts = append(r.attempts, a)
	}
	r.mu.Unlock()
	if isWon {
		return
	}
	// A win cancels the attempt's context, which ends a wait for capacity.
	if err := l.submit(a.context, a, 0); err != nil {
		a.finish(nil, err)
	}
}

func (a *attempt[T]) finish(w *worker, err error) {
	r := a.race
	a.setResult(w, err)
	if err != nil {
		r.failedCount.Add(1)
	} else if r.winner.CompareAndSwap(nil, a) {
		r.cancelLosers()
	}
	r.changed.notify()
}

// cancelLosers is called by the winner, and by the caller when it returns.
func (r *race[T]) cancelLosers() {
	r.mu.Lock()
	attempts, winner := r.attempts, r.winner.Load()
	r.mu.Unlock()
	for _, a := range attempts {
		if a != winner {
			a.context.cancel(nil)
			if !a.isClaimed() {
				a.lane.cancelTask(a, context.Canceled)
			}
		}
	}
}

func (r *race[T]) joinErrors() error {
	errs := make([]error, len(r.attempts))
	for i, a := range r.attempts {
		errs[i] = a.err
	}
	return errors.Join(errs...)
}

func (r *race[T]) isDone() bool {
	return r.winner.Load() != nil || r.isDue.Load() || r.failedCount.Load() > r.seenCount
}

func (r *race[T]) getSignals() (done, queued *signal) { return &r.changed, nil }

func (r *race[T]) findQueued() headerTask {
	for _, a := range r.attempts {
		if !a.isClaimed() {
			return a
		}
	}
	return nil
}
