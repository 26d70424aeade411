package gmp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/gmp/gmp"
)

// hangTimeout is far above what any test needs, even in a stress build or under emulation.
const hangTimeout = 2 * time.Minute

// failOnHang crashes the test binary, with t's name and every goroutine's stack,
// if t has not ended within hangTimeout. Call it outside any synctest bubble.
func failOnHang(t testing.TB) {
	timer := startWatchdog(t)
	t.Cleanup(func() { timer.Stop() })
}

// startWatchdog returns failOnHang's timer, for a long test to reset as it goes.
func startWatchdog(t testing.TB) *time.Timer {
	return time.AfterFunc(hangTimeout, func() {
		debug.SetTraceback("all")
		panic(t.Name() + " hangs")
	})
}

// An executorFactory makes an executor of one kind, with the given limit.
type executorFactory func(limit int, opts ...gmp.Option) *gmp.Executor

// newFactory returns an executorFactory that calls New with the given procs.
func newFactory(procs int) executorFactory {
	return func(limit int, opts ...gmp.Option) *gmp.Executor {
		return gmp.New(append([]gmp.Option{gmp.WithProcs(procs), gmp.WithLimit(limit)}, opts...)...)
	}
}

// forEachKind runs test on New at 1, 2 and 8 procs, and on NewPool. The test
// closes what it makes.
func forEachKind(t *testing.T, test func(t *testing.T, newExecutor executorFactory)) {
	run := func(name string, newExecutor executorFactory) {
		t.Run(name, func(t *testing.T) {
			failOnHang(t)
			test(t, newExecutor)
		})
	}
	for _, procs := range []int{1, 2, 8} {
		run(fmt.Sprintf("New/procs=%d", procs), newFactory(procs))
	}
	run("NewPool", gmp.NewPool)
}

// waitForStats yields until e's statistics show a state for which there is no
// event to wait on. It is not for synctest bubbles, which have synctest.Wait.
func waitForStats(e *gmp.Executor, reached func(gmp.Stats) bool) {
	for !reached(e.Stats()) {
		runtime.Gosched()
	}
}

// must fails the test, from any goroutine, if a submit was rejected.
func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Errorf("unexpected error: %v", err)
	}
}

// assertMisusePanic checks that call panics with a "gmp:" message that contains cause.
func assertMisusePanic(t *testing.T, cause string, call func()) {
	t.Helper()
	defer func() {
		t.Helper()
		message := fmt.Sprint(recover())
		if !strings.HasPrefix(message, "gmp:") || !strings.Contains(message, cause) {
			t.Errorf("panicked with %q, expected a gmp: message that contains %q", message, cause)
		}
	}()
	call()
}

// runInBubble runs test in a synctest bubble. Fake time advances only when every
// goroutine is blocked.
func runInBubble(t *testing.T, test func(t *testing.T)) {
	failOnHang(t)
	defer func() { // A deadlock fails this test only.
		if value := recover(); value != nil {
			t.Errorf("%v\n%.20000s", value, dumpStacks())
		}
	}()
	synctest.Test(t, test)
}

// forEachKindInBubble is forEachKind, with a bubble for each kind.
func forEachKindInBubble(t *testing.T, test func(t *testing.T, newExecutor executorFactory)) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		runInBubble(t, func(t *testing.T) { test(t, newExecutor) })
	})
}

// forEachCaller runs test on each kind of executor, from an external caller and from
// one of its tasks, and on a lane from a task of its parent.
func forEachCaller(t *testing.T, limit int, test func(t *testing.T, e *gmp.Executor)) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(limit, mutePanics)
		defer e.Close()
		t.Run("external", func(t *testing.T) { test(t, e) })
		t.Run("internal", func(t *testing.T) { must(t, runAsTask(e, func() { test(t, e) })) })
		t.Run("lane", func(t *testing.T) { must(t, runAsTask(e, func() { test(t, e.NewLane()) })) })
	})
}

