package gmp_test

import (
	"context"
	"io"
	"net"
	"os"
	"reflect"
	"runtime"
	"runtime/metrics"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

// In a bubble, these overrun the default time slice.
func slowPlain()                                   { time.Sleep(time.Second) }
func slowWithContext(context.Context)              { slowPlain() }
func slowWithResult(context.Context) (int, error)  { slowPlain(); return 0, nil }
func slowMember() error                            { slowPlain(); return nil }
func slowItem(context.Context, int) error          { slowPlain(); return nil }
func slowMapper(context.Context, int) (int, error) { slowPlain(); return 0, nil }
func slowLeaf(int, int) int                        { slowPlain(); return 0 }
func slowHalf(d time.Duration) int                 { time.Sleep(d); return 0 }

func slowAfterJoin(ctx context.Context) {
	gmp.Join(ctx.Value(slowReceiver{}).(*gmp.Executor), func() {}, func() {})
	slowPlain()
}

type slowReceiver struct{}

func (*slowReceiver) run() { slowPlain() }

func TestSlowTaskReportNamesTheSubmittedFunction(t *testing.T) {
	ctx := context.Background()
	type executor = *gmp.Executor
	runGroup := func(e executor, limit int) {
		g, _ := gmp.NewGroup(ctx, e)
		g.SetLimit(limit)
		g.Go(func() error { return nil })
		g.Go(slowMember)
		_ = g.Wait()
	}
	for name, c := range map[string]struct {
		function any
		submit   func(executor)
	}{
		"Go":              {slowPlain, func(e executor) { _ = e.Go(slowPlain) }},
		"TryGo":           {slowPlain, func(e executor) { _ = e.TryGo(slowPlain) }},
		"GoContext":       {slowWithContext, func(e executor) { _ = e.GoContext(ctx, slowWithContext) }},
		"GoAfter":         {slowWithContext, func(e executor) { _ = e.GoAfter(ctx, time.Minute, slowWithContext) }},
		"Do":              {slowWithResult, func(e executor) { _, _ = gmp.Do(ctx, e, slowWithResult) }},
		"Submit":          {slowWithResult, func(e executor) { _ = waitForError(gmp.Submit(ctx, e, slowWithResult)) }},
		"TrySubmit":       {slowWithResult, func(e executor) { _, _ = gmp.TrySubmit(ctx, e, slowWithResult) }},
		"Group":           {slowMember, func(e executor) { runGroup(e, -1) }},
		"LimitedGroup":    {slowMember, func(e executor) { runGroup(e, 1) }},
		"JoinFirst":       {slowPlain, func(e executor) { gmp.Join(e, slowPlain, func() {}) }},
		"JoinSecond":      {slowPlain, func(e executor) { gmp.Join(e, func() {}, slowPlain) }},
		"JoinFunc":        {slowHalf, func(e executor) { gmp.JoinFunc(e, slowHalf, 0, time.Second) }},
		"AfterJoin":       {slowAfterJoin, func(e executor) { _ = e.GoContext(context.WithValue(ctx, slowReceiver{}, e), slowAfterJoin) }},
		"For":             {slowItem, func(e executor) { _ = gmp.For(ctx, e, 1, slowItem) }},
		"Map":             {slowMapper, func(e executor) { _, _ = gmp.Map(ctx, e, []int{0}, slowMapper) }},
		"Reduce":          {slowLeaf, func(e executor) { _, _ = gmp.Reduce(ctx, e, 1, slowLeaf, func(int, int) int { return 0 }) }},
		"Stream":          {slowMapper, func(e executor) { _, _ = drainStream(gmp.Stream(ctx, e, newSequence(1), slowMapper)) }},
		"Keyed.Go":        {slowPlain, func(e executor) { k := gmp.NewKeyed[int](e); _ = k.Go(0, func() {}); _ = k.Go(0, slowPlain) }},
		"Keyed.GoContext": {slowWithContext, func(e executor) { _ = gmp.NewKeyed[int](e).GoContext(ctx, 0, slowWithContext) }},
		"SubmitKeyed":     {slowWithResult, func(e executor) { gmp.SubmitKeyed(ctx, gmp.NewKeyed[int](e), 0, slowWithResult) }},
	} {
		t.Run(name, func(t *testing.T) {
			function := runtime.FuncForPC(reflect.ValueOf(c.function).Pointer())
			file, line := function.FileLine(function.Entry())
			forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
				var log slowLog
				e := newExecutor(4, gmp.WithName("images"), log.option())
				callFromBothSides(t, e, func() { c.submit(e) })
				e.Close()
				assertEqual(t, "report count", len(log.reports), 2)
				for i, r := range log.reports {
					if r.Elapsed <= 10*time.Millisecond || r.Elapsed > time.Second || name == "Go" && i == 0 && r.Elapsed > 50*time.Millisecond {
						t.Errorf("report %d has Elapsed %v", i, r.Elapsed)
					}
					// An internal join may run a half in place, which is reported as the enclosing task.
					if i == 0 || !strings.HasPrefix(name, "Join") {
						assertEqual(t, "report", r, gmp.SlowTask{ExecutorName: "images", Func: function.Name(), File: file, Line: line, Elapsed: r.Elapsed})
					}
				}
			})
		})
	}
}

