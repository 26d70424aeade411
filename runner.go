package gmp

import (
	"context"
	"time"
)

// maxChunkSize bounds how many items a runner takes at once.
const maxChunkSize = 1 << 14

// A runnerSet recruits workers for a loop or a stream. A runner is a task that runs items in
// chunks of about batchDuration. While an item is unstarted, a runner is queued, so the set
// widens to whatever the executor will give it: the procs if items compute, and the limit if
// they block. After a quantum a runner goes to the back of the queue, behind other tasks.
type runnerSet struct {
	lane    *lane
	ctx     *callContext // The items' context.
	pc      uintptr      // Slow items are named after this function.
	work    chunkedWork
	changed *signal // A runner has been queued or has finished, or the work has progressed.
	// isInlineLimited makes a runner inside a waiting task run only one item.
	isInlineLimited bool
	hasLargeItems   bool // A chunk has one item, so that none waits behind a slow one.
	_               cacheLinePad

	mu                        spinLock // Guards the rest, and the work's state.
	queued                    fifo[*runner]
	queuedCount, runningCount int
	hasQueuedRunner           bool // It has ever had one.
}

// A chunkedWork is the items of a loop or a stream.
type chunkedWork interface {
	// runChunk runs up to size items, and returns how many. It returns 0 if there was none.
	runChunk(r *runner, size int) (count int, err error)
	// finishRunner receives the reason that r has finished or was dropped, and reports whether
	// items are unstarted. Requires mu.
	finishRunner(r *runner, reason failure) (hasUnstarted bool)
}

type runner struct {
	header
	set      *runnerSet
	worker   *worker       // Nil until it starts.
	itemTime time.Duration // The mean of its last chunk.
	isQueued bool          // queuedCount includes it.

	node      node[*runner] // For a loop: see loop.splittable.
	itemIndex uint          // For a stream: the item that it is running, if hasItem.
	hasItem   bool
}

func (set *runnerSet) newRunner() *runner {
	r := &runner{lane: set.lane, ctx: set.ctx, set: set}
	r.node.value = r
	return r
}

// unlockAndRecruit queues a runner if shouldRecruit is set.
func (set *runnerSet) unlockAndRecruit(shouldRecruit bool) {
	if !shouldRecruit {
		set.mu.Unlock()
		return
	}
	// The first runner goes to the caller's ring, from which it is cheap to retract.
	r, mode := set.newRunner(), modeRunner
	if set.hasQueuedRunner {
		mode |= modeInOrder
	}
	r.isQueued, set.hasQueuedRunner = true, true
	set.queuedCount++
	set.queued.pushPruning(r, (*runner).isClaimed)
	set.mu.Unlock()
	if err := set.lane.submit(context.Background(), r, mode); err != nil {
		r.finish(nil, err)
	}
	set.changed.notify()
}

func (set *runnerSet) findQueued() headerTask {
	set.mu.Lock()
	defer set.mu.Unlock()
	for ; set.queued.length > 0; set.queued.pop() {
		if r := *set.queued.at(0); !r.isClaimed() {
			return r
		}
	}
	return nil
}

// retractQueued is for work that has no unstarted item. A task that runs loop after loop on a
// full executor would otherwise leave a runner in the queue for each.
func (set *runnerSet) retractQueued() {
	l := set.lane
	for t := set.findQueued(); t != nil; t = set.findQueued() {
		if w := l.sched.findWorker(); w == nil || w.localLane != l {
			l.cancelTask(t, nil)
		} else if w.claimQueued(t) {
			w.countCompletion(true, nil)
			t.finish(nil, nil)
		}
	}
}

func (r *runner) getPC() uintptr { return r.set.pc }

func (r *runner) run(_ context.Context, w *worker) error {
	set, s := r.set, w.sched
	set.mu.Lock()
	if r.isQueued {
		r.isQueued = false
		set.queuedCount--
	}
	r.worker = w
	set.runningCount++
	set.mu.Unlock()

	isInline := w.nestingDepth > 0
	now := s.now()
	for size, quantumEnd := 1, now+defaultQuantum; ; {
		if set.lane.getPhase() >= phaseAborted {
			return ErrClosed
		}
		if w.state.Load()&statePreempted != 0 {
			w.state.And(^statePreempted)
		}
		count, err := set.work.runChunk(r, size)
		if count == 0 || err != nil || isInline && set.isInlineLimited {
			return err
		}
		startedAt := now
		now = s.now()
		r.itemTime = (now - startedAt) / time.Duration(count)
		if set.lane.slowTaskHandler == nil && !set.hasLargeItems {
			size = min(s.estimateBatchSize(size, count, now-startedAt), maxChunkSize)
		}
		if now > quantumEnd || !isInline && w.state.Load()&stateMustLock != 0 {
			if isInline {
				w.yieldInTask(now)
			}
			return nil
		}
		// Each chunk is a stretch of its own, so that many short items are not one slow task.
		w.endStretch()
		w.frame.isReported = false
		w.beginStretch(true)
	}
}

// yieldInTask does for a runner inside a waiting task what the scheduling loop does between tasks.
func (w *worker) yieldInTask(now time.Duration) {
	switch {
	case w.hasOverrun():
		w.yieldProc()
	case w.state.Load()&stateProcless != 0:
		w.enterBlock()
		w.exitBlock()
	case now > w.yieldAt:
		w.endStretch()
		w.yieldCore()
		w.beginStretch(false)
	}
}

func (r *runner) finish(w *worker, err error) {
	set, reason := r.set, newFailure(err)
	r.releaseSlots(w)
	set.mu.Lock()
	if r.isQueued {
		set.queuedCount--
	}
	hasUnstarted := set.work.finishRunner(r, reason)
	if r.worker != nil {
		set.runningCount--
	}
	set.unlockAndRecruit(hasUnstarted && set.queuedCount <= set.runningCount)
	set.changed.notify()
}
