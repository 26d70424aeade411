package gmp

import (
	"context"
	"iter"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// This file has everything that depends on the runtime's memory layout, except for probeSyscall.
// It reads a goroutine's fields only after probeLayout has confirmed them, and writes none.

// A goroutine mirrors the layout of runtime.g in Go 1.27. The runtime never moves or
// frees a g, so the pointer is always safe to read through. It identifies a goroutine
// until that exits, and is then reused.
type goroutine struct {
	_            [14]uintptr
	syscallPC    uintptr // Where it last left Go for the kernel or for C.
	_            [3]uintptr
	status       uint32
	_            [12]byte
	_            uintptr
	_            int64
	waitReason   uint8 // Set before each wait, and not cleared.
	_            [15]byte
	_            [2]int64
	lockedThread uintptr
	_            [16]byte
	_            [3 + 3]uintptr
	_            uint64
	_            [5 + 3]uintptr
	labels       uintptr
	_            uintptr
	_            [2]int64
	_            uintptr
	bubble       uintptr // Its synctest bubble.
}

// The runtime's values for goroutine.status.
const (
	statusRunning = 2
	statusSyscall = 3
	statusWaiting = 4
	statusLeaked  = 10     // The garbage collector has proved that the wait never ends.
	statusScanBit = 0x1000 // Added while the garbage collector scans the stack.
)

// The runtime's values for goroutine.waitReason. The range from reasonSleep to
// reasonWaitGroup has the waits of channels, select, and packages time and sync.
// The durable reasons are their forms in a synctest bubble.
const (
	reasonNetwork          = 2
	reasonSemaphore        = 13
	reasonSleep            = 14
	reasonReceive          = 19
	reasonSend             = 20
	reasonWaitGroup        = 25
	reasonCoroutine        = 38
	reasonDurableReceive   = 42
	reasonDurableSend      = 43
	reasonDurableWaitGroup = 45
)

// An activity is what a goroutine is doing, as far as it decides its need of a core.
// The values are ordered by how certainly it needs none.
type activity uint8

const (
	activityRunning activity = iota // Also while it is runnable, or the garbage collector has stopped it.
	activityUnknown                 // Its status is unreadable, or does not tell.
	activityInC                     // It holds a thread, and may compute or sleep.
	activitySyscall                 // It holds a thread, and may compute in the kernel.
	activityWaiting                 // It waits for a timer, a channel, a lock or the network.
)

// getCurrentGoroutine relies on no layout.
func getCurrentGoroutine() *goroutine

// readActivity reports what g was doing a moment ago. Any goroutine may call it: the
// reads race with the runtime, and each returns a value that g recently had.
//
//go:norace
func (g *goroutine) readActivity() activity {
	if !canPeek {
		return activityUnknown
	}
	switch reason := g.waitReason; g.readStatus() {
	case statusSyscall:
		// On Windows every system call is a cgocall.
		if runtime.GOOS != "windows" && isCgoCall(g.syscallPC) {
			return activityInC
		}
		return activitySyscall
	case statusWaiting, statusLeaked:
		return classifyWait(reason)
	}
	return activityRunning
}

//go:norace
func (g *goroutine) readStatus() uint32 { return atomic.LoadUint32(&g.status) &^ statusScanBit }

func isCgoCall(pc uintptr) bool { return runtime.FuncForPC(pc).Name() == "runtime.cgocall" }

func classifyWait(reason uint8) activity {
	switch {
	case reason == reasonNetwork,
		reasonSleep <= reason && reason <= reasonWaitGroup,
		reasonDurableReceive <= reason && reason <= reasonDurableWaitGroup:
		return activityWaiting
	case reason == reasonCoroutine, reason == reasonSemaphore:
		// The body of iter.Pull may compute or block, and the semaphore may be the
		// garbage collector's or the lock of a file whose reader is blocked.
		return activityUnknown
	}
	return activityRunning
}

// holdsThread reports false if that is unknown.
//
//go:norace
func (g *goroutine) holdsThread() bool {
	return canPeek && (g.readStatus() == statusSyscall || g.lockedThread != 0)
}

// mayHaveLabels reports false only if g, the caller, certainly has no profiler labels.
//
//go:norace
func (g *goroutine) mayHaveLabels() bool { return !canPeek || g.labels != 0 }

// mayBeInBubble reports false only if g, the caller, is certainly in no synctest bubble.
//
//go:norace
func (g *goroutine) mayBeInBubble() bool { return !canPeek || g.bubble != 0 }

// isInBubble relies on the fake clock having no monotonic reading.
func isInBubble(now time.Time) bool { return now == now.Round(0) } //nolint:staticcheck // Equal ignores that reading.

// canPeek is set by the first call of New or NewPool, so that importing the package starts nothing.
var (
	canPeek   bool
	probeOnce sync.Once
)

// probeLayout puts goroutines in known states, and checks that they read so. The wait
// reasons that it checks lie in and above the ranges that classifyWait uses, so it
// fails on a version of Go that adds or removes one of them.
func probeLayout() {
	// The garbage collector can overwrite a wait reason before it is read, so one
	// failure proves nothing. A wrong layout fails every time.
	const attemptCount = 16
	for i := 0; mayPeek && !canPeek && i < attemptCount; i++ {
		canPeek = probeCoroutine() && probeChannel()
	}
}

// probeCoroutine relies on a coroutine's caller being parked while the body runs.
//
//go:norace
func probeCoroutine() (isCorrect bool) {
	caller := getCurrentGoroutine()
	next, _ := iter.Pull(func(func(struct{}) bool) {
		g := getCurrentGoroutine()
		isCorrect = g.readStatus() == statusRunning && caller.readStatus() == statusWaiting && probeOwnFields(g, caller)
	})
	next()
	return isCorrect
}

// probeOwnFields runs in a coroutine, so that it may change the labels.
//
//go:norace
func probeOwnFields(g, caller *goroutine) bool {
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels("gmp", "probe")))
	hasLabels := g.labels != 0
	pprof.SetGoroutineLabels(context.Background())
	runtime.LockOSThread()
	isLocked := g.lockedThread != 0 || runtime.GOARCH == "wasm"
	runtime.UnlockOSThread()
	return caller.waitReason == reasonCoroutine && hasLabels && g.labels == 0 && isLocked &&
		(g.bubble != 0) == isInBubble(time.Now()) && probeSyscall(g)
}

