package gmp

import (
	"math/rand/v2"
	"runtime"
	"sync/atomic"
)

// ringCells includes the run-next cell, which is whichever cell was filled last:
// the owner takes it first, and thieves reach it last.
const ringCells = ringSize + 1

// A runq is a worker's bounded ring of tasks. The owner pushes at the newest end and
// pops at either. Any goroutine may steal from the oldest end. models/ring.pml checks it.
//
// The cells are plain memory, and state says who may access each:
//
//	            head        head+len
//	... | stealing | queued     | free | ...
//
// Free cells are the owner's. A queued cell must be claimed, by a compare-and-swap
// that takes it out of that range, before it is read, and the claimer clears it.
// Stealing cells are unavailable until their thief releases them. There is one
// thief at a time.
type runq struct {
	state atomic.Uint64    // A ringState.
	cells *[ringCells]task // Allocated by the owner before its first publish.
}

// A ringState packs, from the low bits up: head, len, stealing, and a count of
// publishes, which makes a thief's compare-and-swap fail if the tasks were replaced.
type ringState uint64

const (
	fieldBits = 10
	fieldMask = 1<<fieldBits - 1

	oneLen      ringState = 1 << fieldBits
	oneStealing ringState = 1 << (2 * fieldBits)
	onePublish  ringState = 1 << (3 * fieldBits)
)

func (s ringState) head() uint     { return uint(s & fieldMask) }
func (s ringState) len() uint      { return uint(s / oneLen & fieldMask) }
func (s ringState) stealing() uint { return uint(s / oneStealing & fieldMask) }
func (s ringState) tail() uint     { return s.head() + s.len() }
func (s ringState) free() uint     { return ringCells - s.len() - s.stealing() }

func (s ringState) withoutOldest(n uint) ringState {
	return s&^fieldMask - ringState(n)*oneLen | ringState(wrapIndex(s.head()+n))
}

// wrapIndex is index % ringCells, for an index less than twice that.
func wrapIndex(index uint) uint {
	if index >= ringCells {
		return index - ringCells
	}
	return index
}

// injectYield marks a point where another goroutine's step matters. It compiles to
// nothing except in the stress build.
func injectYield() {
	if isStressBuild && rand.N(8) == 0 {
		runtime.Gosched()
	}
}

func (r *runq) load() ringState { return ringState(r.state.Load()) }

func (r *runq) len() int { return int(r.load().len()) }

func (r *runq) changeState(from, to ringState) bool {
	injectYield()
	return r.state.CompareAndSwap(uint64(from), uint64(to))
}

// takeCell empties a claimed cell.
func (r *runq) takeCell(index uint) task {
	cell := &r.cells[wrapIndex(index)]
	t := *cell
	*cell = nil
	return t
}

// fillCell writes a free cell. Owner only.
func (r *runq) fillCell(index uint, t task) { r.getCells()[wrapIndex(index)] = t }

func (r *runq) getCells() *[ringCells]task {
	if r.cells == nil {
		r.cells = new([ringCells]task)
	}
	return r.cells
}

// pushBatch moves count tasks from source, so that the first is the newest. They must fit. Owner only.
func (r *runq) pushBatch(source *fifo[task], count uint) {
	cells, tail := r.getCells(), wrapIndex(r.load().tail())
	wrappedCount := max(tail+count, ringCells) - ringCells
	source.popReversed(cells[:wrappedCount])
	source.popReversed(cells[tail : tail+count-wrappedCount])
	r.publish(count)
}

// publish queues the n cells filled from the tail on. Thieves never move the tail,
// so it needs no retry. Owner only.
func (r *runq) publish(n uint) {
	injectYield()
	r.state.Add(uint64(ringState(n)*oneLen + onePublish))
}

// push makes t the run-next task, and reports false if the ring is full. Owner only.
func (r *runq) push(t task) bool {
	s := r.load()
	if s.free() == 0 {
		return false
	}
	r.fillCell(s.tail(), t)
	r.publish(1)
	return true
}

// popOldest returns nil if the ring is empty. Owner only.
func (r *runq) popOldest() task {
	for s := r.load(); s.len() > 0; s = r.load() {
		next := s.withoutOldest(1)
		if s.stealing() > 0 {
			next += oneStealing // The thief's cells must stay within stealing.
		}
		if r.changeState(s, next) {
			return r.takeCell(s.head())
		}
	}
	return nil
}

// popNewest returns nil if the ring is empty. Owner only.
func (r *runq) popNewest() task {
	for s := r.load(); s.len() > 0; s = r.load() {
		if r.changeState(s, s-oneLen) {
			return r.takeCell(s.tail() - 1)
		}
	}
	return nil
}

// claimNewest claims up to n of the newest cells, and returns their range. Owner only.
func (r *runq) claimNewest(n uint) (first, end uint) {
	for s := r.load(); s.len() > 0; s = r.load() {
		if count := min(n, s.len()); r.changeState(s, s-ringState(count)*oneLen) {
			return s.tail() - count, s.tail()
		}
	}
	return 0, 0
}

// remove takes t out of the ring if it is among the newest tasks. It hides those from
// thieves meanwhile, so the caller must announce them as after a push. Owner only.
func (r *runq) remove(t headerTask) (isFound bool) {
	const searchDepth = 32
	first, end := r.claimNewest(searchDepth)
	for i := first; i < end; i++ {
		if isFound {
			r.fillCell(i-1, r.takeCell(i))
		} else if isFound = r.cells[wrapIndex(i)].getHeader() == t.getHeader(); isFound {
			r.takeCell(i)
		}
	}
	if isFound {
		end--
	}
	if first < end {
		r.publish(end - first)
	}
	return isFound
}

// beginSteal claims the oldest n of the tasks counted in expected. It reports false if
// the ring has changed, or has another thief. The thief empties the cells from
// expected.head() on, and then calls endSteal.
func (r *runq) beginSteal(expected ringState, n uint) bool {
	return expected.stealing() == 0 && r.changeState(expected, expected.withoutOldest(n)+ringState(n)*oneStealing)
}

func (r *runq) endSteal() {
	injectYield()
	r.state.And(^uint64(fieldMask * oneStealing))
}

// stealInto takes the older half of the tasks counted in expected. It returns the
// first, and moves the others to own, the caller's ring. It returns nil if beginSteal fails.
func (r *runq) stealInto(own *runq, expected ringState) task {
	ownState := own.load()
	n := min((expected.len()+1)/2, ownState.free()+1)
	if !r.beginSteal(expected, n) {
		return nil
	}
	first := r.takeCell(expected.head())
	for i := range n - 1 {
		own.fillCell(wrapIndex(ownState.tail())+i, r.takeCell(expected.head()+1+i))
	}
	r.endSteal()
	if n > 1 {
		own.publish(n - 1)
	}
	return first
}