func TestSlowMethodValueHasANameAndNoPosition(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		var log slowLog
		e := gmp.NewPool(1, log.option())
		must(t, e.Go(new(slowReceiver).run))
		e.Close()
		assertOnlySlowTask(t, &log, "(*slowReceiver).run")
		assertEqual(t, "File", log.reports[0].File, "")
	})
}

func TestTimeSliceCountsUninterruptedTimeOnly(t *testing.T) {
	const slice = 25 * time.Millisecond
	overrun := func() { time.Sleep(slice + 1) }
	for name, c := range map[string]struct {
		task        func()
		reportCount int
	}{
		"under":             {func() { time.Sleep(slice - 1) }, 0},
		"over":              {overrun, 1},
		"over, then Goexit": {func() { overrun(); runtime.Goexit() }, 1},
		"over, then Block":  {func() { overrun(); gmp.Block(func() {}) }, 1},
		"in Block":          {func() { gmp.Block(slowPlain) }, 0},
		"around Block":      {func() { time.Sleep(slice - 1); gmp.Block(func() {}); time.Sleep(slice - 1) }, 0},
		"after Block":       {func() { gmp.Block(func() {}); overrun() }, 1},
		"over three times":  {func() { slowPlain(); gmp.Yield(); slowPlain(); gmp.Block(func() {}); slowPlain() }, 1},
	} {
		t.Run(name, func(t *testing.T) {
			forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
				var log slowLog
				e := newExecutor(4, gmp.WithTimeSlice(slice), log.option())
				goTimes(t, e, 4, c.task)
				e.Close()
				assertEqual(t, "reports and SlowTasks", [2]int{len(log.reports), int(e.Stats().SlowTasks)}, [2]int{4 * c.reportCount, 4 * c.reportCount})
			})
		})
	}
}

func TestSlowTasksAreCountedWithoutAHandler(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		goTimes(t, e, 200, func() { time.Sleep(time.Millisecond) })
		goTimes(t, e, 3, func() { slowPlain(); gmp.Yield(); slowPlain() })
		e.Close()
		assertEqual(t, "SlowTasks", e.Stats().SlowTasks, 3)
	})
}

func TestSlowTaskHandlersOverlapAndCloseWaitsForThem(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		var handlers concurrencyTracker
		var e *gmp.Executor
		e = newExecutor(1, gmp.WithSlowTaskHandler(func(gmp.SlowTask) {
			handlers.during(func() { time.Sleep(time.Hour); e.Close() })
		}))
		goTimes(t, e, 3, slowPlain)
		e.Close()
		assertEqual(t, "peak and remaining handlers", [2]int{handlers.peak, handlers.now}, [2]int{3, 0})
	})
}

