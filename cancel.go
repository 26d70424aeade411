package gmp

import (
	"context"
	"maps"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"
)

// cancelTask drops t if it has been accepted and has not started. With a nil reason, its own
// caller has no more use for it, and it counts as completed.
func (l *lane) cancelTask(t headerTask, reason error) {
	if l.beginDrop(t, reason, anyState) {
		t.finish(nil, reason)
		l.endDrop(t)
	}
}

const anyState = ^taskState(0)

// beginDrop claims t if it is in the expected state. The caller must then finish t and call
// endDrop, and until then l does not drain.
func (l *lane) beginDrop(t headerTask, reason error, expected taskState) bool {
	s, h := l.sched, t.getHeader()
	s.mu.Lock()
	defer s.unlockAndWake()
	state := h.state.Load()
	for ; ; state = h.state.Load() {
		if state == taskClaimed || state == taskUnaccepted || expected != anyState && state != expected {
			return false
		}
		if h.state.CompareAndSwap(state, taskClaimed) {
			break
		}
	}
	if state == taskQueued {
		l.addCount(tombstoneCounter, 1)
	} else if l.addCount(state, -1); state == taskDelayed {
		l.removeDelayed(t.(*delayedTask))
	}
	l.countDrop(h, reason)
	l.update()
	return true
}

// dropClaimed drops a task that the caller has claimed.
func (l *lane) dropClaimed(t headerTask, reason error) {
	l.sched.mu.Lock()
	l.countDrop(t.getHeader(), reason)
	l.sched.unlock()
	t.finish(nil, reason)
	l.endDrop(t)
}

// countDrop requires mu.
func (l *lane) countDrop(h *header, reason error) {
	h.ctx = nil
	l.addTotals(func(t *totals) {
		t.droppingCount++
		if h.isUncounted {
			return
		}
		if reason == nil {
			t.completedCount++
		} else {
			t.droppedCount++
		}
	})
}

func (l *lane) endDrop(t headerTask) {
	t.getHeader().stopWatch()
	l.sched.mu.Lock()
	l.addTotals(func(t *totals) { t.droppingCount-- })
	l.update()
	l.sched.unlockAndWake()
}

// A watchlist tells a lane's unstarted tasks when their context is canceled. Tasks with one
// context share one registration with it, so that canceling a million takes one goroutine.
type watchlist struct {
	mu        spinLock // Guards the rest, the groups and their watches.
	groups    map[<-chan struct{}]*watchGroup
	peakCount int
	order     list[*watchGroup]
}

type watchGroup struct {
	ctx     context.Context
	done    <-chan struct{}
	node    node[*watchGroup]
	watches list[headerTask]
	stop    func() bool
	firing  sync.Mutex // Held while the tasks are told, so that fireCanceled can wait for that.
}

// A watch is one task's entry in a watchlist.
type watch struct {
	done  <-chan struct{}
	ctx   context.Context // Nil once it has been stopped.
	node  node[headerTask]
	group *watchGroup
}

func newWatch(ctx context.Context, t headerTask) *watch {
	return &watch{done: ctx.Done(), ctx: ctx, node: node[headerTask]{value: t}}
}

// startWatch follows the task's acceptance. The task may have started, and stopped the watch, by then.
func (h *header) startWatch() {
	if h.watch != nil {
		h.lane.watches.add(h.watch)
	}
}

// stopWatch may be called more than once, and before startWatch. Only the claimer may call it.
func (h *header) stopWatch() {
	if h.watch != nil {
		h.lane.watches.remove(h.watch)
	}
}

func (l *watchlist) add(w *watch) {
	l.mu.Lock()
	ctx := w.ctx
	if ctx == nil {
		l.mu.Unlock()
		return
	}
	group, isRegistered := l.groups[w.done]
	if !isRegistered {
		if l.groups == nil {
			l.groups = map[<-chan struct{}]*watchGroup{}
		}
		group = &watchGroup{ctx: ctx, done: w.done}
		group.node.value, l.groups[w.done] = group, group
		l.order.pushBack(&group.node)
	}
	w.group = group
	group.watches.pushBack(&w.node)
	l.mu.Unlock()
	if isRegistered {
		return
	}
	// The context may be of the user's type, so no lock is held while it is called.
	stop := context.AfterFunc(ctx, func() { l.fire(group) })
	l.mu.Lock()
	group.stop = stop
	isEmpty := group.watches.length == 0
	l.mu.Unlock()
	if isEmpty {
		stop()
	}
}

func (l *watchlist) remove(w *watch) {
	var stop func() bool
	l.mu.Lock()
	w.node.unlink()
	if w.group != nil && w.group.watches.length == 0 {
		stop = w.group.stop
		w.group.node.unlink()
		l.peakCount = max(l.peakCount, len(l.groups))
		delete(l.groups, w.done)
		if l.peakCount > max(8*len(l.groups), 1024) { // A map does not shrink by itself.
			l.groups, l.peakCount = maps.Collect(maps.All(l.groups)), 0
		}
	}
	w.group, w.ctx = nil, nil
	l.mu.Unlock()
	if stop != nil {
		stop()
	}
}

