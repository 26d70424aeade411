package gmp

import (
	"context"
	"time"
)

// GoAfter accepts a task now, and queues it after d, or as soon as ctx is canceled. It is
// how to retry or pace work without holding a slot: until then the task takes no slot, no
// queue capacity and no goroutine, but [Executor.Wait] and [Executor.Close] wait for it, and
// an expired [Executor.Shutdown] drops it.
//
// It never waits for capacity. Otherwise it is like [Executor.GoContext], so it rejects a
// context that is canceled already. A [Group] does not wait for the task, and its Wait cancels
// its context. To wait for work that retries, give it a lane and call the lane's Wait.
func (e *Executor) GoAfter(ctx context.Context, d time.Duration, task func(context.Context)) error {
	e.checkArgs(ctx, task == nil, "GoAfter")
	t := &delayedTask{fn: task}
	t.init(ctx, &e.lane, t)
	t.heapNode.value = t
	now := e.sched.now()
	return e.submitHeld(ctx, t, taskDelayed, func() {
		e.delays.heap.set(&t.heapNode, now+min(max(d, 0), never-now))
		if _, first := e.delays.heap.peek(); first == t {
			e.resetDelayTimer()
		}
	})
}

type delayedTask struct {
	contextTask
	heapNode heapNode[*delayedTask]
}

// A delayQueue has a lane's delayed tasks. They share one timer, so a million that are due
// together take one goroutine. scheduler.mu guards it.
type delayQueue struct {
	heap  minHeap[time.Duration, *delayedTask]
	timer *time.Timer
}

// resetDelayTimer requires mu, and a delayed task.
func (l *lane) resetDelayTimer() {
	dueAt, _ := l.delays.heap.peek()
	if delay := dueAt - l.sched.getTime(); l.delays.timer == nil {
		l.delays.timer = time.AfterFunc(delay, l.queueDueTasks)
	} else {
		l.delays.timer.Reset(delay)
	}
}

// removeDelayed requires mu.
func (l *lane) removeDelayed(t *delayedTask) {
	l.delays.heap.remove(&t.heapNode)
	if l.delays.heap.len() == 0 {
		l.delays.timer.Stop()
	}
}

// queueDelayed requires mu.
func (l *lane) queueDelayed(t *delayedTask) {
	if t.release(taskDelayed) {
		l.removeDelayed(t)
		l.push(t)
		l.addCount(delayedCounter, -1)
	}
}

// queueDueTasks is the timer's function. It releases the lock after each batch.
func (l *lane) queueDueTasks() {
	s := l.sched
	for isDue := true; isDue; {
		s.mu.Lock()
		for i := 0; i < maxBatchSize && isDue; i++ {
			if isDue = l.delays.heap.len() > 0; !isDue {
				break
			}
			dueAt, t := l.delays.heap.peek()
			if isDue = dueAt <= s.getTime(); isDue {
				l.queueDelayed(t)
			} else {
				l.resetDelayTimer()
			}
		}
		l.update()
		s.unlockAndWake()
	}
}

// queueEarly is for a task whose context has been canceled.
func (t *delayedTask) queueEarly() {
	l := t.lane
	l.sched.mu.Lock()
	l.queueDelayed(t)
	l.update()
	l.sched.unlockAndWake()
}