// bulkMethods run task n times on e with as much concurrency as e allows, and wait.
var bulkMethods = map[string]func(t *testing.T, e *gmp.Executor, n int, task func()){
	"Go":   func(t *testing.T, e *gmp.Executor, n int, task func()) { goTimes(t, e, n, task); e.Wait() },
	"lane": func(t *testing.T, e *gmp.Executor, n int, task func()) { goTimes(t, e.NewLane(), n, task); e.Wait() },
	"internal Go": func(t *testing.T, e *gmp.Executor, n int, task func()) {
		must(t, e.Go(func() { goTimes(t, e, n, task) }))
		e.Wait()
	},
	"Do": func(t *testing.T, e *gmp.Executor, n int, task func()) {
		runConcurrently(n, func(int) { must(t, doPlain(t.Context(), e, task)) })
	},
	"internal Stream": func(t *testing.T, e *gmp.Executor, n int, task func()) {
		must(t, runAsTask(e, func() {
			item := func(context.Context, int) (int, error) { task(); return 0, nil }
			_, err := drainStream(gmp.Stream(t.Context(), e, newSequence(n), item, gmp.WithWindow(n)))
			must(t, err)
		}))
	},
	"For": func(t *testing.T, e *gmp.Executor, n int, task func()) {
		must(t, gmp.For(t.Context(), e, n, func(context.Context, int) error { task(); return nil }))
	},
}

// assertFakeDuration checks the fake time that run takes, in an idle process and
// beside a runnable goroutine for each core.
func assertFakeDuration(t *testing.T, maxDuration time.Duration, run func(t *testing.T)) {
	skipWithoutGoroutineStatus(t)
	for name, busyCount := range map[string]int{"idle": 0, "busy": min(runtime.GOMAXPROCS(0), runtime.NumCPU())} {
		t.Run(name, func(t *testing.T) {
			startBusyGoroutines(t, busyCount)
			runInBubble(t, func(t *testing.T) {
				start := time.Now()
				if run(t); time.Since(start) > maxDuration {
					t.Errorf("took %v, expected at most %v", time.Since(start), maxDuration)
				}
			})
		})
	}
}

// See dotnet/aspnetcore 4253 and bytedance/gopkg PR 178.
func TestWaitsOutsideBlockOverlap(t *testing.T) {
	for name, runBulk := range bulkMethods {
		t.Run(name, func(t *testing.T) {
			assertFakeDuration(t, 1200*time.Millisecond, func(t *testing.T) {
				e := gmp.New(gmp.WithProcs(2))
				defer e.Close()
				runBulk(t, e, 500, slowPlain)
			})
		})
	}
	for name, c := range map[string]struct {
		maxDuration time.Duration
		method      string
		taskCount   int
		task        func(index int64)
	}{
		"after Block":       {1200 * time.Millisecond, "Go", 1000, func(int64) { sleepInBlock(time.Millisecond); slowPlain() }},
		"among short items": {4200 * time.Millisecond, "For", 400, func(i int64) { time.Sleep(time.Duration(i%2) * time.Second) }},
		"at the limit":      {500 * time.Millisecond, "Go", 20_000, func(int64) { time.Sleep(20 * time.Millisecond) }},
	} {
		t.Run(name, func(t *testing.T) {
			assertFakeDuration(t, c.maxDuration, func(t *testing.T) {
				e := newFactory(2)(1000)
				defer e.Close()
				var index atomic.Int64
				var inFlight computeGauge
				bulkMethods[c.method](t, e, c.taskCount, func() { inFlight.during(func() { c.task(index.Add(1)) }) })
				inFlight.assertAtMost(t, 1000)
			})
		})
	}
}

// The window starts at 8 tasks for each proc, and doubles each millisecond.
func TestRetakeWindowGrowsExponentially(t *testing.T) {
	for name, c := range map[string]struct {
		taskCount   int
		maxDuration time.Duration
	}{"one": {3, 10 * time.Millisecond}, "minimum": {16, 5 * time.Millisecond}, "thousand": {1000, 15 * time.Millisecond}} {
		t.Run(name, func(t *testing.T) {
			assertFakeDuration(t, c.maxDuration, func(t *testing.T) {
				e := gmp.New(gmp.WithProcs(2), gmp.WithTimeSlice(time.Hour))
				defer e.Close()
				goTimes(t, e, c.taskCount, newBarrier(c.taskCount))
			})
		})
	}
}

