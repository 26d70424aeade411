package gmp_test

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/gmp/gmp"
)

// forEachJoinPath is forEachCaller, with and without another task queued, since a
// join may publish its second half lazily.
func forEachJoinPath(t *testing.T, test func(t *testing.T, e *gmp.Executor)) {
	for _, limit := range []int{1, 4} {
		forEachCaller(t, limit, func(t *testing.T, e *gmp.Executor) {
			test(t, e)
			must(t, e.Go(func() {}))
			test(t, e)
		})
	}
}

func TestJoinFuncReturnsBothResultsInOrder(t *testing.T) {
	forEachJoinPath(t, func(t *testing.T, e *gmp.Executor) {
		var list func(span [2]int) []int
		list = func(span [2]int) []int {
			lo, mid, hi := span[0], (span[0]+span[1])/2, span[1]
			if lo == mid {
				return []int{lo}
			}
			left, right := gmp.JoinFunc(e, list, [2]int{lo, mid}, [2]int{mid, hi})
			return append(left, right...)
		}
		assertSequence(t, list([2]int{0, 300}), 300)
	})
}

func TestJoinRunsHalvesInParallelOnIdleProc(t *testing.T) {
	failOnHang(t)
	for _, e := range []*gmp.Executor{gmp.New(gmp.WithProcs(2)), gmp.NewPool(2)} {
		var running concurrencyTracker
		barrier := newBarrier(2)
		half := func() { running.add(1); barrier(); running.add(-1) }
		gmp.Join(e, half, half)
		assertEqual(t, "halves at once", running.peak, 2)
		e.Close()
	}
}

func TestJoinPropagatesPanicThroughDeepRecursion(t *testing.T) {
	failOnHang(t)
	depth := 100_000
	if testing.Short() {
		depth = 300
	}
	for _, e := range []*gmp.Executor{gmp.NewPool(1, mutePanics), gmp.New(gmp.WithProcs(2), mutePanics)} {
		var leaves atomic.Int64
		var descend func(remaining int)
		descend = func(remaining int) {
			if remaining == 0 {
				panic("bottom")
			}
			gmp.Join(e, func() { descend(remaining - 1) }, func() { leaves.Add(1) })
		}
		assertPanicValue(t, recoverPanic(func() { descend(depth) }), "bottom")
		e.Close()
		assertEqual(t, "leaves", leaves.Load(), int64(depth))
		assertEqual(t, "panics reported", e.Stats().Panicked, 1)
	}
}

func TestJoinPanicsAfterBothHalvesFinish(t *testing.T) {
	forEachJoinPath(t, func(t *testing.T, e *gmp.Executor) {
		ended := 0
		good, bad := func() { gmp.Block(runtime.Gosched); ended++ }, func() { panic("half") }
		for _, halves := range [][2]func(){{good, bad}, {bad, good}, {bad, bad}} {
			assertPanicValue(t, recoverPanic(func() { gmp.Join(e, halves[0], halves[1]) }), "half")
		}
		assertEqual(t, "good halves ended", ended, 2)
	})
}

func TestJoinPropagatesGoexitAfterBothHalvesFinish(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e, ended := newExecutor(2), 0
		defer e.Close()
		good := func() { ended++ }
		for _, halves := range [][2]func(){{good, runtime.Goexit}, {runtime.Goexit, good}} {
			join := func() { gmp.Join(e, halves[0], halves[1]) }
			runConcurrently(1, func(int) { // Goexit may end this goroutine before it checks anything.
				assertPanicValue(t, recoverPanic(join), gmp.ErrGoexit)
			})
			assertErrorIs(t, runAsTask(e, join), gmp.ErrGoexit)
			assertErrorIs(t, runAsTask(e, func() { must(t, e.Go(func() {})); join() }), gmp.ErrGoexit)
		}
		assertEqual(t, "good halves ended", ended, 6)
	})
}

func TestJoinRunsRejectedOrDroppedHalvesInCaller(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e, ran := newExecutor(1, mutePanics), 0
		count := func() { ran++ }
		must(t, runAsTask(e, func() {
			assertErrorIs(t, e.Shutdown(newCanceledContext()), context.Canceled)
			gmp.Join(e, count, count)
		}))
		e.Close()
		dropping := newExecutor(1) // The first half drops the second.
		gmp.Join(dropping, func() { assertErrorIs(t, dropping.Shutdown(newCanceledContext()), context.Canceled) }, count)
		dropping.Close()
		assertPanicValue(t, recoverPanic(func() { gmp.Join(e, func() { panic("half") }, count) }), "half")
		assertEqual(t, "ran", ran, 4)
	})
}

func TestJoinOnClosedLaneCountsPanicInParent(t *testing.T) {
	failOnHang(t)
	e := gmp.New(mutePanics)
	lane := e.NewLane()
	lane.Close()
	must(t, e.Go(func() { gmp.Join(lane, func() { panic("half") }, func() {}) }))
	e.Close()
	if got := e.Stats().Panicked; got != 1 {
		t.Errorf("Panicked = %d, expected 1", got)
	}
}
