package gmp

import (
	"context"
	"slices"
)

// A waitable is something that a caller waits for.
type waitable interface {
	isDone() bool
	// findQueued returns an unstarted task that the wait depends on, or nil.
	findQueued() headerTask
	// getSignals returns what is notified when isDone, and findQueued, may have a new result.
	// queued is nil if no task can be added.
	getSignals() (done, queued *signal)
}

// A helpPolicy says when a waiting task runs the unstarted work that it waits for.
type helpPolicy bool

const (
	// helpEagerly runs any work of a lane in which the waiter has a slot.
	helpEagerly helpPolicy = true
	// helpIfNeeded leaves the waiter free to return, unless it has a slot in a full lane
	// and so may be what keeps the work from starting.
	helpIfNeeded helpPolicy = false
)

// await waits for x, and returns only ctx's error. An external caller sleeps. A task runs
// x's unstarted work in its own slot, at the latest when the limits leave no other way. So
// every chain of waits ends in a running task, and no depth of nesting can deadlock. It never
// runs unrelated work, which might need a mutex that it holds.
func await(ctx context.Context, x waitable, policy helpPolicy) error {
	h := helper{ctx: ctx, policy: policy, local: findLocal(getCurrentGoroutine())}
	if !h.isTask() {
		done, _ := x.getSignals()
		return sleepUntil(ctx, done, x.isDone)
	}
	defer func() {
		if h.isRunning { // The work has called Goexit, and its siblings finish first.
			_ = await(context.Background(), x, policy)
		}
	}()
	for !x.isDone() {
		if err := ctx.Err(); err != nil {
			return err
		}
		t := x.findQueued()
		if t != nil && h.tryRun(t) {
			continue
		}
		done, queued := x.getSignals()
		var changed <-chan struct{}
		if t == nil && queued != nil {
			changed = queued.listen()
			if x.findQueued() != nil {
				continue
			}
			if _, current := x.getSignals(); current != queued {
				continue
			}
		}
		if finished := done.listen(); !x.isDone() {
			sleep[struct{}](&h, ctx.Done(), finished, changed, nil)
		}
		h.finishRequest()
	}
	return nil
}

// sleepUntil waits, as if in Block, for a condition of which changed is notified.
func sleepUntil(ctx context.Context, changed *signal, condition func() bool) error {
	for !condition() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if channel := changed.listen(); !condition() {
			sleep[struct{}](&helper{}, ctx.Done(), channel, nil, nil)
		}
	}
	return nil
}

// A helper is the state of one goroutine's wait.
type helper struct {
	ctx       context.Context
	policy    helpPolicy
	local     *goroutineLocal
	isRunning bool

	limitChanged <-chan struct{} // Set if the next sleep must end when a lane becomes full.
	// request is set while it waits for a slot in another lane, to run requested there.
	request   *waiter
	requested headerTask
	heldCount int // The length of worker.extraLanes before the request.
	hasWakeup bool
}

func (h *helper) isTask() bool { return h.local != nil && h.local.workers.load() != nil }

// sleep waits, as if in Block, for any of the channels or for what h.tryRun has asked for.
// The caller must then call h.finishRequest.
func sleep[T any](h *helper, canceled, done, changed <-chan struct{}, in <-chan T) (value T, isOpen, isReceived bool) {
	var granted <-chan struct{}
	if h.request != nil {
		granted = h.request.wakeup
	}
	Block(func() {
		if w := getCurrentWorker(); w != nil && h.policy == helpEagerly && granted == nil && h.limitChanged == nil && !w.sched.root.hasBacklog.Load() {
			w.activeLane.spinBeforeParking(func() bool { return isClosed(done) || isClosed(changed) })
		}
		if changed == nil && h.limitChanged == nil && granted == nil && in == nil {
			receiveEither(done, canceled)
			return
		}
		select {
		case <-canceled:
		case <-done:
		case <-changed:
		case <-h.limitChanged:
		case <-granted:
			h.hasWakeup = true
		case value, isOpen = <-in:
			isReceived = true
		}
	})
	return value, isOpen, isReceived
}

// receiveEither accepts a nil second channel. A select costs more for each case, even a nil one.
func receiveEither(first, second <-chan struct{}) (isFirst bool) {
	if second == nil {
		<-first
		return true
	}
	select {
	case <-first:
		return true
	case <-second:
		return false
	}
}

// tryRun runs t if the policy and the limits allow, and then reports true. It also reports
// true if t has started elsewhere. Otherwise it arranges for the next sleep to end in time.
func (h *helper) tryRun(t headerTask) bool {
	l := t.getHeader().lane
	s, w := l.sched, h.local.findWorker(l.sched)
	if w == nil {
		return false
	}
	if h.policy == helpEagerly && w.activeLane == l {
		w.runAsCurrent(func() { h.claimAndRun(w, t) })
		return true
	}
	s.mu.Lock()
	if isHeld := w.holds(l); (h.policy != helpEagerly || !isHeld) && !w.watchHeldLanes(l) {
		h.limitChanged = s.limitChanged.listen()
		if w.ring.len() > 0 { // w is about to block, and a worker pops more cheaply than it steals.
			w.flushRing()
			setFlag(&w.lane.hasLocalTasks, w.lane.workerCount > 1)
			w.lane.update()
		}
		s.unlockAndWake()
		return false
	}
	if h.request != nil { // A stream has several candidates, and waits for only one lane.
		canEnter := w.canTakeSlots(l)
		s.unlock()
		if !canEnter {
			return false
		}
		h.finishRequest()
		s.mu.Lock()
	}
	heldCount := len(w.extraLanes)
	if request := w.requestSlots(l); request != nil {
		h.request, h.requested, h.heldCount = request, t, heldCount
		s.unlockAndWake()
		return false
	}
	w.unlockAndRunInLane(l, heldCount, func() { h.claimAndRun(w, t) })
	return true
}