var (
	errFirst, errSecond = errors.New("first"), errors.New("second")
	mutePanics          = gmp.WithPanicHandler(func(*gmp.PanicError) {})
)

// assertEqual fails the test, from any goroutine, if actual is not expected.
func assertEqual[T comparable](t testing.TB, what string, actual, expected T) {
	if actual != expected {
		t.Helper()
		t.Errorf("%s: got %v, expected %v", what, actual, expected)
	}
}

func assertErrorIs(t *testing.T, actual, expected error) {
	t.Helper()
	if !errors.Is(actual, expected) {
		t.Errorf("got error %v, expected %v", actual, expected)
	}
}

// assertPanicValue checks that actual is a *PanicError of value, wrapped only once.
func assertPanicValue(t *testing.T, actual, value any) {
	t.Helper()
	if p, ok := actual.(*gmp.PanicError); !ok || p.Value != value {
		t.Errorf("got %v, expected a *PanicError of %v", actual, value)
	}
}

func assertSequence(t *testing.T, actual []int, n int) {
	t.Helper()
	if !slices.Equal(actual, slices.Collect(newSequence(n))) {
		t.Errorf("got %v, expected the first %d numbers in order", actual, n)
	}
}

// goTimes submits task n times.
func goTimes(t testing.TB, e *gmp.Executor, n int, task func()) {
	t.Helper()
	for range n {
		must(t, e.Go(task))
	}
}

// runConcurrently calls fn(0) to fn(n-1), each on a goroutine, and waits for them.
func runConcurrently(n int, fn func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { fn(i) })
	}
	wg.Wait()
}

// parkTasks starts n tasks that stay in Block until release is called.
func parkTasks(t testing.TB, e *gmp.Executor, n int) (release func()) {
	var started sync.WaitGroup
	started.Add(n)
	gate := make(chan struct{})
	goTimes(t, e, n, func() { gmp.Block(func() { started.Done(); <-gate }) })
	started.Wait()
	return func() { close(gate) }
}

// goAsync calls e.Go on a goroutine, and waits until it returns or blocks.
// It needs a bubble.
func goAsync(e *gmp.Executor, task func()) <-chan error {
	return callInBackground(func() error { return e.Go(task) })
}

// newForbiddenTask is a task that must be rejected or dropped.
func newForbiddenTask(t testing.TB) func() {
	return func() { t.Error("a task ran that was rejected or dropped") }
}

// startClosing calls e.Close on a goroutine, and waits until it returns or
// blocks. It needs a bubble.
func startClosing(e *gmp.Executor) <-chan struct{} {
	returned := make(chan struct{}, 1)
	go func() { e.Close(); returned <- struct{}{} }()
	synctest.Wait()
	return returned
}

// respawnUntil returns a task that submits itself again until done. It submits
// fanOut tasks in all each time, the others empty.
func respawnUntil(t *testing.T, e *gmp.Executor, fanOut int, done func() bool) (task func()) {
	return func() {
		if !done() {
			goTimes(t, e, fanOut-1, func() {})
			must(t, e.Go(task))
		}
	}
}

// submitFunc submits a task that has no result.
func submitFunc(e *gmp.Executor, task func()) *gmp.Future[int] {
	return gmp.Submit(context.Background(), e, withNoResult(task))
}

// waitForError waits for f's error.
func waitForError[T any](f *gmp.Future[T]) error {
	_, err := f.Wait(context.Background())
	return err
}

// runAsTask runs task on e, and waits for it.
func runAsTask(e *gmp.Executor, task func()) error { return waitForError(submitFunc(e, task)) }

// newCanceledContext returns a context that has been canceled.
func newCanceledContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// newBarrier returns a function that blocks until n callers are in it.
func newBarrier(n int) func() {
	var pending sync.WaitGroup
	pending.Add(n)
	return func() { pending.Done(); pending.Wait() }
}

