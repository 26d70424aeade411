package bench

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gmp/gmp"
)

// A LoopLibrary is a peer in the loop rows.
type LoopLibrary struct {
	Name    string
	ForEach func(items []uint64, fn func(index int, item *uint64))
	Map     func(input []uint64, fn func(item *uint64) uint64) []uint64
}

// rangesPerCore is enough ranges to balance skewed work.
const rangesPerCore = 32

// A splitFunc calls runRange for ranges that cover 0 to n-1, and waits for the calls.
type splitFunc func(n int, runRange func(lo, hi int))

// split runs the library's loop over ranges, for which it has no call.
func (l LoopLibrary) split(n int, runRange func(lo, hi int)) {
	rangeCount := min(rangesPerCore*CountCores(), n)
	l.ForEach(make([]uint64, rangeCount), func(i int, _ *uint64) { runRange(n*i/rangeCount, n*(i+1)/rangeCount) })
}

// splitStatically runs one range on each core. The caller runs the last.
func splitStatically(n int, runRange func(lo, hi int)) {
	var wg sync.WaitGroup
	rangeCount := CountCores()
	for i := range rangeCount - 1 {
		wg.Go(func() { runRange(n*i/rangeCount, n*(i+1)/rangeCount) })
	}
	runRange(n*(rangeCount-1)/rangeCount, n)
	wg.Wait()
}

// splitDynamically has a goroutine for each core claim ranges from a counter.
func splitDynamically(n int, runRange func(lo, hi int)) {
	var claimedCount atomic.Int64
	rangeSize := max(n/(rangesPerCore*CountCores()), 1)
	splitStatically(n, func(int, int) {
		for {
			lo := int(claimedCount.Add(int64(rangeSize))) - rangeSize
			if lo >= n {
				return
			}
			runRange(lo, min(lo+rangeSize, n))
		}
	})
}

// A loopWorkload is one loop, in the form that each kind of contender calls.
type loopWorkload struct {
	runOnGmp     func(context.Context, *gmp.Executor) error
	runOnRanges  func(splitFunc)
	runOnLibrary func(LoopLibrary) // If nil, a library runs runOnRanges.
}

func (s *suite) newLoopContenders(from caller, w loopWorkload) []Contender {
	contenders := []Contender{
		from.newGmpContender(func(ctx context.Context, e *gmp.Executor) { Must(w.runOnGmp(ctx, e)) }),
		newPeerContender("static", HandWritten, func() { w.runOnRanges(splitStatically) }),
		newPeerContender("dynamic", HandWritten, func() { w.runOnRanges(splitDynamically) }),
		newPeerContender("sequential", Reference, func() { w.runOnRanges(func(n int, runRange func(lo, hi int)) { runRange(0, n) }) }),
	}
	if w.runOnLibrary == nil {
		w.runOnLibrary = func(library LoopLibrary) { w.runOnRanges(library.split) }
	}
	for _, library := range s.libraries.Loops {
		contenders = append(contenders, newPeerContender(library.Name, Library, func() { w.runOnLibrary(library) }))
	}
	return contenders
}

// newRangeWorkload returns a ForRange loop. The peers call runRange directly.
func newRangeWorkload(n int, runRange func(lo, hi int)) loopWorkload {
	fn := func(_ context.Context, lo, hi int) error { runRange(lo, hi); return nil }
	return loopWorkload{
		runOnGmp:    func(ctx context.Context, e *gmp.Executor) error { return gmp.ForRange(ctx, e, n, fn) },
		runOnRanges: func(split splitFunc) { split(n, runRange) },
	}
}

// newForWorkload returns a For loop. Hand-written code calls fn too, and a library
// calls libraryFn, which has the same body, so each makes one indirect call per item.
func newForWorkload(items *[]uint64, fn func(context.Context, int) error, libraryFn func(int, *uint64)) loopWorkload {
	return loopWorkload{
		runOnGmp:     func(ctx context.Context, e *gmp.Executor) error { return gmp.For(ctx, e, len(*items), fn) },
		runOnRanges:  func(split splitFunc) { split(len(*items), func(lo, hi int) { callForRange(fn, lo, hi) }) },
		runOnLibrary: func(library LoopLibrary) { library.ForEach(*items, libraryFn) },
	}
}

//go:noinline
func callForRange(fn func(context.Context, int) error, lo, hi int) {
	for i := lo; i < hi; i++ {
		Must(fn(context.Background(), i))
	}
}

