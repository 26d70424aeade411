package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/gmp/gmp"
)

// A ForkFunc runs left and right, and returns when both have returned.
type ForkFunc func(left, right func())

// A ForkLibrary is a peer in the join rows. Pools are not, because recursion
// deadlocks any pool that has a limit.
type ForkLibrary struct {
	Name string
	Fork ForkFunc
}

func forkGoroutine(left, right func()) {
	var wg sync.WaitGroup
	wg.Go(right)
	left()
	wg.Wait()
}

func forkSequentially(left, right func()) { left(); right() }

func bindJoin(e *gmp.Executor) ForkFunc {
	return func(left, right func()) { gmp.Join(e, left, right) }
}

// A joinWorkload is a recursive computation. Only run is required.
type joinWorkload struct {
	run           func(ForkFunc)
	runOnGmp      func(*gmp.Executor)
	runSequential func()
}

func (s *suite) addJoinRow(name string, size int, from caller, description string, w joinWorkload) *Row {
	if w.runOnGmp == nil {
		w.runOnGmp = func(e *gmp.Executor) { w.run(bindJoin(e)) }
	}
	if w.runSequential == nil {
		w.runSequential = func() { w.run(forkSequentially) }
	}
	contenders := []Contender{
		from.newGmpContender(func(_ context.Context, e *gmp.Executor) { w.runOnGmp(e) }),
		newPeerContender("goroutines", HandWritten, func() { w.run(forkGoroutine) }),
		newPeerContender("sequential", Reference, w.runSequential),
	}
	for _, library := range s.libraries.Forks {
		contenders = append(contenders, newPeerContender(library.Name, Library, func() { w.run(library.Fork) }))
	}
	return s.addRow(fmt.Sprintf("%s/n=%d,from=%s", name, size, from), description+from.describe(), contenders...)
}

func (s *suite) addJoinRows() {
	forEachSize(15, 25, func(size int, from caller) {
		n := size
		if Short {
			n = 10
		}
		w := joinWorkload{
			run:           func(fork ForkFunc) { computeFibWithForks(fork, n) },
			runSequential: func() { runtime.KeepAlive(computeFib(n)) },
		}
		s.addJoinRow("Join", size, from, fmt.Sprintf("Join at every node of fib(%d)", size), w)
		w.runOnGmp = func(e *gmp.Executor) { computeFibWithJoinFunc(e, n) }
		s.addJoinRow("JoinFunc", size, from, fmt.Sprintf("JoinFunc at every node of fib(%d)", size), w)
	})

	work := newWork(100 * time.Microsecond)
	for _, from := range callers {
		s.addJoinRow("JoinTwo", 100, from, "Join two functions of 100 µs", joinWorkload{run: func(fork ForkFunc) { fork(work, work) }})
	}

	forEachSize(10_000, 1_000_000, func(size int, from caller) {
		var input, data, scratch []int
		row := s.addJoinRow("MergeSort", size, from, fmt.Sprintf("Merge sort of %s integers by Join", formatCount(size)), joinWorkload{run: func(fork ForkFunc) {
			copy(data, input)
			mergeSort(fork, data, scratch)
		}})
		row.prepareInput = func() {
			input = rand.New(rand.NewPCG(1, 2)).Perm(scaleCount(size))
			data, scratch = slices.Clone(input), slices.Clone(input) // Copying faults the pages in.
		}
	})
}

func computeFib(n int) int {
	if n < 2 {
		return n
	}
	return computeFib(n-1) + computeFib(n-2)
}

func computeFibWithForks(fork ForkFunc, n int) int {
	if n < 2 {
		return n
	}
	var left, right int
	fork(func() { left = computeFibWithForks(fork, n-1) }, func() { right = computeFibWithForks(fork, n-2) })
	return left + right
}

func computeFibWithJoinFunc(e *gmp.Executor, n int) int {
	var compute func(int) int
	compute = func(n int) int {
		if n < 2 {
			return n
		}
		left, right := gmp.JoinFunc(e, compute, n-1, n-2)
		return left + right
	}
	return compute(n)
}

func mergeSort(fork ForkFunc, data, scratch []int) {
	if len(data) <= 512 {
		slices.Sort(data)
		return
	}
	mid := len(data) / 2
	fork(func() { mergeSort(fork, data[:mid], scratch[:mid]) }, func() { mergeSort(fork, data[mid:], scratch[mid:]) })
	left, right := scratch[:copy(scratch, data[:mid])], data[mid:]
	for i := 0; len(left) > 0; i++ {
		if len(right) == 0 || left[0] <= right[0] {
			data[i], left = left[0], left[1:]
		} else {
			data[i], right = right[0], right[1:]
		}
	}
}