// finishRequest runs the requested task if sleep has received the slot, and otherwise withdraws the request.
func (h *helper) finishRequest() {
	request, t, hasWakeup := h.request, h.requested, h.hasWakeup
	h.limitChanged, h.request, h.requested, h.hasWakeup = nil, nil, nil, false
	if request == nil {
		return
	}
	w, l := request.worker, request.lane
	if w.finishSlotRequest(request, hasWakeup, h.heldCount) {
		w.unlockAndRunInLane(l, h.heldCount, func() { h.claimAndRun(w, t) })
	}
}

func (h *helper) claimAndRun(w *worker, t headerTask) {
	if t.getHeader().isUncounted || w.claimQueued(t) {
		h.isRunning = true
		w.runNested(t)
		h.isRunning = false
		w.adoptLabels(h.ctx)
	}
}

// claimQueued claims t wherever its entry is. If that is not in w's ring, it becomes a tombstone.
func (w *worker) claimQueued(t headerTask) bool {
	const compactionInterval = 256
	h := t.getHeader()
	l, isInRing := h.lane, false
	if w.lane == l && w.ring.len() > 0 && !h.isClaimed() {
		isInRing = w.ring.remove(t)
		if w.ring.len() > 0 {
			w.announceLocalTasks()
		}
	}
	mustUpdate := l.isExact() && l.hasBacklog.Load() // A submitter may need the capacity.
	switch {
	case isInRing:
		if l.claimEntry(t) == nil {
			return false
		}
	case !h.claim():
		return false
	case l.addCount(tombstoneCounter, 1)%compactionInterval == 0:
		mustUpdate = true
	}
	if mustUpdate {
		l.sched.mu.Lock()
		l.removeTombstones()
		l.update()
		l.sched.unlockAndWake()
	}
	return true
}

// runAsCurrent calls fn with w as the goroutine's current worker, and with a proc.
func (w *worker) runAsCurrent(fn func()) {
	if current := w.local.current.load(); current != w { // The caller is in a task of another executor.
		Block(func() {
			local := w.local
			local.current.store(w)
			defer local.current.store(current)
			w.runAsCurrent(fn)
		})
		return
	}
	if w.isInBlock() {
		w.exitBlock()
		defer w.enterBlock()
	}
	fn()
}

// unlockAndRunInLane calls fn with l, in which w has a slot, as the active lane. It then
// releases the slots that w has taken since extraLanes had length heldCount.
func (w *worker) unlockAndRunInLane(l *lane, heldCount int, fn func()) {
	s, outer := w.sched, w.activeLane
	if l == outer {
		s.unlock()
		w.runAsCurrent(fn)
		return
	}
	w.activateLane(l)
	s.unlockAndWake()
	defer func() {
		s.mu.Lock()
		w.activateLane(outer)
		w.releaseExtraSlots(heldCount)
		s.unlockAndWake()
	}()
	w.runAsCurrent(fn)
}

// enterLane waits for a slot in l, and calls fn there. It reports false if canceled is closed first.
func (w *worker) enterLane(l *lane, canceled <-chan struct{}, fn func()) bool {
	s := w.sched
	s.mu.Lock()
	heldCount := len(w.extraLanes)
	if request := w.requestSlots(l); request != nil {
		s.unlockAndWake()
		h := helper{request: request}
		sleep[struct{}](&h, canceled, nil, nil, nil)
		if !w.finishSlotRequest(request, h.hasWakeup, heldCount) {
			return false
		}
	}
	w.unlockAndRunInLane(l, heldCount, fn)
	return true
}

// finishSlotRequest reports whether the caller may use the slots, and then returns with mu held.
func (w *worker) finishSlotRequest(request *waiter, hasWakeup bool, heldCount int) bool {
	s, l := w.sched, request.lane
	if !hasWakeup {
		s.cancelWait(request, l)
	}
	isGranted := hasWakeup && request.err == nil
	s.putWaiter(request)
	s.mu.Lock()
	if !isGranted {
		w.releaseExtraSlots(heldCount)
		s.unlockAndWake()
	}
	return isGranted
}

// The following methods require scheduler.mu.

// holds reports whether w has a slot in l.
func (w *worker) holds(l *lane) bool { return l.contains(w.lane) || slices.Contains(w.extraLanes, l) }

