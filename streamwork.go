package gmp

import (
	"context"
	"sync/atomic"
	"time"
)

// A streamWork is the part of a stream that its reader shares with the runners: a circular
// buffer of the items that have been read and not yet yielded. Items are numbered as they are
// read, and start in that order, one at a time, since any of them may turn out slow.
type streamWork[T, R any] struct {
	fn          func(context.Context, T) (R, error)
	isUnordered bool
	hasFailed   atomic.Bool // An item has failed, so no other may start.
	runnerSet

	// runnerSet.mu guards these. Item n's input is in cell n, modulo the length, a power of two.
	// Its outcome goes there too, or, if the stream is unordered, to the first cell without one.
	cells                                               []streamCell[T, R]
	addedCount, startedCount, finishedCount, takenCount uint
	itemTime                                            time.Duration // The latest runner's.
}

type streamCell[T, R any] struct {
	input      T
	outcome    outcome[R]
	isFinished bool
}

// An outcome is what a stream yields for one item.
type outcome[R any] struct {
	result R
	err    error
}

// runChunk takes the lock once for each item, to store an outcome and start the next item.
func (w *streamWork[T, R]) runChunk(r *runner, size int) (count int, err error) {
	var o outcome[R]
	for ; ; count++ {
		w.mu.Lock()
		if r.hasItem {
			r.hasItem = false
			w.finishItem(r.itemIndex, o)
		}
		if r.itemTime > 0 {
			w.itemTime = r.itemTime
		}
		isEmpty := w.countUnstarted() == 0 || w.hasFailed.Load()
		if isEmpty || count == size || count > 0 && r.worker.state.Load()&statePreempted != 0 {
			w.mu.Unlock()
			w.changed.notify()
			return count, o.err
		}
		var input T
		r.itemIndex, input = w.startItem()
		r.hasItem = true
		w.unlockAndRecruit(w.queuedCount == 0 && w.countUnstarted() > 0)
		w.changed.notify()
		if o = (outcome[R]{err: w.ctx.Context.Err()}); o.err == nil {
			o.result, o.err = w.fn(w.ctx, input)
		}
	}
}

// skipUnstarted gives err to every item that has not started, and retracts the queued runners.
func (w *streamWork[T, R]) skipUnstarted(err error) {
	w.mu.Lock()
	skippedCount := uint64(w.countUnstarted())
	w.failUnstarted(err)
	w.mu.Unlock()
	if l := w.lane; l.skipsCanceled && w.ctx.Context.Err() != nil {
		l.sched.mu.Lock()
		l.addTotals(func(t *totals) { t.submittedCount += skippedCount; t.droppedCount += skippedCount })
		l.sched.unlock()
	}
	w.retractQueued()
}

func (w *streamWork[T, R]) isIdle() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.runningCount == 0
}

// The following methods require mu.

// finishRunner fails the unstarted items if r was dropped, since the reason applies to them all.
func (w *streamWork[T, R]) finishRunner(r *runner, reason failure) bool {
	if r.itemTime > 0 {
		w.itemTime = r.itemTime
	}
	if r.hasItem { // It has panicked or called Goexit.
		w.finishItem(r.itemIndex, outcome[R]{err: reason.err})
	} else if reason.err != nil {
		w.failUnstarted(reason.err)
	}
	return w.countUnstarted() > 0 && !w.hasFailed.Load()
}

func (w *streamWork[T, R]) getCell(index uint) *streamCell[T, R] {
	return &w.cells[index&uint(len(w.cells)-1)]
}

func (w *streamWork[T, R]) countUnstarted() int { return int(w.addedCount - w.startedCount) }

func (w *streamWork[T, R]) addItem(input T) {
	if previous := w.cells; int(w.addedCount-w.takenCount) == len(previous) {
		w.cells = make([]streamCell[T, R], max(2*len(previous), 16))
		for i := w.takenCount; i != w.addedCount; i++ {
			*w.getCell(i) = previous[i&uint(len(previous)-1)]
		}
	}
	w.getCell(w.addedCount).input = input
	w.addedCount++
}

// startItem removes the input of the oldest unstarted item.
func (w *streamWork[T, R]) startItem() (index uint, input T) {
	cell := w.getCell(w.startedCount)
	input, cell.input = cell.input, input
	w.startedCount++
	return w.startedCount - 1, input
}

func (w *streamWork[T, R]) finishItem(index uint, o outcome[R]) {
	if w.isUnordered {
		index = w.finishedCount
	}
	w.finishedCount++
	cell := w.getCell(index)
	cell.outcome, cell.isFinished = o, true
	if o.err != nil {
		w.hasFailed.Store(true)
	}
}

func (w *streamWork[T, R]) failUnstarted(err error) {
	for w.countUnstarted() > 0 {
		index, _ := w.startItem()
		w.finishItem(index, outcome[R]{err: err})
	}
}

func (w *streamWork[T, R]) hasOutcome() bool {
	return w.addedCount != w.takenCount && w.getCell(w.takenCount).isFinished
}

// takeOutcome removes the outcome to yield next.
func (w *streamWork[T, R]) takeOutcome() (o outcome[R]) {
	cell := w.getCell(w.takenCount)
	w.takenCount++
	o, cell.outcome, cell.isFinished = cell.outcome, o, false
	return o
}