// Channels stand in for sync.Once, whose mutex stops fake time. Goroutines take 20 ms.
func TestTasksSharingOnceValuesOverlap(t *testing.T) {
	assertFakeDuration(t, 40*time.Millisecond, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(2))
		defer e.Close()
		for range 100 {
			var isClaimed atomic.Bool
			ready := make(chan struct{})
			goTimes(t, e, 30, func() {
				if !isClaimed.Swap(true) {
					time.Sleep(20 * time.Millisecond)
					close(ready)
				}
				<-ready
			})
		}
	})
}

func TestTasksAtOneLockDoNotDelayAnUnrelatedTask(t *testing.T) {
	assertFakeDuration(t, 50*time.Millisecond, func(t *testing.T) {
		e, lock := gmp.New(gmp.WithProcs(2)), make(chan struct{}, 1)
		t.Cleanup(e.Close)
		goTimes(t, e, 2000, func() { lock <- struct{}{}; time.Sleep(time.Millisecond); <-lock })
		must(t, runAsTask(e, func() {}))
	})
}

func TestRetakesStopWhileCPUOrHeapUseGrows(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	skipInSlowBuilds(t)
	const taskCount = 1000
	for name, task := range map[string]func(){
		"CPU": func() { time.Sleep(time.Millisecond); spinFor(time.Millisecond / 2) },
		"heap": func() {
			buffer := make([]byte, 1<<20)
			time.Sleep(20 * time.Millisecond)
			runtime.KeepAlive(buffer)
		},
	} {
		t.Run(name, func(t *testing.T) {
			assertSubprocessSucceeds(t, func() {
				runtime.GOMAXPROCS(2)
				e := gmp.New()
				var inFlight computeGauge
				goTimes(t, e, taskCount, func() { inFlight.during(task) })
				e.Close()
				inFlight.assertAtMost(t, taskCount/2)
			})
		})
	}
}

func TestGarbageCollectionIsNotAWait(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	failOnHang(t)
	useGOMAXPROCS(t, 2)
	e := gmp.New()
	var inFlight computeGauge
	var garbage atomic.Pointer[[]*int]
	goTimes(t, e, 64, func() {
		inFlight.during(func() {
			for range 8 {
				garbage.Store(new(make([]*int, 32<<10)))
			}
		})
	})
	e.Close()
	inFlight.assertAtMost(t, 4)
}

// readDescriptor makes syscall.Read portable: its descriptor type depends on the platform.
func readDescriptor[FD ~int | ~uintptr](read func(FD, []byte) (int, error), fd uintptr) {
	for err := error(syscall.EINTR); err == syscall.EINTR; {
		_, err = read(FD(fd), make([]byte, 1))
	}
}

// newPipe returns a pipe's read end, and a function that unblocks its readers.
// After a call of Fd, each blocked read holds a thread.
func newPipe(t *testing.T) (reader *os.File, unblock func()) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Skipf("cannot create a pipe: %v", err)
	}
	t.Cleanup(func() { must(t, reader.Close()) })
	return reader, func() { must(t, writer.Close()) }
}

