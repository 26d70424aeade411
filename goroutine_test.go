package gmp

import (
	"iter"
	"net"
	"runtime"
	"runtime/pprof"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// Without this test, a failed probe would make every other test run the fallback.
func TestProbeSucceedsUnlessDisabled(t *testing.T) {
	New().Close()
	if canPeek != mayPeek {
		t.Fatalf("canPeek = %t, expected %t: compare type goroutine with runtime.g of %s", canPeek, mayPeek, runtime.Version())
	}
	if g := getCurrentGoroutine(); !mayPeek && (g.readActivity() != activityUnknown || g.holdsThread() || !g.mayHaveLabels() || !g.mayBeInBubble()) {
		t.Error("the fallback gave a definite answer about a goroutine")
	}
}

// The probe's result is kept for the process, and the first executor may be created in a bubble.
func TestProbeSucceedsInBubble(t *testing.T) {
	skipUnlessPeeking(t)
	synctest.Test(t, func(t *testing.T) {
		for range 16 { // As in probeLayout, the garbage collector may spoil an attempt.
			if probeCoroutine() && probeChannel() {
				return
			}
		}
		t.Error("the probe failed in a bubble")
	})
}

func skipUnlessPeeking(t *testing.T) {
	t.Helper()
	if probeOnce.Do(probeLayout); !mayPeek {
		t.Skip("the gmp_nopeek build reads no goroutine")
	}
}

// assertActivity runs wait on a new goroutine, and calls release once that has the expected
// activity. The runtime has no event for this, so it polls. A bubble's clock does not
// advance meanwhile, so there the attempts are limited instead.
func assertActivity(t *testing.T, name string, expected activity, wait, release func()) {
	t.Helper()
	started := make(chan *goroutine, 1)
	var waiter sync.WaitGroup
	waiter.Go(func() { started <- getCurrentGoroutine(); wait() })
	defer waiter.Wait()
	defer release()
	g, deadline := <-started, time.Now().Add(20*time.Second)
	for attempt := 0; ; attempt++ {
		actual, now := g.readActivity(), time.Now()
		if actual == expected {
			return
		}
		if now.After(deadline) || isInBubble(now) && attempt > 50_000_000 {
			t.Errorf("%s: activity = %d, expected %d", name, actual, expected)
			return
		}
		runtime.Gosched()
	}
}

func TestReadActivity(t *testing.T) {
	skipUnlessPeeking(t)
	checkWaits := func(t *testing.T) {
		if actual := getCurrentGoroutine().readActivity(); actual != activityRunning {
			t.Errorf("the caller's activity = %d, expected %d", actual, activityRunning)
		}
		channel, unused := make(chan int), make(chan int)
		send, receive := func() { channel <- 0 }, func() { <-channel }
		assertActivity(t, "receive", activityWaiting, receive, send)
		assertActivity(t, "send", activityWaiting, send, receive)
		assertActivity(t, "select", activityWaiting, func() {
			select {
			case <-channel:
			case <-unused:
			}
		}, send)
		assertActivity(t, "coroutine", activityUnknown, func() {
			next, _ := iter.Pull(func(func(int) bool) { receive() })
			next()
		}, send)

		var mutex sync.Mutex
		mutex.Lock()
		assertActivity(t, "Mutex", activityWaiting, mutex.Lock, mutex.Unlock)
		var rwMutex sync.RWMutex
		rwMutex.Lock()
		assertActivity(t, "RLock", activityWaiting, rwMutex.RLock, rwMutex.Unlock)
		assertActivity(t, "Lock", activityWaiting, rwMutex.Lock, rwMutex.RUnlock)
		var group sync.WaitGroup
		group.Add(1)
		assertActivity(t, "WaitGroup", activityWaiting, group.Wait, group.Done)

		isReleased := make(chan struct{})
		assertActivity(t, "Sleep", activityWaiting, func() {
			for !isClosed(isReleased) {
				time.Sleep(5 * time.Millisecond)
			}
		}, func() { close(isReleased) })
	}
	t.Run("real_time", checkWaits)
	t.Run("bubble", func(t *testing.T) { synctest.Test(t, checkWaits) })
	t.Run("network", func(t *testing.T) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		assertActivity(t, "Accept", activityWaiting, func() { _, _ = listener.Accept() }, func() { listener.Close() })
	})
	t.Run("runnable", func(t *testing.T) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
		isReleased := make(chan struct{})
		assertActivity(t, "Gosched", activityRunning, func() {
			for !isClosed(isReleased) {
				runtime.Gosched()
			}
		}, func() { close(isReleased) })
	})
}

func TestGoroutineFieldsFollowRuntime(t *testing.T) {
	skipUnlessPeeking(t)
	assertFields := func(name string, expected [3]bool) {
		g := getCurrentGoroutine()
		if actual := [3]bool{g.mayHaveLabels(), g.holdsThread(), g.mayBeInBubble()}; actual != expected {
			t.Errorf("%s: labels, thread and bubble = %v, expected %v", name, actual, expected)
		}
	}
	pprof.SetGoroutineLabels(pprof.WithLabels(t.Context(), pprof.Labels("key", "value")))
	assertFields("labeled", [3]bool{true, false, false})
	pprof.SetGoroutineLabels(t.Context())
	runtime.LockOSThread()
	assertFields("locked", [3]bool{false, runtime.GOARCH != "wasm", false})
	runtime.UnlockOSThread()
	assertFields("plain", [3]bool{})
	synctest.Test(t, func(*testing.T) { assertFields("bubble", [3]bool{false, false, true}) })
}

func TestLocalTableKeepsEntriesWhenItGrows(t *testing.T) {
	// One more goroutine than the table may hold, within the race detector's limit.
	count := min(len(*locals.table.Load())/4+1, 4000)
	var registered, finished sync.WaitGroup
	registered.Add(count)
	for range count {
		finished.Go(func() {
			g, local := getCurrentGoroutine(), getLocal()
			registered.Done()
			if registered.Wait(); local.g != g || findLocal(g) != local || getLocal() != local {
				t.Error("a goroutine's local state changed, or belongs to another goroutine")
			}
		})
	}
	finished.Wait()
	if length := len(*locals.table.Load()); length < 4*count {
		t.Errorf("table length = %d for %d goroutines, expected >= %d", length, count, 4*count)
	}
	if findLocal(new(goroutine)) != nil {
		t.Error("findLocal returned state for an unknown goroutine")
	}
}