// recoverPanic returns what call panics with.
func recoverPanic(call func()) (value any) {
	defer func() { value = recover() }()
	call()
	return nil
}

func panicWithEOF() { panic(io.EOF) }

// spinFor keeps a core busy for at least d of real time.
func spinFor(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
	}
}

// A runLog counts the runs of numbered tasks. It is plain memory, so the race
// detector also checks that waiting for a task makes its writes visible.
type runLog []int

func (l runLog) task(i int) func() { return func() { l[i]++ } }

func (l runLog) assertEachOnce(t testing.TB) {
	if i := slices.IndexFunc(l, func(runs int) bool { return runs != 1 }); i >= 0 {
		t.Helper()
		t.Errorf("task %d of %d ran %d times", i, len(l), l[i])
	}
}

// A concurrencyTracker records the peak number of concurrent calls of during.
type concurrencyTracker struct {
	mu        sync.Mutex
	now, peak int
}

func (h *concurrencyTracker) during(fn func()) {
	h.add(1)
	defer h.add(-1)
	fn()
}

func (h *concurrencyTracker) add(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.now += n
	h.peak = max(h.peak, h.now)
}

// visit yields inside during, so that concurrent calls overlap.
func (h *concurrencyTracker) visit() { h.during(func() { gmp.Block(runtime.Gosched) }) }

func (h *concurrencyTracker) assertAtMost(t testing.TB, limit int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.peak > limit {
		t.Helper()
		t.Errorf("%d ran at once, expected at most %d", h.peak, limit)
	}
}

// A slowLog collects reports. Read them once the executor is closed.
type slowLog struct {
	mu      sync.Mutex
	reports []gmp.SlowTask
}

func (l *slowLog) option() gmp.Option {
	return gmp.WithSlowTaskHandler(func(report gmp.SlowTask) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.reports = append(l.reports, report)
	})
}

// newSequence yields 0 to n-1.
func newSequence(n int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := 0; i < n && yield(i); {
			i++
		}
	}
}

// newSequenceChannel returns a closed channel that holds 0 to n-1.
func newSequenceChannel(n int) <-chan int {
	items := make(chan int, n)
	defer close(items)
	for i := range n {
		items <- i
	}
	return items
}

func echoItem(_ context.Context, i int) (int, error) { return i, nil }

// drainStream collects the results, and the error if that is the last thing yielded.
func drainStream[R any](stream iter.Seq2[R, error]) (results []R, err error) {
	for result, itemErr := range stream {
		if err = itemErr; err == nil {
			results = append(results, result)
		}
	}
	return results, err
}

// runInSubprocess runs body in a new process that runs only t, and returns how
// that ended. The new process exits as soon as body returns.
func runInSubprocess(t *testing.T, body func()) (output string, err error) {
	const marker = "GMP_TEST_OWN_PROCESS"
	if os.Getenv(marker) != "" {
		body()
		t.SkipNow()
	}
	failOnHang(t)
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=1m", fmt.Sprint("-test.short=", testing.Short()))
	cmd.Env = append(os.Environ(), marker+"=1", "GORACE=atexit_sleep_ms=0")
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		t.Skipf("cannot start a process here: %v", err)
	}
	return string(out), err
}

// scaleDown returns n, or a twentieth of it under -short and in the builds
// that are many times slower.
func scaleDown(n int) int {
	if testing.Short() || getBuildSetting("-race") != "" || getBuildSetting("-tags") != "" {
		return n / 20
	}
	return n
}

