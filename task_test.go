package gmp_test

import (
	"bytes"
	"context"
	"crypto/fips140"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func TestPanicErrorFormatsItsValue(t *testing.T) {
	p := &gmp.PanicError{Value: 42, Stack: []byte("stack")}
	assertEqual(t, "Error", p.Error(), "gmp: task panicked: 42")
	assertEqual(t, "Unwrap", p.Unwrap(), nil)
}

// An unprintableValue panics with itself, which package fmt does not recover from.
type unprintableValue struct{}

func (v unprintableValue) String() string { panic(v) }

func TestDefaultPanicHandlerLogsAnyValue(t *testing.T) {
	failOnHang(t)
	var output strings.Builder
	defer log.SetOutput(log.Writer()) // The default slog handler writes there.
	log.SetOutput(&output)
	e := gmp.NewPool(1, gmp.WithName("thumbnails"))
	must(t, e.Go(panicWithEOF))
	for _, value := range []any{(*fs.PathError)(nil), faultyError("faulty"), unprintableValue{}} {
		assertPanicValue(t, runAsTask(e, func() { panic(value) }), value)
	}
	e.Close()
	for _, expected := range []string{"ERROR", "thumbnails", "value=EOF", "panicWithEOF"} {
		if !strings.Contains(output.String(), expected) {
			t.Errorf("the log lacks %q: %s", expected, &output)
		}
	}
}

// See alitto/pond 135.
func TestPanicsAndGoexitLeakNoSlotOrProc(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		var reportCount atomic.Uint64
		e := newExecutor(20, gmp.WithPanicHandler(func(*gmp.PanicError) { reportCount.Add(1) }))
		defer e.Close()
		for _, exit := range []func(){runtime.Goexit, func() { panic(nil) }, func() { defer panicWithEOF(); runtime.Goexit() }} {
			goTimes(t, e, 500, exit)
			barrier := newBarrier(20) // These tasks lose their procs first.
			goTimes(t, e, 20, func() { barrier(); exit() })
			e.Wait()
		}
		time.Sleep(time.Minute)
		s := e.Stats()
		assertEqual(t, "handler calls and Panicked", [2]uint64{reportCount.Load(), s.Panicked}, [2]uint64{1040, 1040})
		assertEqual(t, "IdleProcs and Lent", [2]int{s.IdleProcs, s.Lent}, [2]int{s.Procs, 0})
		assertTaskTotals(t, e, 1560, 0)
		parkTasks(t, e, 20)()
	})
}

func TestPanicHandlerMayCloseBlockOrGoexit(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		var e *gmp.Executor
		var handlers concurrencyTracker
		e = newExecutor(2, gmp.WithPanicHandler(func(*gmp.PanicError) {
			handlers.during(func() { e.Close(); time.Sleep(time.Minute); runtime.Goexit() })
		}))
		must(t, e.Go(func() { goTimes(t, e, 20, panicWithEOF) }))
		e.Close()
		assertEqual(t, "peak and remaining handlers", [2]int{handlers.peak, handlers.now}, [2]int{2, 0})
		assertTaskTotals(t, e, 21, 0)
	})
}

func TestHandlerPanicCrashesTheProgram(t *testing.T) {
	for name, option := range map[string]gmp.Option{
		"panic": gmp.WithPanicHandler(func(*gmp.PanicError) { panic("bad handler") }),
		"slow":  gmp.WithSlowTaskHandler(func(gmp.SlowTask) { panic("bad handler") }),
	} {
		t.Run(name, func(t *testing.T) {
			output, err := runInSubprocess(t, func() {
				e := gmp.New(mutePanics, gmp.WithTimeSlice(time.Nanosecond), option)
				must(t, e.Go(func() { spinFor(time.Millisecond); panicWithEOF() }))
				e.Close()
			})
			if err == nil || !strings.Contains(output, "bad handler") {
				t.Errorf("the process exited with %v, and printed:\n%s", err, output)
			}
		})
	}
}

// A hookedContext calls onCall before Done and Err.
type hookedContext struct {
	context.Context
	onCall func(method string)
}

func (c hookedContext) Done() <-chan struct{} { c.onCall("Done"); return c.Context.Done() }
func (c hookedContext) Err() error            { c.onCall("Err"); return c.Context.Err() }

