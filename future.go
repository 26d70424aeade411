package gmp

import (
	"cmp"
	"context"
	"sync/atomic"
)

// A Future is the result of a task given to [Submit], [SubmitKeyed], [SubmitWithDeps] or
// [Future.Then]. It always completes: with what the task returned, the reason that it was
// rejected or dropped, a [*PanicError], or [ErrGoexit].
type Future[T any] struct {
	futureState
	fn    func(context.Context) (T, error)
	value T
}

// A futureState is the part of a Future that does not depend on the result's type.
type futureState struct {
	header
	isCompleted atomic.Bool // The result is written before it is set, and read after.
	err         error
	done        signal
	graphNode
}

func newFuture[T any](ctx context.Context, l *lane, fn func(context.Context) (T, error)) *Future[T] {
	f := &Future[T]{fn: fn}
	f.init(ctx, l, f)
	return f
}

// Submit runs task on e, as [Executor.GoContext] does, and returns its result as a future.
func Submit[T any](ctx context.Context, e *Executor, task func(context.Context) (T, error)) *Future[T] {
	e.checkArgs(ctx, task == nil, "Submit")
	f := newFuture(ctx, &e.lane, task)
	if err := e.submitWithContext(ctx, f, 0); err != nil {
		f.finish(nil, err)
	}
	return f
}

// TrySubmit is like [Submit], but rejects as [Executor.TryGo] does. It returns a
// future or an error, never both.
func TrySubmit[T any](ctx context.Context, e *Executor, task func(context.Context) (T, error)) (*Future[T], error) {
	e.checkArgs(ctx, task == nil, "TrySubmit")
	f := newFuture(ctx, &e.lane, task)
	if err := e.submitWithContext(ctx, f, modeTry); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Future[T]) checkInitialized() {
	if f == nil || f.lane == nil {
		panic("gmp: nil or zero Future; get one from Submit")
	}
}

// Wait returns the result, or ctx's error if ctx is canceled first. It may be called
// any number of times, from any goroutines.
//
// A task of the same executor may wait without risk of deadlock: if the future's task has
// not started, the waiter runs it. If ctx can be canceled, or the future is of another lane,
// the waiter does so only when the limit leaves no other way, and then runs it to its end.
func (f *Future[T]) Wait(ctx context.Context) (value T, err error) {
	f.checkInitialized()
	checkContext(ctx, "Future.Wait")
	if !f.isDone() {
		var wait waitable = f
		if f.state.Load() == taskDependent {
			wait = newGraphWait(f)
		}
		if err := await(ctx, wait, helpPolicy(ctx.Done() == nil)); err != nil {
			return value, err
		}
	}
	return f.value, f.err
}

// Done returns a channel that is closed when the future has completed. To a task,
// receiving from it is an ordinary blocking call, with none of the guarantees
// of [Future.Wait].
func (f *Future[T]) Done() <-chan struct{} {
	f.checkInitialized()
	channel := f.done.listen()
	if f.isDone() {
		f.done.notify()
		<-channel // setResult may have taken the channel first, and be about to close it.
	}
	return channel
}

func (f *Future[T]) getPC() uintptr { return cmp.Or(f.pc, getFuncPC(f.fn)) }

func (f *Future[T]) run(ctx context.Context, _ *worker) (err error) {
	f.value, err = f.fn(ctx)
	return err
}

func (f *Future[T]) finish(w *worker, err error) {
	f.setResult(w, err)
	f.notifyDependents(w)
}

func (f *Future[T]) setResult(w *worker, err error) {
	f.err, f.fn, f.ctx = err, nil, nil
	f.releaseSlots(w)
	f.isCompleted.Store(true)
	f.done.notify()
	f.unlinkDependencies()
}

func (f *futureState) isDone() bool { return f.isCompleted.Load() }

// findQueued returns the future's task, or for a keyed one the key's next task.
func (f *Future[T]) findQueued() headerTask {
	switch f.state.Load() {
	case taskQueued:
		return f
	case taskDeferred:
		return f.limiter.findQueued()
	}
	return nil
}

func (f *futureState) getSignals() (done, queued *signal) {
	if f.limiter != nil && !f.isClaimed() {
		return &f.done, &f.limiter.changed
	}
	return &f.done, nil
}