// readLiveHeapBytes collects twice, which also empties every sync.Pool.
func readLiveHeapBytes() int {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// waitUntilCollected runs the collector until p's object has been freed.
func waitUntilCollected[T any](p weak.Pointer[T]) {
	for p.Value() != nil {
		runtime.GC()
	}
}

// assertCollected checks that the objects are unreachable. It allows several
// collections, for sync.Pool's victim cache and for cleanups.
func assertCollected[T any](t testing.TB, pointers ...weak.Pointer[T]) {
	t.Helper()
	index := 0
	for range 20 {
		runtime.GC()
		if index = slices.IndexFunc(pointers, func(p weak.Pointer[T]) bool { return p.Value() != nil }); index < 0 {
			return
		}
	}
	t.Errorf("object %d of %d is still reachable", index, len(pointers))
}

func withJobLabel(job string) context.Context {
	return pprof.WithLabels(context.Background(), pprof.Labels("job", job))
}

var (
	jobLabelPattern = regexp.MustCompile(`# labels: .*"job":"([^"]*)"`)
	jobLabelMu      sync.Mutex
)

// assertJobLabel checks the calling goroutine's label, which Go shows only in a profile.
func assertJobLabel(t *testing.T, where, expected string) {
	t.Helper()
	jobLabelMu.Lock() // so that one goroutine is writing a profile
	defer jobLabelMu.Unlock()
	var profile strings.Builder
	must(t, pprof.Lookup("goroutine").WriteTo(&profile, 1))
	for record := range strings.SplitSeq(profile.String(), "\n\n") {
		if strings.Contains(record, "runtime/pprof.writeGoroutine") {
			actual := ""
			if match := jobLabelPattern.FindStringSubmatch(record); match != nil {
				actual = match[1]
			}
			if actual != expected {
				t.Errorf("%s: the label is %q, expected %q", where, actual, expected)
			}
			return
		}
	}
	t.Errorf("%s: the caller is not in the goroutine profile", where)
}

// startBusyGoroutines keeps n goroutines runnable until the test ends, so that the
// runtime's counts say nothing of which tasks are blocked. Call it outside any
// bubble.
func startBusyGoroutines(t *testing.T, n int) {
	var stop atomic.Bool
	var goroutines sync.WaitGroup
	for range n {
		goroutines.Go(func() {
			for !stop.Load() {
				runtime.Gosched()
			}
		})
	}
	t.Cleanup(func() { stop.Store(true); goroutines.Wait() })
}

// sleepInBlock waits for d without a proc.
func sleepInBlock(d time.Duration) { gmp.Block(func() { time.Sleep(d) }) }

// receiveInBlock waits for gate without a proc.
func receiveInBlock(gate <-chan struct{}) { gmp.Block(func() { <-gate }) }

// forEachQueueSize runs test in a bubble on each kind of executor and on a lane of
// each, with the given limit and each of the queue sizes. It closes them.
func forEachQueueSize(t *testing.T, limit int, sizes []int, test func(t *testing.T, e *gmp.Executor, size int)) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		for _, size := range sizes {
			for _, where := range []string{"root", "lane"} {
				t.Run(fmt.Sprintf("%s/queue=%d", where, size), func(t *testing.T) {
					runInBubble(t, func(t *testing.T) {
						e := newExecutor(limit, gmp.WithQueueSize(size))
						defer e.Close()
						if where == "lane" {
							e = e.NewLane()
						}
						test(t, e, size)
					})
				})
			}
		}
	})
}

// A faultyError is an error that can be compared, and whose every method panics.
type faultyError string

func (e faultyError) Error() string { panic("Error of " + string(e)) }
func (e faultyError) Unwrap() error { panic("Unwrap of " + string(e)) }
func (e faultyError) Is(error) bool { panic("Is of " + string(e)) }
func (e faultyError) As(any) bool   { panic("As of " + string(e)) }

// containsError is errors.Is for errors whose methods must not be called. It looks
// only inside a *PanicError and inside what errors.Join returns.
func containsError(err, expected error) bool {
	switch wrapper := err.(type) {
	case *gmp.PanicError:
		return wrapper.Value == expected
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(wrapper.Unwrap(), func(inner error) bool { return containsError(inner, expected) })
	}
	return err == expected
}

