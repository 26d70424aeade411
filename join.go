package gmp

import (
	"context"
	"runtime/debug"
)

// Join runs a and b on e, in parallel if a proc is free, and returns when both
// have finished. It may be called from a task, to any depth. The halves may run one
// after the other, so they must not wait on each other. The caller takes part, as
// one of e's tasks; if e rejects or drops the halves, it runs them all the same.
// Joins are for computing: to overlap waits, use a [Group] or a loop.
//
// A panic in either is raised in the caller as a [*PanicError], once both have
// finished. [runtime.Goexit] in one ends the caller too, or is raised as a
// *PanicError of [ErrGoexit].
func Join(e *Executor, a, b func()) {
	checkFunc(a == nil || b == nil, "Join")
	join(e, callHalf, a, b, getFuncPC[func()])
}

func callHalf(half func()) struct{} {
	half()
	return struct{}{}
}

// JoinFunc is [Join] for fn(a) and fn(b), and returns their results. With no
// closures to allocate it is cheap enough to call at every node of a recursion.
func JoinFunc[A, R any](e *Executor, fn func(A) R, a, b A) (R, R) {
	checkFunc(fn == nil, "JoinFunc")
	return join(e, fn, a, b, nil)
}

// join queues the second half only if there is nothing else for a thief to take. That is lazy
// task creation: near the root of a recursion halves are queued, and far from it a fork is
// two calls. getPC, if it is not nil, names the half for an argument.
func join[A, R any](e *Executor, fn func(A) R, a, b A, getPC func(A) uintptr) (resultA, resultB R) {
	e.checkInitialized()
	var err error
	if l := &e.lane; l.hasSurplusTasks() {
		resultA, resultB, err = runSequentially(l, fn, a, b)
	} else {
		resultA, resultB, err = runForked(e, fn, a, b, getPC)
	}
	if err != nil {
		raiseError(err)
	}
	return resultA, resultB
}

// hasSurplusTasks reports whether the caller is a task of l, and has a queued task that an idle
// worker would take before a new one. It first yields if the caller has exceeded its time slice.
func (l *lane) hasSurplusTasks() bool {
	w := getCurrentWorker()
	if w == nil || w.activeLane != l {
		return false
	}
	state := w.state.Load()
	if state&(stateOverrun|stateBlocked) == stateOverrun {
		w.yieldProc()
	}
	return w.localLane == l && w.ring.len() > 0 || (w.localLane != l || state&stateProcless != 0) && l.hasBacklog.Load()
}

// raiseError panics with a half's *PanicError, or with one made of its ErrGoexit.
func raiseError(err error) {
	if p, ok := err.(*PanicError); ok { //nolint:errorlint // A half returns no error of its own.
		panic(p)
	}
	panic(&PanicError{Value: err, Stack: debug.Stack()})
}

// runSequentially returns a half's panic for the caller to raise. Raising it in the deferred
// function would nest the panics, at a cost that is quadratic in the depth.
func runSequentially[A, R any](l *lane, fn func(A) R, a, b A) (resultA, resultB R, err error) {
	remainingCount := 2
	defer func() {
		if remainingCount == 0 {
			return
		}
		if value := recover(); value != nil {
			err = reportPanic(l, value)
		}
		if remainingCount == 2 {
			runGuarded(l, func() error { fn(b); return nil }, func(second error) { err = mergeErrors(err, second) })
		}
	}()
	resultA = fn(a)
	remainingCount = 1
	resultB = fn(b)
	remainingCount = 0
	return resultA, resultB, nil
}

func mergeErrors(first, second error) error { return newFailure(first).merge(newFailure(second)).err }

// runForked makes the caller a task of e if it is not one, and runs the second half as a future.
func runForked[A, R any](e *Executor, fn func(A) R, a, b A, getPC func(A) uintptr) (resultA, resultB R, err error) {
	l, pcA, pcB := &e.lane, getFuncPC(fn), getFuncPC(fn)
	if getPC != nil {
		pcA, pcB = getPC(a), getPC(b)
	}
	run := func() error {
		w := getCurrentWorker()
		second := &Future[R]{lane: l, ctx: w.getInheritedContext(), pc: pcB}
		second.fn = func(context.Context) (R, error) { return fn(b), nil }
		if rejection := l.submit(context.Background(), second, 0); rejection != nil {
			second.finish(nil, rejection)
		}
		w.runInFrame(&taskCall{pc: pcA, isNested: true, isUncounted: true}, func() error { resultA = fn(a); return nil }, func(first error) {
			resultB, err = second.Wait(context.Background())
			if err == ErrClosed { //nolint:errorlint // It has not run, since a half returns no error of its own.
				runGuarded(l, func() error { resultB = fn(b); return nil }, func(result error) { err = result })
			}
			err = mergeErrors(first, err)
		})
		return nil
	}
	if w := getCurrentWorker(); w != nil && w.activeLane == l && !w.isInBlock() {
		_ = run()
	} else if e.checkCaller(); l.runInCaller(context.Background(), &taskCall{pc: pcA}, 0, run, func(error) {}) != nil {
		return runSequentially(l, fn, a, b)
	}
	return resultA, resultB, err
}