func TestEveryKindOfWaitLosesItsProc(t *testing.T) {
	for name, newWait := range map[string]func() (wait, unblock func()){
		"receive": func() (_, _ func()) { c := make(chan int); return func() { <-c }, func() { close(c) } },
		"send":    func() (_, _ func()) { c := make(chan int); return func() { c <- 1 }, func() { <-c } },
		"select": func() (_, _ func()) {
			c := make(chan int)
			return func() {
				select {
				case <-c:
				case <-t.Context().Done():
				}
			}, func() { close(c) }
		},
		"Mutex":     func() (_, _ func()) { mu := new(sync.Mutex); mu.Lock(); return mu.Lock, mu.Unlock },
		"RLock":     func() (_, _ func()) { mu := new(sync.RWMutex); mu.Lock(); return mu.RLock, mu.Unlock },
		"RWMutex":   func() (_, _ func()) { mu := new(sync.RWMutex); mu.RLock(); return mu.Lock, mu.RUnlock },
		"WaitGroup": func() (_, _ func()) { wg := new(sync.WaitGroup); wg.Add(1); return wg.Wait, wg.Done },
		"Cond": func() (_, _ func()) {
			cond := sync.NewCond(new(sync.Mutex))
			cond.L.Lock()
			return cond.Wait, func() { cond.L.Lock(); cond.Signal(); cond.L.Unlock() }
		},
		"system call": func() (_, _ func()) {
			reader, unblock := newPipe(t)
			return func() { readDescriptor(syscall.Read, reader.Fd()) }, unblock
		},
		"shared file": func() (_, _ func()) { // The second reader waits for the file's lock.
			reader, unblock := newPipe(t)
			go func() { _, _ = io.ReadAll(reader) }()
			return func() { _, _ = io.ReadAll(reader) }, unblock
		},
	} {
		t.Run(name, func(t *testing.T) {
			failOnHang(t)
			e := gmp.New(gmp.WithProcs(1), gmp.WithTimeSlice(time.Hour))
			for range 3 {
				wait, unblock := newWait()
				must(t, e.Go(func() { must(t, e.Go(unblock)); wait() }))
			}
			e.Close()
			assertTaskTotals(t, e, 6, 0)
			assertEqual(t, "Retakes > 0", e.Stats().Retakes > 0, true)
		})
	}
}

func TestSubmittersWithNoQueueTriggerRetakes(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	const limit = 20
	forEachQueueSize(t, limit, []int{0}, func(t *testing.T, e *gmp.Executor, _ int) {
		keyed, key := gmp.NewKeyed[int](e), 0
		for _, trySubmit := range []func(func()) error{e.TryGo, func(task func()) error { key++; return keyed.TryGo(key, task) }} {
			for range 2 * limit {
				_ = trySubmit(func() { time.Sleep(time.Minute) })
				time.Sleep(20 * time.Millisecond)
			}
			assertEqual(t, "InFlight", e.InFlight(), limit)
			e.Wait()
		}
		goTimes(t, e, limit, newBarrier(limit))
	})
}

func TestStatsCountTasksThatRunWithoutAProc(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	runInBubble(t, func(t *testing.T) {
		const procs, limit = 2, 10
		e, withBlock := newFactory(procs)(limit), newFactory(procs)(limit)
		defer e.Close()
		defer withBlock.Close()
		goTimes(t, e, limit+5, slowPlain)
		goTimes(t, withBlock, limit+5, func() { gmp.Block(slowPlain) })
		time.Sleep(time.Second / 2)
		if s := e.Stats(); s.Lent < limit-procs || s.Retakes < limit-procs || s.Procs != procs || s.Running > procs || s.Running+s.Blocked != limit || s.Queued != 5 {
			t.Errorf("Lent %d, Retakes %d, Procs %d, Running %d, Blocked %d, Queued %d", s.Lent, s.Retakes, s.Procs, s.Running, s.Blocked, s.Queued)
		}
		s := withBlock.Stats()
		assertEqual(t, "Lent, Retakes and Blocked with Block", [3]int{s.Lent, int(s.Retakes), s.Blocked}, [3]int{0, 0, limit})
		time.Sleep(time.Minute)
		assertEqual(t, "Lent when idle", e.Stats().Lent, 0)
	})
}

const defaultLimit = 4096