// probeChannel relies on the first goroutine at an unbuffered channel waiting for the second.
func probeChannel() bool {
	rendezvous, senderWaited := make(chan struct{}), make(chan bool, 1)
	go func() {
		rendezvous <- struct{}{}
		senderWaited <- getCurrentGoroutine().hasWaitedFor(reasonSend, reasonDurableSend)
	}()
	<-rendezvous
	receiverWaited := getCurrentGoroutine().hasWaitedFor(reasonReceive, reasonDurableReceive)
	return <-senderWaited || receiverWaited
}

//go:norace
func (g *goroutine) hasWaitedFor(reason, durableReason uint8) bool {
	return g.waitReason == reason || g.waitReason == durableReason
}

// getFuncPC returns the code address of fn, which must be a function. Package reflect
// would force the closure onto the heap.
func getFuncPC[F any](fn F) uintptr { return *(*uintptr)(getClosure(fn)) }

// getClosure identifies a function value, even among closures with the same code.
func getClosure[F any](fn F) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&fn)) }

// getChannelPointer and toChannel convert between a channel and a pointer, which may be weak.
func getChannelPointer(channel <-chan struct{}) *byte { return *(**byte)(unsafe.Pointer(&channel)) }
func toChannel(pointer *byte) chan struct{}           { return *(*chan struct{})(unsafe.Pointer(&pointer)) }

// A goroutineLocal is goroutine-local state. Tasks receive no handle, so Go, Block and
// the waits find the caller's worker here, and a goroutine that a task starts is external.
type goroutineLocal struct {
	g *goroutine
	// workers is a list, linked by worker.outer, of one worker for each scheduler whose
	// task the goroutine is in. All but current are in Block.
	workers, current localField[worker]
	handledLane      localField[lane]        // Set during a call of that lane's slow task handler.
	reader           localField[stageReader] // Set while Stream2 calls its source.
}

// A localField is accessed only by its goroutine, and is hidden from the race detector:
// the runtime reuses a g, with its local state, in an order that the detector cannot see.
type localField[T any] struct{ value *T }

//go:norace
func (f *localField[T]) load() *T { return f.value }

//go:norace
func (f *localField[T]) store(value *T) { f.value = value }

// locals is a hash table with open addressing and lock-free reads. Every Go, Block and
// Join reads it, and a general concurrent map would double the cost of a fork. It only
// grows: the runtime never frees a g either, and a g is ten times larger than its entry.
var locals struct {
	table atomic.Pointer[localTable]
	_     cacheLinePad
	mu    sync.Mutex // Guards count, and insertions.
	count int
}

// A localTable's length is a power of two, and at least four times its entry count.
type localTable []atomic.Pointer[goroutineLocal]

func init() { locals.table.Store(new(make(localTable, 256))) }

// findEntry returns g's entry, or the empty one where it belongs, and the entry's value.
func (t localTable) findEntry(g *goroutine) (*atomic.Pointer[goroutineLocal], *goroutineLocal) {
	const goldenRatio = 0x9e3779b97f4a7c15 // Knuth's multiplicative hashing.
	for i := uint(uint64(uintptr(unsafe.Pointer(g))) * goldenRatio >> 32); ; i++ {
		entry := &t[i&uint(len(t)-1)]
		if local := entry.Load(); local == nil || local.g == g {
			return entry, local
		}
	}
}

// findLocal returns nil for a goroutine that has never had local state.
func findLocal(g *goroutine) *goroutineLocal {
	_, local := locals.table.Load().findEntry(g)
	return local
}

// getLocal returns the caller's local state, and creates it if necessary.
func getLocal() *goroutineLocal {
	g := getCurrentGoroutine()
	if local := findLocal(g); local != nil {
		return local
	}
	locals.mu.Lock()
	defer locals.mu.Unlock()
	table := *locals.table.Load()
	if locals.count++; 4*locals.count > len(table) {
		grown := make(localTable, 2*len(table))
		for i := range table {
			if local := table[i].Load(); local != nil {
				entry, _ := grown.findEntry(local.g)
				entry.Store(local)
			}
		}
		locals.table.Store(&grown)
		table = grown
	}
	local := &goroutineLocal{g: g}
	entry, _ := table.findEntry(g)
	entry.Store(local)
	return local
}

// getCurrentWorker returns the worker of the task that is running, or nil.
func getCurrentWorker() *worker {
	if local := findLocal(getCurrentGoroutine()); local != nil {
		return local.current.load()
	}
	return nil
}

// findWorker returns the goroutine's worker in s, or nil if it is external. local may be nil.
func (local *goroutineLocal) findWorker(s *scheduler) *worker {
	if local == nil {
		return nil
	}
	w := local.workers.load()
	for w != nil && w.sched != s {
		w = w.outer
	}
	return w
}