// fire handles every task in a group whose context has been canceled.
func (l *watchlist) fire(group *watchGroup) {
	err := group.ctx.Err()
	group.firing.Lock()
	defer group.firing.Unlock()
	for {
		l.mu.Lock()
		first := group.watches.front
		l.mu.Unlock()
		if first == nil {
			return
		}
		t := first.value
		h := t.getHeader()
		if h.skipsCanceled {
			h.lane.cancelTask(t, err)
		} else if delayed, isDelayed := t.(*delayedTask); isDelayed {
			delayed.queueEarly()
		} else {
			dropDependent(t.(Dependency), err)
		}
		l.remove(h.watch)
	}
}

// fireCanceled frees the capacity of canceled tasks at once. A context does so itself, but
// only some microseconds after its cancel has returned. To take constant time, each call
// checks only a few contexts, in rotation.
func (l *watchlist) fireCanceled() {
	const maxCheckCount = 8
	var canceled []*watchGroup
	l.mu.Lock()
	for range min(l.order.length, maxCheckCount) {
		group := l.order.front.value
		l.order.pushBack(&group.node)
		if isClosed(group.done) {
			canceled = append(canceled, group)
		}
	}
	l.mu.Unlock()
	for _, group := range canceled {
		l.fire(group)
	}
}

// A callContext is the context that a loop, a stream or a race passes to its function. Unlike
// one from [context.WithCancelCause] it need never be canceled, so results may go on using it:
// the parent releases it once it is unreachable. It registers with the parent only when needed.
type callContext struct {
	context.Context // The parent.
	once            sync.Once
	link            atomic.Pointer[parentLink]
}

// A parentLink makes package context register a child through AfterFunc, so that the
// registration can be removed without canceling the child. It must not refer to its callContext.
type parentLink struct {
	context.Context // The parent.
	child           context.Context
	done            <-chan struct{} // The child's.
	cancel          context.CancelCauseFunc
	propagate       func() // Cancels the child with the parent's error and cause.
	registration    *parentRegistration
	cleanup         runtime.Cleanup
}

// A parentRegistration is all that the parent refers to. Once the callContext is unreachable,
// a goroutine may still wait on its Done channel, so it keeps only a weak pointer to that.
type parentRegistration struct {
	propagate atomic.Pointer[func()]
	stop      func() bool
}

// weakenRegistration is the cleanup of a callContext. It must not use a channel, which is fatal
// for one of a synctest bubble.
func weakenRegistration(link *parentLink) {
	registration, done := link.registration, getChannelPointer(link.done)
	weakDone := weak.Make(done)
	registration.propagate.Store(new(func() {
		if done := weakDone.Value(); done != nil && !isClosed(toChannel(done)) {
			close(toChannel(done))
		}
	}))
	runtime.AddCleanup(done, func(stop func() bool) { stop() }, registration.stop)
}

var neverClosed = make(chan struct{})

// Done differs from the parent's, or package context would register with the parent directly.
func (*parentLink) Done() <-chan struct{} { return neverClosed }

func (l *parentLink) AfterFunc(propagate func()) (stop func() bool) {
	registration := new(parentRegistration)
	registration.propagate.Store(&propagate)
	registration.stop = context.AfterFunc(l.Context, func() { (*registration.propagate.Load())() })
	l.propagate, l.registration = propagate, registration
	return registration.stop
}

// getLink does not wait for the AfterFunc goroutine to report the parent's cancellation.
func (c *callContext) getLink() *parentLink {
	c.once.Do(func() {
		link := &parentLink{Context: c.Context}
		if c.Context.Done() == nil {
			link.child, link.cancel = context.WithCancelCause(c.Context)
		} else {
			link.child, link.cancel = context.WithCancelCause(link)
			link.done = link.child.Done()
			link.cleanup = runtime.AddCleanup(c, weakenRegistration, link)
		}
		c.link.Store(link)
	})
	link := c.link.Load()
	if link.propagate != nil && c.Context.Err() != nil {
		link.propagate()
		link.cleanup.Stop()
		runtime.KeepAlive(c)
	}
	return link
}

func (c *callContext) cancel(cause error) {
	link := c.getLink()
	link.cancel(cause)
	link.cleanup.Stop()
	runtime.KeepAlive(c) // The cleanup must not run before Stop.
}

func (c *callContext) Done() <-chan struct{} { return c.getLink().child.Done() }

func (c *callContext) Err() error {
	if c.link.Load() == nil {
		return c.Context.Err()
	}
	return c.getLink().child.Err()
}

func (c *callContext) Value(key any) any {
	if link := c.link.Load(); link != nil {
		return link.child.Value(key)
	}
	return c.Context.Value(key)
}