// assertSubprocessSucceeds is runInSubprocess for a body that must neither fail nor crash.
func assertSubprocessSucceeds(t *testing.T, body func()) {
	t.Helper()
	if output, err := runInSubprocess(t, body); err != nil {
		t.Errorf("%v\n%.4000s", err, output)
	}
}

// newStreamOfForm streams 0 to n-1 through fn, by the call that form names. A window
// of 0 is the default.
func newStreamOfForm(ctx context.Context, e *gmp.Executor, form string, n, window int, unordered bool, fn func(context.Context, int) (int, error)) iter.Seq2[int, error] {
	var opts []gmp.StreamOption
	if window > 0 {
		opts = append(opts, gmp.WithWindow(window))
	}
	if unordered {
		opts = append(opts, gmp.Unordered())
	}
	switch form {
	case "Stream2":
		return gmp.Stream2(ctx, e, gmp.Stream(ctx, e, newSequence(n), echoItem), fn, opts...)
	case "StreamChan":
		return gmp.StreamChan(ctx, e, newSequenceChannel(n), fn, opts...)
	}
	return gmp.Stream(ctx, e, newSequence(n), fn, opts...)
}

// assertStreamed checks what a stream of 0 to n-1 yielded before it ended with err.
func assertStreamed(t *testing.T, actual []int, err error, n int, unordered bool) {
	t.Helper()
	if unordered {
		actual = slices.Sorted(slices.Values(actual))
	}
	switch {
	case err == nil:
		assertSequence(t, actual, n)
	case unordered:
		assertEqual(t, "different results", len(slices.Compact(actual)), len(actual))
	default:
		assertSequence(t, actual, len(actual))
	}
}

// newKeyedWithLimits returns a Keyed with a limit and a queue size for each key. A size of
// 0 is the default.
func newKeyedWithLimits(e *gmp.Executor, limit, queueSize int) *gmp.Keyed[int] {
	opts := []gmp.KeyedOption{gmp.WithKeyLimit(limit)}
	if queueSize > 0 {
		opts = append(opts, gmp.WithKeyQueueSize(queueSize))
	}
	return gmp.NewKeyed[int](e, opts...)
}

// forEachKindAndLaneInBubble is forEachKindInBubble, and also runs test on a lane of each
// kind of executor. The lane's parent has spare slots.
func forEachKindAndLaneInBubble(t *testing.T, test func(t *testing.T, newExecutor executorFactory)) {
	forEachKindInBubble(t, test)
	t.Run("lane", func(t *testing.T) {
		forEachKindInBubble(t, func(t *testing.T, newParent executorFactory) { test(t, newLaneFactory(t, newParent)) })
	})
}

// newLaneFactory returns an executorFactory of lanes. Each has its own parent,
// with spare slots, which is closed when the test ends.
func newLaneFactory(t *testing.T, newParent executorFactory) executorFactory {
	return func(limit int, opts ...gmp.Option) *gmp.Executor {
		parent := newParent(limit + 4)
		t.Cleanup(parent.Close)
		return parent.NewLane(append([]gmp.Option{gmp.WithLimit(limit)}, opts...)...)
	}
}

// sampleQueueSizes are no queue, a small queue whose size is exact, and the default.
var sampleQueueSizes = []int{0, 2, 4096}

// noContext is a nil context, for tests of misuse.
var noContext context.Context

// withNoResult adapts task to the calls that return a value and an error.
func withNoResult(task func()) func(context.Context) (int, error) {
	return func(context.Context) (int, error) { task(); return 0, nil }
}

// doPlain calls Do for a task that has no result.
func doPlain(ctx context.Context, e *gmp.Executor, task func()) error {
	_, err := gmp.Do(ctx, e, withNoResult(task))
	return err
}

// callInBackground runs call on a goroutine, and waits until it returns or blocks.
// It needs a bubble.
func callInBackground(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	synctest.Wait()
	return result
}

