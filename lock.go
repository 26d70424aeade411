package gmp

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A cacheLinePad separates fields that different cores write. Cache lines are 128
// bytes on some arm64 machines, and amd64 prefetches them in pairs.
type cacheLinePad [128]byte

// A spinLock guards critical sections of tens of nanoseconds.
//
// A sync.Mutex does not spin while other goroutines are runnable, and stays in starvation mode
// while thousands are. This lock spins with backoff, so that one core runs several critical
// sections in a row. If that fails, the holder has been descheduled: by the Go runtime, which a
// yield undoes, or by the kernel, which only a sleep does.
type spinLock struct {
	state atomic.Uint32 // 1 while it is locked.
	// isStalled says that a spin has failed. The holder may be behind thousands of runnable
	// goroutines, so they do not spin until the lock has changed hands.
	isStalled    atomic.Bool
	sleeperCount atomic.Int32
}

func (m *spinLock) Lock() {
	if !m.state.CompareAndSwap(0, 1) {
		m.lockContended()
	}
}

func (m *spinLock) Unlock() { m.state.Store(0) }

func (m *spinLock) lockContended() {
	const maxYieldCount = 4
	for round := 0; !m.spinForLock(); round++ {
		setFlag(&m.isStalled, true)
		if round < maxYieldCount || isInBubble(time.Now()) {
			runtime.Gosched()
			continue
		}
		m.sleeperCount.Add(1)
		time.Sleep(20 * time.Microsecond << min(round-maxYieldCount, 6))
		m.sleeperCount.Add(-1)
	}
	setFlag(&m.isStalled, false)
}

// spinForLock gives up after about 40 µs.
func (m *spinLock) spinForLock() bool {
	for attempt := range 10 {
		spin(2048 << min(attempt, 3))
		if m.state.Load() == 0 && m.state.CompareAndSwap(0, 1) {
			return true
		}
		if m.isStalled.Load() {
			break
		}
	}
	return false
}

// spin takes about one cycle for each iteration, and accesses no memory. It is bounded
// by a count, because the clock does not advance in a synctest bubble.
//
//go:noinline
func spin(iterations int) {
	for range iterations {
	}
}

// setFlag writes only a changed value, so that readers keep the cache line.
func setFlag(flag *atomic.Bool, value bool) {
	if flag.Load() != value {
		flag.Store(value)
	}
}

// A signal is a condition variable that works with select. Notifying costs one load
// while it has no listener.
//
// A listener calls listen, tests its condition, and then receives. A notifier changes
// the condition and then calls notify. In that order no wakeup is lost.
type signal struct {
	pending atomic.Pointer[chan struct{}]
}

// listen returns a channel that the next notify closes.
func (s *signal) listen() <-chan struct{} {
	for {
		if channel := s.pending.Load(); channel != nil {
			return *channel
		}
		channel := make(chan struct{})
		if s.pending.CompareAndSwap(nil, &channel) {
			return channel
		}
	}
}

func (s *signal) hasListener() bool { return s.pending.Load() != nil }

func (s *signal) notify() {
	if s.hasListener() {
		s.closePending()
	}
}

func (s *signal) closePending() {
	if channel := s.pending.Swap(nil); channel != nil {
		close(*channel)
	}
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

// A waiter is a parked goroutine: an idle worker, a task that needs a proc or a slot,
// or a submitter that needs queue capacity. scheduler.mu guards it while it is in a
// waitQueue. Whoever removes it calls scheduler.wake, which sends exactly one wakeup.
type waiter struct {
	node      node[*waiter]
	wakeup    chan struct{}
	nextWoken *waiter
	err       error // The result of the wait.

	worker   *worker // Unset for a submitter.
	task     task    // The task that a submitter submits, or that an idle worker receives.
	lane     *lane   // The lane in which a task needs a slot.
	position uint64  // The pop count at which every earlier task has left the queue.
}

// A waitQueue is in arrival order.
type waitQueue = list[*waiter]

func (w *waiter) init() *waiter {
	w.node.value, w.wakeup = w, make(chan struct{}, 1)
	return w
}