// Each parent waits on a channel for a child, and the parents alone exceed the limit.
func TestDefaultLimitRisesToEndADeadlock(t *testing.T) {
	for name, runParents := range map[string]func(t *testing.T, e *gmp.Executor, waitForChild func()){
		"Go": func(t *testing.T, e *gmp.Executor, waitForChild func()) {
			barrier, start := newBarrier(defaultLimit), time.Now()
			goTimes(t, e, defaultLimit, func() {
				gmp.Block(barrier)
				waitForChild()
				assertEqual(t, "the limit held for 250 ms", time.Since(start) >= 250*time.Millisecond, true)
			})
		},
		"For": func(t *testing.T, e *gmp.Executor, waitForChild func()) {
			runConcurrently(200, func(int) {
				must(t, gmp.For(t.Context(), e, 50, func(context.Context, int) error { slowPlain(); waitForChild(); return nil }))
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				e := gmp.New(gmp.WithProcs(2))
				runParents(t, e, func() {
					result := make(chan struct{})
					must(t, e.Go(func() { close(result) }))
					<-result
				})
				e.Wait()
				time.Sleep(time.Minute)
				goTimes(t, e, defaultLimit+10, func() { sleepInBlock(time.Minute) })
				time.Sleep(time.Minute / 2)
				assertEqual(t, "Limit and InFlight afterwards", [2]int{e.Stats().Limit, e.InFlight()}, [2]int{defaultLimit, defaultLimit})
				e.Close()
			})
		})
	}
}

func TestLimitDoesNotRiseIfSetOrForExternalTasks(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		resized := gmp.New()
		resized.SetLimit(defaultLimit)
		for e, isInternal := range map[*gmp.Executor]bool{gmp.New(): false, gmp.New(gmp.WithLimit(defaultLimit)): true, resized: true, gmp.NewPool(4): true} {
			limit := e.Stats().Limit
			submit := func() { goTimes(t, e, limit+10, func() { sleepInBlock(time.Hour) }) }
			if isInternal {
				must(t, e.Go(submit))
			} else {
				submit()
			}
			time.Sleep(time.Minute)
			assertEqual(t, "InFlight", e.InFlight(), limit)
			e.Close()
		}
	})
}

// The runtime ends a process that has 10,000 threads, and never releases one.
func TestSystemCallsStayUnderTheThreadLimit(t *testing.T) {
	skipInSlowBuilds(t)
	t.Parallel()
	assertSubprocessSucceeds(t, func() {
		reader, unblock := newPipe(t)
		fd := reader.Fd()
		read := func() { readDescriptor(syscall.Read, fd) }
		executors := []*gmp.Executor{gmp.New(), gmp.New(), gmp.New()}
		var startedCount atomic.Int64
		atLimit := make(chan struct{})
		must(t, executors[0].Go(func() {
			goTimes(t, executors[0], defaultLimit+100, func() {
				if startedCount.Add(1) == defaultLimit {
					close(atLimit)
				}
				gmp.Block(read)
			})
		}))
		<-atLimit
		goTimes(t, executors[1], defaultLimit, read)
		goTimes(t, executors[2], defaultLimit, read)
		// No event shows that tasks have stopped starting. A slow machine only weakens the test.
		for previous, inFlight := -1, 0; inFlight != previous; {
			time.Sleep(400 * time.Millisecond)
			previous, inFlight = inFlight, executors[1].InFlight()+executors[2].InFlight()
		}
		assertEqual(t, "InFlight", executors[0].InFlight(), defaultLimit)
		unblock()
		for _, e := range executors {
			e.Close()
		}
	})
}

// The first task computes until the second has run, and never calls Yield.
func TestLongComputationDelaysQueuedTasksBySecondsOnly(t *testing.T) {
	skipInSlowBuilds(t)
	t.Parallel()
	assertSubprocessSucceeds(t, func() {
		e := gmp.New(gmp.WithProcs(1))
		var hasSecondRun atomic.Bool
		must(t, e.Go(func() { computeUntil(hasSecondRun.Load) }))
		must(t, e.Go(func() { hasSecondRun.Store(true) }))
		e.Close()
		assertTaskTotals(t, e, 2, 0)
	})
}

func TestRetakesNeverStopTheWorld(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	countPauses := func() (n uint64) {
		sample := []metrics.Sample{{Name: "/sched/pauses/total/other:seconds"}}
		metrics.Read(sample)
		for _, count := range sample[0].Value.Float64Histogram().Counts {
			n += count
		}
		return n
	}
	before := countPauses()
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(2))
		defer e.Close()
		goTimes(t, e, 50, slowPlain)
	})
	assertEqual(t, "stop-the-world pauses", countPauses()-before, 0)
}