// doInBackground is callInBackground for doPlain.
func doInBackground(ctx context.Context, e *gmp.Executor, task func()) <-chan error {
	return callInBackground(func() error { return doPlain(ctx, e, task) })
}

// shutDownAfter calls Shutdown with the given timeout.
func shutDownAfter(e *gmp.Executor, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return e.Shutdown(ctx)
}

// assertTaskTotals checks the counters of an idle executor.
func assertTaskTotals(t *testing.T, e *gmp.Executor, completed, dropped int) {
	t.Helper()
	s := e.Stats()
	assertEqual(t, "Submitted", s.Submitted, uint64(completed+dropped))
	assertEqual(t, "Completed", s.Completed, uint64(completed))
	assertEqual(t, "Dropped", s.Dropped, uint64(dropped))
	assertEqual(t, "unfinished tasks", s.Running+s.Blocked+s.Queued+s.Delayed, 0)
}

// assertOnlySlowTask checks that log has one report, of the function called name.
func assertOnlySlowTask(t *testing.T, log *slowLog, name string) {
	t.Helper()
	if len(log.reports) != 1 || !strings.HasSuffix(log.reports[0].Func, "gmp_test."+name) {
		t.Fatalf("got the reports %v, expected one of %s", log.reports, name)
	}
}

// getGoroutineID returns the ID of the caller's goroutine.
func getGoroutineID() string {
	var header [64]byte
	return strings.Fields(string(header[:runtime.Stack(header[:], false)]))[1]
}

// dumpStacks returns the stacks of all goroutines.
func dumpStacks() string {
	buffer := make([]byte, 1<<20)
	return string(buffer[:runtime.Stack(buffer, true)])
}

// newTaskWithPayload returns a task, and a pointer to memory that only the task keeps alive.
func newTaskWithPayload() (func(), weak.Pointer[[1 << 10]byte]) {
	payload := new([1 << 10]byte)
	return func() { runtime.KeepAlive(payload) }, weak.Make(payload)
}

// getBuildSetting returns the value of a build flag such as -tags, or "".
func getBuildSetting(key string) string {
	info, _ := debug.ReadBuildInfo()
	for _, setting := range info.Settings {
		if setting.Key == key {
			return setting.Value
		}
	}
	return ""
}

// canReadGoroutineStatus is whether this build reads goroutine status from the runtime.
var canReadGoroutineStatus = !strings.Contains(getBuildSetting("-tags"), "gmp_nopeek")

func skipWithoutGoroutineStatus(t *testing.T) {
	if !canReadGoroutineStatus {
		t.Skip("this build does not read goroutine status")
	}
}

// skipInSlowBuilds skips a test wherever scaleDown would shrink one.
func skipInSlowBuilds(t *testing.T) {
	if scaleDown(100) < 100 {
		t.Skip("not for short runs or instrumented builds")
	}
}

// useGOMAXPROCS sets GOMAXPROCS until the test ends.
func useGOMAXPROCS(t *testing.T, n int) {
	before := runtime.GOMAXPROCS(n)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

// A computeGauge is a lock-free concurrencyTracker, so that a task never blocks in it.
type computeGauge struct{ now, peak atomic.Int64 }

func (g *computeGauge) during(fn func()) {
	now := g.now.Add(1)
	defer g.now.Add(-1)
	for peak := g.peak.Load(); now > peak && !g.peak.CompareAndSwap(peak, now); {
		peak = g.peak.Load()
	}
	fn()
}

func (g *computeGauge) assertAtMost(t *testing.T, limit int) {
	t.Helper()
	if peak := int(g.peak.Load()); peak > limit {
		t.Errorf("%d tasks ran at once, expected at most %d", peak, limit)
	}
}

// computeUntil stays runnable until isDone returns true, and lets other goroutines run.
func computeUntil(isDone func() bool) {
	for !isDone() {
		runtime.Gosched()
	}
}
