package gmp

import (
	"context"
	"math"
	"sync/atomic"
)

// For calls fn for each i from 0 to n-1, in parallel on e, and returns when all
// the calls have finished. It chooses its own chunk size, whether items take a
// nanosecond or a second. Items that block overlap up to e's limit. The caller takes
// part, as one of e's tasks, if a proc and a slot are free, so [runtime.Goexit] in
// an item may end it.
//
// After an error, a panic or the cancellation of ctx, it cancels fn's context, starts no
// more items, waits for those running, and returns the first error. While items take under a
// microsecond, it checks ctx only every 32 items. It returns [ErrClosed] if e rejected the loop
// or dropped some of it. After success, fn's context lasts as long as ctx, so a result that
// depends on it stays usable.
func For(ctx context.Context, e *Executor, n int, fn func(ctx context.Context, i int) error) error {
	e.checkArgs(ctx, fn == nil, "For")
	checkAtLeast("For", "n", n, 0)
	return runLoop(ctx, e, n, getFuncPC(fn), false, newLoopBody(fn))
}

func newLoopBody(fn func(ctx context.Context, i int) error) loopBody {
	return func(ctx context.Context, state *atomic.Uint32, i, hi int) (int, error) {
		for {
			err := fn(ctx, i)
			if i++; err != nil || i == hi || state.Load()&statePreempted != 0 {
				return i, err
			}
		}
	}
}

// Map calls fn for each element of in, as [For] does, and returns the results in
// the same order. With an error, it returns nil.
func Map[T, R any](ctx context.Context, e *Executor, in []T, fn func(context.Context, T) (R, error)) ([]R, error) {
	e.checkArgs(ctx, fn == nil, "Map")
	out := make([]R, len(in))
	// Going through newLoopBody would cost a second indirect call for each item.
	err := runLoop(ctx, e, len(in), getFuncPC(fn), false, func(ctx context.Context, state *atomic.Uint32, i, hi int) (_ int, err error) {
		for {
			out[i], err = fn(ctx, in[i])
			if i++; err != nil || i == hi || state.Load()&statePreempted != 0 {
				return i, err
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return out, nil
}

// ForRange is [For] over disjoint ranges, from lo up to but not including hi, that cover 0 to
// n-1. There are about ten for each core, so a buffer made in each call costs little. They
// decrease in size, so that the workers finish together. None is empty.
func ForRange(ctx context.Context, e *Executor, n int, fn func(ctx context.Context, lo, hi int) error) error {
	e.checkArgs(ctx, fn == nil, "ForRange")
	checkAtLeast("ForRange", "n", n, 0)
	bounds := splitGuided(n, int(e.sched.coreCount.Load()))
	return runLoop(ctx, e, len(bounds)-1, getFuncPC(fn), true, newLoopBody(func(ctx context.Context, i int) error {
		return fn(ctx, bounds[i], bounds[i+1])
	}))
}

// splitGuided returns the bounds of ranges for guided self-scheduling (Polychronopoulos and
// Kuck, 1987): each range is a fixed fraction of the remaining indexes, down to a minimum.
func splitGuided(n, coreCount int) []int {
	const rangesPerShare, minRangesPerShare = 3, 32
	bounds := append(make([]int, 0, 12*coreCount), 0)
	for lo := 0; lo < n; bounds = append(bounds, lo) {
		lo += min(max((n-lo)/(rangesPerShare*coreCount), n/(minRangesPerShare*coreCount), 1), n-lo)
	}
	return bounds
}

// countLeaves returns how many ranges Reduce makes of n items. They grow in number
// and in size together, so that neither the merges nor the last leaf take long.
func countLeaves(n int) int {
	const minCount, maxCount = 32, 1 << 14
	return max(min(n, max(int(math.Sqrt(float64(n)))/4, minCount), maxCount), 1)
}

// Reduce splits the indexes 0 to n-1 into ranges, calls leaf for each in
// parallel on e, and merges neighbouring results, left with right, until one is
// left. merge must be associative, and need not be commutative.
//
// The ranges and the order of merging depend on n alone, so within a release a
// sum of floats is the same on every run and machine. With n = 0 the result is
// leaf(0, 0). Errors are as for [For].
func Reduce[R any](ctx context.Context, e *Executor, n int, leaf func(lo, hi int) R, merge func(R, R) R) (R, error) {
	e.checkArgs(ctx, leaf == nil || merge == nil, "Reduce")
	checkAtLeast("Reduce", "n", n, 0)
	leafCount := countLeaves(n)
	getBound := func(i int) int { return i*(n/leafCount) + min(i, n%leafCount) }

	// The results form a binary tree. A subtree's is kept at its first leaf, and
	// whoever finishes the second of two siblings merges them.
	nodes := make([]struct {
		result        R
		isSiblingDone atomic.Bool // For the pair whose right subtree starts at this node.
	}, leafCount)
	var zero R
	err := runLoop(ctx, e, leafCount, getFuncPC(leaf), false, newLoopBody(func(_ context.Context, i int) error {
		nodes[i].result = leaf(getBound(i), getBound(i+1))
		for width := 1; width < leafCount; width *= 2 {
			left := i &^ (2*width - 1)
			if right := left + width; right < leafCount {
				if !nodes[right].isSiblingDone.Swap(true) {
					break
				}
				nodes[left].result, nodes[right].result = merge(nodes[left].result, nodes[right].result), zero
			}
		}
		return nil
	}))
	if err != nil {
		return zero, err
	}
	return nodes[0].result, nil
}