// A monitor that ticked even once each fake second would not finish in time.
func TestMonitorSleepsWhileNothingCanChange(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	const decade = 10 * 365 * 24 * time.Hour
	for name, runBulk := range bulkMethods {
		t.Run(name, func(t *testing.T) {
			forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
				e := newExecutor(3, gmp.WithIdleTimeout(10*decade))
				defer e.Close()
				runBulk(t, e, 1, func() { time.Sleep(decade) })
				runBulk(t, e, 5, func() { time.Sleep(decade); sleepInBlock(decade) })
				time.Sleep(decade)
				assertIdle(t, e)
			})
		})
	}
}

func TestStuckTaskInABubbleIsReportedAsADeadlock(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	output, err := runInSubprocess(t, func() {
		synctest.Test(t, func(t *testing.T) {
			e := newFactory(1)(2)
			goTimes(t, e, 3, func() { <-make(chan struct{}) })
			e.Close()
		})
	})
	if err == nil || !strings.Contains(output, "deadlock") {
		t.Errorf("the process exited with %v, and reported no deadlock:\n%.2000s", err, output)
	}
}

// Latency is counted in tasks of 100 µs, which load from other processes cannot
// increase. Preemption and the runtime's own network poll come every 100 tasks or more.
func TestSaturatedWorkerYieldsToGoroutinesAndTheNetwork(t *testing.T) {
	failOnHang(t)
	useGOMAXPROCS(t, 1)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Skipf("cannot listen on loopback: %v", err)
	}
	defer listener.Close()
	client, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	go func() {
		if server, err := listener.Accept(); err == nil {
			defer server.Close()
			_, _ = io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{server})
		}
	}()

	e := gmp.New(gmp.WithQueueSize(gmp.Unbounded))
	defer e.Close()
	var finishedCount atomic.Int64
	var isDone atomic.Bool
	defer isDone.Store(true)
	goTimes(t, e, 20_000, func() {
		if !isDone.Load() {
			spinFor(100 * time.Microsecond)
			finishedCount.Add(1)
		}
	})
	waits := map[string]func(){"Gosched": runtime.Gosched, "round trip": func() {
		_, err := client.Write([]byte{0})
		must(t, err)
		_, err = client.Read([]byte{0})
		must(t, err)
	}}
	if runtime.GOOS == "windows" {
		delete(waits, "round trip") // The forced network poll is for Unix.
	}
	for name, wait := range waits {
		taskCounts := make([]int64, 21)
		for i := range taskCounts {
			before := finishedCount.Load()
			wait()
			taskCounts[i] = finishedCount.Load() - before
		}
		if slices.Sort(taskCounts); taskCounts[len(taskCounts)/2] > 50 {
			t.Errorf("tasks run during each %s: %v", name, taskCounts)
		}
	}
}

func TestDefaultLimitRisesBesideAPollingTask(t *testing.T) {
	const parentCount = 4095 // With the polling task, they fill the default limit.
	runInBubble(t, func(t *testing.T) {
		e := gmp.New()
		defer e.Close()
		var isStopped atomic.Bool
		defer isStopped.Store(true)
		must(t, e.Go(func() {
			for !isStopped.Load() {
				must(t, doPlain(context.Background(), e, func() {}))
				sleepInBlock(100 * time.Millisecond)
			}
		}))
		var completedCount atomic.Int32
		gate := make(chan struct{})
		goTimes(t, e, parentCount, func() {
			receiveInBlock(gate)
			done := make(chan struct{})
			must(t, e.Go(func() { close(done) }))
			receiveInBlock(done)
			completedCount.Add(1)
		})
		synctest.Wait()
		close(gate)
		time.Sleep(5 * time.Second)
		assertEqual(t, "completed parents", completedCount.Load(), parentCount)
	})
}