//go:noinline
func mapRange(fn func(context.Context, uint64) (uint64, error), output, input []uint64) {
	for i, item := range input {
		result, err := fn(context.Background(), item)
		Must(err)
		output[i] = result
	}
}

// computeShortItem takes about 3 ns.
func computeShortItem(index int) uint64 { return iterateLCG(uint64(index), 2) }

// computeSkewedItem puts nearly all the work of n items in the last tenth.
func computeSkewedItem(index, n int) uint64 {
	if index >= n-n/10 {
		return iterateLCG(uint64(index), 10_000)
	}
	return computeShortItem(index)
}

func fillShortItems(items []uint64, lo, hi int) {
	for i := lo; i < hi; i++ {
		items[i] = computeShortItem(i)
	}
}

// sumShortItems is not inlined, because copies of its loop differ by a fifth with their alignment.
//
//go:noinline
func sumShortItems(lo, hi int) (sum uint64) {
	for i := lo; i < hi; i++ {
		sum += computeShortItem(i)
	}
	return sum
}

// addLoopRows adds the parallel loops. An operation is one whole loop.
func (s *suite) addLoopRows() {
	forEachSize(1000, 1_000_000, s.addUniformLoopRows)
	forEachSize(1000, 20_000, s.addSkewedLoopRows)
}

// addLoopRow adds a loop over size items, which it allocates in *items.
func (s *suite) addLoopRow(name, description string, size int, from caller, items *[]uint64, w loopWorkload) *Row {
	row := s.addRow(fmt.Sprintf("%s/n=%d,from=%s", name, size, from),
		fmt.Sprintf(description, formatCount(size))+from.describe(), s.newLoopContenders(from, w)...)
	row.prepareInput = func() { *items = slices.Repeat([]uint64{1}, scaleCount(size)) }
	return row
}

func (s *suite) addUniformLoopRows(size int, from caller) {
	var items []uint64
	n := scaleCount(size)
	row := s.addLoopRow("For", "For over %s items of 3 ns", size, from, &items, newForWorkload(&items,
		func(_ context.Context, i int) error { items[i] = computeShortItem(i); return nil },
		func(i int, item *uint64) { *item = computeShortItem(i) }))
	row.Contenders = append(row.Contenders, newPeerContender("sequential.inline", Reference, func() { fillShortItems(items, 0, n) }))

	s.addLoopRow("ForRange", "ForRange over %s items of 3 ns", size, from, &items,
		newRangeWorkload(n, func(lo, hi int) { fillShortItems(items, lo, hi) }))

	mapItem := func(_ context.Context, item uint64) (uint64, error) { return computeShortItem(int(item)), nil }
	s.addLoopRow("Map", "Map over %s items of 3 ns", size, from, &items, loopWorkload{
		runOnGmp: func(ctx context.Context, e *gmp.Executor) error {
			_, err := gmp.Map(ctx, e, items, mapItem)
			return err
		},
		runOnRanges: func(split splitFunc) {
			output := make([]uint64, n)
			split(n, func(lo, hi int) { mapRange(mapItem, output[lo:hi], items[lo:hi]) })
		},
		runOnLibrary: func(library LoopLibrary) {
			library.Map(items, func(item *uint64) uint64 { return computeShortItem(int(*item)) })
		},
	})

	s.addLoopRow("Reduce", "Reduce over %s items of 3 ns", size, from, &items, loopWorkload{
		runOnGmp: func(ctx context.Context, e *gmp.Executor) error {
			_, err := gmp.Reduce(ctx, e, n, sumShortItems, func(a, b uint64) uint64 { return a + b })
			return err
		},
		runOnRanges: func(split splitFunc) {
			var sum atomic.Uint64
			split(n, func(lo, hi int) { sum.Add(sumShortItems(lo, hi)) })
		},
	})
}

func (s *suite) addSkewedLoopRows(size int, from caller) {
	var items []uint64
	n := scaleCount(size)
	s.addLoopRow("ForSkewed", "For over %s items, with the work in the last tenth", size, from, &items, newForWorkload(&items,
		func(_ context.Context, i int) error { items[i] = computeSkewedItem(i, n); return nil },
		func(i int, item *uint64) { *item = computeSkewedItem(i, n) }))
	s.addLoopRow("ForRangeSkewed", "ForRange over %s items, with the work in the last tenth", size, from, &items,
		newRangeWorkload(n, func(lo, hi int) {
			for i := lo; i < hi; i++ {
				items[i] = computeSkewedItem(i, n)
			}
		}))
}