func TestContextWhoseDonePanicsLeavesNothingAccepted(t *testing.T) {
	forEachQueueSize(t, 1, []int{1, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		defer parkTasks(t, e, 1)()
		ctx := hookedContext{t.Context(), func(method string) {
			if method == "Done" {
				panic(errFirst)
			}
		}}
		assertEqual(t, "GoAfter panic", recoverPanic(func() { _ = e.GoAfter(ctx, time.Hour, func(context.Context) {}) }), any(errFirst))
		assertEqual(t, "Do panic", recoverPanic(func() { _ = doPlain(ctx, e, func() {}) }), any(errFirst))
		s := e.Stats()
		assertEqual(t, "unfinished tasks", s.Submitted-s.Dropped, 1)
	})
}

func TestLabelsDoNotLeakToTheNextTask(t *testing.T) {
	failOnHang(t)
	e := gmp.NewPool(1, mutePanics)
	defer e.Close()
	pprof.Do(withJobLabel("stale"), pprof.Labels(), func(context.Context) {
		must(t, e.Go(func() { assertJobLabel(t, "first task of a new worker", "") }))
		assertJobLabel(t, "submitter", "stale")
	})
	pprof.SetGoroutineLabels(context.Background())
	for name, exit := range map[string]func(){"return": func() {}, "panic": panicWithEOF, "Goexit": runtime.Goexit} {
		for range 300 {
			must(t, e.GoContext(withJobLabel("stale"), func(context.Context) { exit() }))
		}
		must(t, e.Go(func() { assertJobLabel(t, "after a labeled task's "+name, "") }))
		goTimes(t, e, 300, func() { pprof.SetGoroutineLabels(withJobLabel("stale")); exit() })
		must(t, e.Go(func() { assertJobLabel(t, "after SetGoroutineLabels and "+name, "") }))
	}
}

func TestStolenJoinHalfHasItsTasksLabels(t *testing.T) {
	failOnHang(t)
	e := gmp.NewPool(2)
	defer e.Close()
	must(t, e.GoContext(withJobLabel("outer"), func(context.Context) {
		stolen := make(chan struct{})
		gmp.Join(e, func() { <-stolen }, func() { assertJobLabel(t, "stolen half", "outer"); close(stolen) })
	}))
}

func TestCallerHasTheLabelsOfThePassedContextAfterAWait(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1, mutePanics)
		defer e.Close()
		for _, task := range []func(){func() {}, panicWithEOF} {
			runConcurrently(1, func(int) {
				pprof.SetGoroutineLabels(withJobLabel("caller"))
				_ = doPlain(withJobLabel("request"), e, task)
				assertJobLabel(t, "after Do", "request")
			})
			must(t, e.GoContext(withJobLabel("outer"), func(context.Context) {
				_, _ = gmp.Submit(withJobLabel("future"), e, withNoResult(task)).Wait(withJobLabel("waiter"))
				assertJobLabel(t, "after Future.Wait", "waiter")
			}))
		}
	})
}

// recordTrace returns the execution trace of call.
func recordTrace(t *testing.T, call func()) []byte {
	var output bytes.Buffer
	if err := trace.Start(&output); err != nil {
		t.Skipf("cannot start tracing: %v", err)
	}
	call()
	trace.Stop()
	return output.Bytes()
}

// A trace contains a region's name, prefixed by its length, only if the region occurred.
func TestTraceShowsTasksAndBlockAsRegions(t *testing.T) {
	failOnHang(t)
	for name, c := range map[string]struct {
		use               func(*gmp.Executor)
		hasTask, hasBlock bool
	}{
		"external Block": {func(*gmp.Executor) { gmp.Block(func() {}) }, false, false},
		"Go":             {func(e *gmp.Executor) { must(t, e.Go(func() {})) }, true, false},
		"Submit":         {func(e *gmp.Executor) { must(t, runAsTask(e, func() {})) }, true, false},
		"Block":          {func(e *gmp.Executor) { must(t, e.Go(func() { gmp.Block(func() {}) })) }, true, true},
	} {
		e := gmp.New()
		goTimes(t, e, 2000, func() {}) // The traced task is then unlikely to be a sampled one.
		e.Wait()
		data := recordTrace(t, func() { c.use(e); e.Close() })
		for region, expected := range map[string]bool{"gmp.task": c.hasTask, "gmp.Block": c.hasBlock} {
			assertEqual(t, name+" has the region "+region, bytes.Contains(data, append([]byte{byte(len(region))}, region...)), expected)
		}
	}
}