// watchHeldLanes reports whether w has a slot in a full lane, l or an ancestor. If not, it has
// limitChanged notified when one becomes full.
func (w *worker) watchHeldLanes(l *lane) bool {
	for !w.holds(l) {
		l = l.parent
	}
	for ; l != nil; l = l.parent {
		if l.countAvailableSlots() <= 0 {
			return true
		}
		l.hasHelpers = true
	}
	return false
}

func (w *worker) activateLane(l *lane) {
	w.chargeLane()
	w.setActiveLane(l)
	w.chargeLane()
}

// canTakeSlots reports whether w can have a slot in l without passing anything that waits.
func (w *worker) canTakeSlots(l *lane) bool {
	for ; !w.holds(l); l = l.parent {
		if l.countFreeSlots() <= 0 || l.hasTasks() || l.slotWaiters.length > 0 {
			return false
		}
	}
	return true
}

// requestSlots gives w a slot in l and in each ancestor, or else returns a waiter for them.
func (w *worker) requestSlots(l *lane) *waiter {
	if w.canTakeSlots(l) {
		w.takeSlots(l)
		return nil
	}
	request := w.sched.getWaiter()
	request.worker, request.lane = w, l
	l.addSlotWaiter(request)
	return request
}

func (w *worker) takeSlots(l *lane) {
	for a := l; !w.holds(a); a = a.parent {
		a.activeCount++
		w.extraLanes = append(w.extraLanes, a)
	}
	l.update()
}

func (w *worker) releaseExtraSlots(heldCount int) {
	for _, l := range w.extraLanes[heldCount:] {
		l.activeCount--
	}
	for len(w.extraLanes) > heldCount {
		popLast(&w.extraLanes).update()
	}
}

func (l *lane) addSlotWaiter(request *waiter) {
	for w := range l.sched.allOwners {
		if w.hasSerialBatch && l.contains(w.lane) { // Its tasks were accepted before the request.
			w.flushRing()
			w.lane.update()
		}
	}
	request.position = l.totals.popCount + uint64(l.totals.entryCount+l.submitters.length)
	l.slotWaiters.pushBack(&request.node)
	l.update()
}

// grantSlots serves the slot waiters of every lane that has a free slot.
func (s *scheduler) grantSlots() {
	for n := s.grantableLanes.front; n != nil; {
		if n.value.serveSlotWaiter() {
			n = s.grantableLanes.front
		} else {
			n = n.next
		}
	}
}

// serveSlotWaiter reports false if l's first slot waiter must let earlier tasks start first.
func (l *lane) serveSlotWaiter() bool {
	if l.slotWaiters.length == 0 || l.countFreeSlots() <= 0 {
		l.update()
		return true
	}
	request := l.slotWaiters.front.value
	w, full := request.worker, l.parent.findFullLane()
	isDue := l.totals.popCount >= request.position || !l.hasTasks()
	switch {
	case full == nil && !isDue:
		return false
	case full != nil && !w.holds(full):
		full.addSlotWaiter(request)
		l.update()
		return true
	case !isDue:
		l.addProxy(full)
	}
	request.node.unlink()
	w.takeSlots(l)
	if l == request.lane {
		l.sched.wake(request, nil)
	} else {
		request.lane.addSlotWaiter(request)
	}
	return true
}

// addProxy is for a lane whose queued tasks are overtaken by slot waiters, which already have a
// slot in the full ancestor. The two lanes may never have a free slot at the same moment. So a
// proxy queues in the ancestor, and then waits for a slot in l like the others.
func (l *lane) addProxy(ancestor *lane) {
	if l.proxy == nil {
		l.proxy = &proxyTask{lane: ancestor, isUncounted: true, target: l}
		ancestor.pushSpilled(l.proxy)
	}
}

func (l *lane) retractProxy() {
	if l.proxy.claim() {
		l.proxy.lane.addCount(tombstoneCounter, 1)
	}
	l.proxy = nil
}

// A proxyTask runs the next task of target or of a descendant, whatever that is.
type proxyTask struct {
	header
	target *lane
}

func (t *proxyTask) getPC() uintptr { return 0 }

func (t *proxyTask) run(_ context.Context, w *worker) error {
	w.sched.mu.Lock()
	l := t.target.findNextLane()
	canRun := l.hasGlobalTasks() && t.target.getLimit() > 0
	paused := w.sched.limitChanged.listen()
	w.sched.unlock()
	if canRun {
		w.enterLane(l, paused, w.runNextOfLane)
	}
	return nil
}

func (t *proxyTask) finish(*worker, error) {
	t.lane.sched.mu.Lock()
	if t.target.proxy == t {
		t.target.proxy = nil
	}
	t.lane.sched.unlock()
}

// runNextOfLane runs the next task of w's active lane inside the current one.
func (w *worker) runNextOfLane() {
	s, l := w.sched, w.activeLane
	s.mu.Lock()
	entry, _ := l.popGlobal(false)
	if caller, isCaller := entry.(*queuedCaller); isCaller && !caller.isClaimed() {
		w.unlockAndHostCaller(caller)
		return
	}
	l.update()
	s.unlockAndWake()
	if entry != nil {
		if t := l.claimEntry(entry); t != nil {
			w.runNested(t)
		}
	}
}