func TestTraceParsesAfterATaskLeavesARegionOpen(t *testing.T) {
	skipInSlowBuilds(t)
	failOnHang(t)
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("the trace parser needs the go command")
	}
	file := filepath.Join(t.TempDir(), "trace.out")
	must(t, os.WriteFile(file, recordTrace(t, func() {
		e := gmp.NewPool(1, mutePanics)
		defer e.Close()
		openRegion := func() { trace.StartRegion(context.Background(), "unclosed") }
		for _, task := range []func(){openRegion, func() { openRegion(); panicWithEOF() }, func() { gmp.Block(openRegion) }} {
			must(t, e.Go(task))
			_ = runAsTask(e, task)
			_ = doPlain(t.Context(), e, task)
		}
	}), 0o600))
	cmd := exec.CommandContext(t.Context(), "go", "tool", "trace", "-d=parsed", file)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	if err := cmd.Run(); err != nil {
		t.Errorf("go tool trace: %v\n%s", err, &stderr)
	}
}

func TestWorkerDoesNotInheritFIPSBypass(t *testing.T) {
	t.Setenv("GODEBUG", "fips140=only")
	assertSubprocessSucceeds(t, func() {
		for _, e := range []*gmp.Executor{gmp.New(), gmp.NewPool(1)} {
			fips140.WithoutEnforcement(func() { must(t, runAsTask(e, func() {})) })
			must(t, runAsTask(e, func() { assertEqual(t, "Enforced", fips140.Enforced(), true) }))
			e.Close()
		}
	})
}

//go:noinline
func leakOnContext(ctx context.Context) { <-ctx.Done() }

func TestLeakProfileReportsATaskBlockedOnItsContext(t *testing.T) {
	for name, start := range map[string]func(context.Context, *gmp.Executor){
		"goroutine": func(ctx context.Context, _ *gmp.Executor) { go leakOnContext(ctx) },
		"GoContext": func(ctx context.Context, e *gmp.Executor) { _ = e.GoContext(ctx, leakOnContext) },
		"Group": func(ctx context.Context, e *gmp.Executor) {
			g, ctx := gmp.NewGroup(ctx, e)
			g.Go(func() error { leakOnContext(ctx); return nil })
		},
	} {
		t.Run(name, func(t *testing.T) {
			assertSubprocessSucceeds(t, func() {
				e := gmp.New()
				defer runtime.KeepAlive(e)
				runConcurrently(1, func(int) {
					ctx, cancel := context.WithCancel(context.Background())
					runtime.KeepAlive(cancel) // It is never called.
					start(ctx, e)
				})
				blocked := regexp.MustCompile(`\[chan receive.*\n.*leakOnContext`)
				computeUntil(func() bool { return blocked.MatchString(dumpStacks()) })
				var profile strings.Builder
				must(t, pprof.Lookup("goroutineleak").WriteTo(&profile, 1))
				assertEqual(t, "leak is reported", strings.Contains(profile.String(), "leakOnContext"), true)
			})
		})
	}
}

// See milvus-io/milvus 52936.
func TestSkippedTasksFreeTheirCapacityAndMemory(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, n := range []int{1, 50} {
			e := newExecutor(1, gmp.WithQueueSize(2*n), gmp.WithSkipCanceled())
			release := parkTasks(t, e, 1)
			ctx, cancel := context.WithCancel(t.Context())
			task, payload := newTaskWithPayload()
			var order []int
			for i := range n {
				must(t, e.GoContext(t.Context(), func(context.Context) { order = append(order, i) }))
				must(t, e.GoContext(ctx, func(context.Context) { task() }))
			}
			assertErrorIs(t, e.TryGo(newForbiddenTask(t)), gmp.ErrFull)
			cancel()
			synctest.Wait()
			for i := range n {
				must(t, e.TryGo(func() { order = append(order, n+i) }))
			}
			assertErrorIs(t, e.TryGo(newForbiddenTask(t)), gmp.ErrFull)
			assertCollected(t, payload)
			release()
			e.Close()
			assertSequence(t, order, 2*n)
			assertTaskTotals(t, e, 1+2*n, n)
		}
	})
}

// A scan makes the larger queue about 250 times slower. The minimum over many
// batches is insensitive to machine load.
func TestRejectionWithSkipCanceledDoesNotScanTheQueue(t *testing.T) {
	failOnHang(t)
	measureRejections := func(size int) time.Duration {
		e := gmp.NewPool(1, gmp.WithQueueSize(size), gmp.WithSkipCanceled())
		defer e.Close()
		e.SetLimit(0)
		for range size {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			must(t, e.GoContext(ctx, func(context.Context) {}))
		}
		fastest := time.Hour
		for range 20 {
			start := time.Now()
			for range 100 {
				assertEqual(t, "TryGo", e.TryGo(func() {}), gmp.ErrFull)
			}
			fastest = min(fastest, time.Since(start))
		}
		return fastest
	}
	if small, large := measureRejections(16), measureRejections(4096); large > 20*small+time.Millisecond {
		t.Errorf("100 rejections took %v with a queue of 16, and %v with a queue of 4096", small, large)
	}
}

func TestSkipCanceledIsInheritedByLanesOnly(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		skipping, plain := newExecutor(1, gmp.WithSkipCanceled()), newExecutor(1)
		defer skipping.Close()
		defer plain.Close()
		for e, expected := range map[*gmp.Executor]error{
			skipping: context.Canceled, skipping.NewLane().NewLane(): context.Canceled,
			plain: nil, plain.NewLane(gmp.WithSkipCanceled()): context.Canceled,
		} {
			must(t, runAsTask(e, func() { // The waiter is the only task that could run the future.
				ctx, cancel := context.WithCancel(t.Context())
				future := gmp.Submit(ctx, e, withNoResult(func() {}))
				cancel()
				assertErrorIs(t, waitForError(future), expected)
			}))
		}
	})
}

func TestSkipCanceledCoversDeferredAndDelayedTasks(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e, start := newExecutor(1, gmp.WithSkipCanceled()), time.Now()
		forbidden := func(context.Context) { newForbiddenTask(t)() }
		g, ctx := gmp.NewGroup(t.Context(), e)
		g.Go(func() error { sleepInBlock(time.Second); return errFirst })
		g.Go(func() error { forbidden(ctx); return nil })
		must(t, e.GoAfter(ctx, time.Hour, forbidden))
		keyed := newKeyedWithLimits(e, 1, 2)
		var order []int
		must(t, keyed.Go(0, func() { sleepInBlock(time.Minute); order = append(order, 0) }))
		must(t, keyed.GoContext(ctx, 0, forbidden))
		must(t, keyed.Go(0, func() { order = append(order, 1) }))
		assertEqual(t, "Wait", g.Wait(), errFirst)
		synctest.Wait()
		must(t, keyed.TryGo(0, func() { order = append(order, 2) })) // It takes the skipped task's capacity.
		e.Close()
		assertEqual(t, "elapsed time", time.Since(start), time.Minute+time.Second)
		assertSequence(t, order, 3)
		assertTaskTotals(t, e, 4, 3)
	})
}

func TestTaskThatRacesItsCancelRunsOrReturnsTheError(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		for _, size := range sampleQueueSizes {
			e := newExecutor(2, gmp.WithQueueSize(size), gmp.WithSkipCanceled())
			var runCount atomic.Uint64
			runConcurrently(6, func(caller int) {
				for range 100 {
					ctx, cancel := context.WithCancel(t.Context())
					go cancel()
					hasRun := false
					task := withNoResult(func() { hasRun = true; runCount.Add(1); runtime.Gosched() })
					var err error
					if caller%2 == 0 {
						_, err = gmp.Do(ctx, e, task)
					} else {
						err = waitForError(gmp.Submit(ctx, e, task))
					}
					assertEqual(t, "task ran", hasRun, err == nil)
				}
			})
			assertEqual(t, "Completed", assertIdle(t, e).Completed, runCount.Load())
			e.Close()
		}
	})
}

// The future's task returns only after its waiter has, so the waiter must not run it.
func TestCancelableWaiterRunsNoTaskWhileASlotIsFree(t *testing.T) {
	failOnHang(t)
	e := gmp.NewPool(2)
	defer e.Close()
	for round := range scaleDown(2000) {
		must(t, e.Go(func() {
			ctx, cancel := context.WithCancel(t.Context())
			returned := make(chan struct{})
			defer close(returned)
			future := submitFunc(e, func() { cancel(); <-returned })
			spinFor(time.Duration(round%50) * 300) // Varies the wait relative to the other worker's start.
			_, err := future.Wait(ctx)
			assertErrorIs(t, err, context.Canceled)
		}))
		e.Wait()
	}
}

func TestContextsOfCompletedTasksAreNotRetained(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		const taskCount = 20_000
		e := gmp.NewPool(1)
		defer e.Close()
		must(t, e.GoAfter(t.Context(), time.Hour, func(context.Context) {}))
		before := readLiveHeapBytes()
		for range taskCount {
			ctx, cancel := context.WithCancel(context.Background())
			runtime.KeepAlive(cancel) // It is never called, so only completion can release ctx.
			must(t, e.GoAfter(ctx, time.Microsecond, func(context.Context) {}))
			time.Sleep(time.Microsecond)
		}
		synctest.Wait()
		if growth := readLiveHeapBytes() - before; growth > 10*taskCount {
			t.Errorf("%d bytes are retained for %d completed tasks", growth, taskCount)
		}
	})
}
