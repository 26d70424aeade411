package gmp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/gmp/gmp"
	"golang.org/x/sync/errgroup"
)

// anyGroup is what gmp.Group and errgroup.Group have in common.
type anyGroup interface {
	Go(func() error)
	TryGo(func() error) bool
	SetLimit(int)
	Wait() error
}

// newTimedMember returns a member that takes d, in a bubble, to return err.
func newTimedMember(d time.Duration, err error) func() error {
	return func() error { sleepInBlock(d); return err }
}

// errgroupCases run in a bubble. ctx is nil for a zero group.
var errgroupCases = map[string]func(t *testing.T, g anyGroup, ctx context.Context){
	"Wait gives the first error once all have ended": func(t *testing.T, g anyGroup, _ context.Context) {
		start := time.Now()
		g.Go(newTimedMember(2*time.Second, errSecond))
		g.Go(newTimedMember(time.Second, errFirst))
		g.Go(newTimedMember(3*time.Second, nil))
		assertEqual(t, "error", g.Wait(), errFirst)
		assertEqual(t, "waited", time.Since(start), 3*time.Second)
	},
	"a group can be reused, and keeps its error": func(t *testing.T, g anyGroup, _ context.Context) {
		must(t, g.Wait())
		for _, err := range []error{errFirst, nil, errSecond} {
			ran := false
			g.Go(func() error { ran = true; return err })
			assertEqual(t, "error", g.Wait(), errFirst)
			assertEqual(t, "ran", ran, true)
		}
	},
	"an error cancels the context at once, as its cause": func(t *testing.T, g anyGroup, ctx context.Context) {
		g.Go(newTimedMember(0, errFirst))
		if ctx != nil {
			<-ctx.Done()
			assertEqual(t, "cause", context.Cause(ctx), errFirst)
		}
		assertEqual(t, "error", g.Wait(), errFirst)
	},
	"without an error only Wait cancels the context": func(t *testing.T, g anyGroup, ctx context.Context) {
		g.Go(newTimedMember(0, nil))
		synctest.Wait()
		assertEqual(t, "canceled before Wait", ctx != nil && ctx.Err() != nil, false)
		must(t, g.Wait())
		if ctx != nil {
			assertEqual(t, "cause", context.Cause(ctx), context.Canceled)
		}
	},
	"members may add members": func(t *testing.T, g anyGroup, _ context.Context) {
		g.Go(func() error { g.Go(newTimedMember(time.Second, errFirst)); return nil })
		assertEqual(t, "error", g.Wait(), errFirst)
	},
	"Go waits at the limit": func(t *testing.T, g anyGroup, _ context.Context) {
		g.SetLimit(3)
		start := time.Now()
		for i := range 12 {
			g.Go(newTimedMember(time.Second, nil))
			assertEqual(t, "Go returned after", time.Since(start), time.Duration(i/3)*time.Second)
		}
		must(t, g.Wait())
	},
	"TryGo rejects at the limit, which may change between uses": func(t *testing.T, g anyGroup, _ context.Context) {
		for _, test := range []struct{ limit, expected int }{{2, 2}, {0, 0}, {-1, 10}, {1, 1}} {
			g.SetLimit(test.limit)
			accepted := 0
			for range 10 {
				if g.TryGo(newTimedMember(time.Second, nil)) {
					accepted++
				}
			}
			assertEqual(t, "accepted", accepted, test.expected)
			must(t, g.Wait())
		}
	},
	"changing the limit under a member panics": func(t *testing.T, g anyGroup, _ context.Context) {
		g.SetLimit(1)
		g.Go(newTimedMember(time.Second, nil))
		defer func() {
			assertEqual(t, "panicked", recover() != nil, true)
			must(t, g.Wait())
		}()
		g.SetLimit(2)
	},
}

func TestGroupMatchesErrgroup(t *testing.T) {
	newGroupOn := func(t *testing.T, e *gmp.Executor) (anyGroup, context.Context) {
		t.Cleanup(e.Close)
		return gmp.NewGroup(context.Background(), e)
	}
	for kind, newGroup := range map[string]func(*testing.T) (anyGroup, context.Context){
		"errgroup":      func(*testing.T) (anyGroup, context.Context) { return errgroup.WithContext(context.Background()) },
		"zero errgroup": func(*testing.T) (anyGroup, context.Context) { return new(errgroup.Group), nil },
		"zero Group":    func(*testing.T) (anyGroup, context.Context) { return new(gmp.Group), nil },
		"New":           func(t *testing.T) (anyGroup, context.Context) { return newGroupOn(t, gmp.New(gmp.WithProcs(1))) },
		"NewPool":       func(t *testing.T) (anyGroup, context.Context) { return newGroupOn(t, gmp.NewPool(16)) },
	} {
		for name, test := range errgroupCases {
			t.Run(kind+"/"+name, func(t *testing.T) {
				runInBubble(t, func(t *testing.T) {
					g, ctx := newGroup(t)
					test(t, g, ctx)
				})
			})
		}
	}
}

func TestGroupMatchesErrgroupInCreatorTask(t *testing.T) {
	for name, test := range errgroupCases {
		t.Run(name, func(t *testing.T) {
			forEachQueueSize(t, 16, []int{4096}, func(t *testing.T, e *gmp.Executor, _ int) {
				must(t, runAsTask(e, func() {
					g, ctx := gmp.NewGroup(context.Background(), e)
					test(t, g, ctx)
				}))
			})
		})
	}
}

func TestGroupMembersAddMembersAtLimit(t *testing.T) {
	forEachCaller(t, 4, func(t *testing.T, e *gmp.Executor) {
		for _, limit := range []int{1, 2} {
			g, _ := gmp.NewGroup(t.Context(), e)
			g.SetLimit(limit)
			var running concurrencyTracker
			var ran atomic.Int64
			var add func(depth int)
			add = func(depth int) {
				g.Go(func() error {
					running.visit()
					if ran.Add(1); depth > 0 {
						add(depth - 1)
						add(depth - 1)
					}
					return nil
				})
			}
			add(7)
			must(t, g.Wait())
			assertEqual(t, "ran", ran.Load(), 255)
			running.assertAtMost(t, limit)
		}
	})
}

func TestGroupWaitCoversBlockedExternalSubmitters(t *testing.T) {
	for _, size := range []int{0, 1} {
		runInBubble(t, func(t *testing.T) {
			e, ran := gmp.NewPool(1, gmp.WithQueueSize(size)), 0
			defer e.Close()
			g, _ := gmp.NewGroup(t.Context(), e)
			must(t, runAsTask(e, func() {
				for range 5 {
					go g.Go(func() error { ran++; return nil })
				}
				synctest.Wait()
				must(t, g.Wait())
				assertEqual(t, "ran", ran, 5)
			}))
			synctest.Wait()
		})
	}
}

func TestGroupRunsMembersAfterCancellation(t *testing.T) {
	forEachCaller(t, 2, func(t *testing.T, e *gmp.Executor) {
		g, _ := gmp.NewGroup(newCanceledContext(), e)
		g.Go(func() error { return errFirst })
		assertErrorIs(t, g.Wait(), errFirst)
	})
}

func TestGroupPanicOutranksErrors(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(2, mutePanics)
		defer e.Close()
		g, ctx := gmp.NewGroup(t.Context(), e)
		g.SetLimit(1)
		g.Go(func() error { return errFirst })
		g.Go(func() error { runtime.Goexit(); return nil })
		g.Go(func() error { panic("member") })
		g.Go(func() error { return errSecond })
		assertPanicValue(t, g.Wait(), "member")
		assertEqual(t, "cause", context.Cause(ctx), errFirst)
		assertEqual(t, "all", g.WaitAll().Error(), errors.Join(errFirst, gmp.ErrGoexit, g.Wait(), errSecond).Error())
	})
}

func TestZeroGroupReportsGoexit(t *testing.T) {
	failOnHang(t)
	var g gmp.Group
	must(t, g.WaitAll())
	g.Go(func() error { runtime.Goexit(); return nil })
	assertErrorIs(t, g.Wait(), gmp.ErrGoexit)
}

func TestGroupRejectionFailsGoButNotTryGo(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1, gmp.WithQueueSize(0))
		rejected := func() error { t.Error("a rejected member ran"); return nil }
		g, _ := gmp.NewGroup(t.Context(), e)
		g.SetLimit(1)
		release := parkTasks(t, e, 1)
		assertEqual(t, "TryGo when full", g.TryGo(rejected), false)
		release()
		e.Close()
		assertEqual(t, "TryGo when closed", g.TryGo(rejected), false)
		must(t, g.Wait())
		g.Go(rejected)
		g.Go(rejected)
		assertErrorIs(t, g.Wait(), gmp.ErrClosed)
	})
}

func TestGroupDeferredMembersAreDropped(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		g, _ := gmp.NewGroup(t.Context(), e)
		g.SetLimit(3)
		must(t, runAsTask(e, func() {
			for range 10 {
				g.Go(func() error { t.Error("a dropped member ran"); return nil })
			}
			assertErrorIs(t, e.Shutdown(newCanceledContext()), context.Canceled)
			assertErrorIs(t, g.Wait(), gmp.ErrClosed)
		}))
		e.Close()
		assertEqual(t, "dropped", e.Stats().Dropped, 10)
	})
}

func TestGroupUnreachableDeferredMemberIsDropped(t *testing.T) {
	forEachKindInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(1)
		func() {
			g, _ := gmp.NewGroup(context.Background(), e)
			g.SetLimit(0)
			must(t, runAsTask(e, func() { g.Go(func() error { newForbiddenTask(t)(); return nil }) }))
		}()
		time.Sleep(time.Minute) // The idle workers exit.
		runtime.GC()
		assertErrorIs(t, e.Shutdown(newCanceledContext()), context.Canceled)
		if dropped := e.Stats().Dropped; dropped != 1 {
			t.Fatalf("Dropped is %d, expected 1; Close would hang", dropped)
		}
		e.Close()
	})
}

func TestGroupWaitRunsOldestMemberFirst(t *testing.T) {
	forEachKindAndLaneInBubble(t, func(t *testing.T, newExecutor executorFactory) {
		for _, limit := range []int{1, 4} {
			e := newExecutor(limit)
			must(t, gmp.For(t.Context(), e, 50, func(ctx context.Context, _ int) error {
				g, _ := gmp.NewGroup(ctx, e)
				produced := make(chan struct{})
				g.Go(func() error { close(produced); return nil })
				g.Go(func() error {
					select {
					case <-produced:
						return nil
					case <-time.After(time.Minute):
						return errors.New("the consumer holds the slot that the producer needs")
					}
				})
				return g.Wait()
			}))
			e.Close()
		}
	})
}

// The members that were added and have not ended are what a loop of Go keeps in memory.
func TestGroupLimitBlocksCreator(t *testing.T) {
	for _, slots := range []int{1, 2, 8} {
		forEachCaller(t, slots, func(t *testing.T, e *gmp.Executor) {
			for _, limit := range []int{1, 4} {
				g, _ := gmp.NewGroup(t.Context(), e)
				g.SetLimit(limit)
				var live concurrencyTracker
				for range 200 {
					live.add(1)
					g.Go(func() error { gmp.Block(runtime.Gosched); live.add(-1); return nil })
				}
				must(t, g.Wait())
				live.assertAtMost(t, limit+1) // The last one is counted before its Go.
				assertEqual(t, "members left", live.now, 0)
			}
		})
	}
}

// If the creator ran the long member itself, it could not add the third on time.
func TestGroupBlockedCreatorRunsNoMemberWhileSlotIsFree(t *testing.T) {
	forEachQueueSize(t, 3, []int{0, 1, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		for _, times := range [][2]time.Duration{{time.Second, time.Hour}, {time.Hour, time.Second}} {
			must(t, runAsTask(e, func() {
				g, _ := gmp.NewGroup(t.Context(), e)
				g.SetLimit(2)
				start := time.Now()
				g.Go(newTimedMember(times[0], nil))
				g.Go(newTimedMember(times[1], nil))
				g.Go(newTimedMember(0, nil))
				assertEqual(t, "the third Go returned after", time.Since(start), time.Second)
				must(t, g.Wait())
			}))
		}
	})
}

func TestGroupLimitBlocksNoOtherTask(t *testing.T) {
	forEachQueueSize(t, 4, []int{0, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		must(t, runAsTask(e, func() {
			g, _ := gmp.NewGroup(t.Context(), e)
			g.SetLimit(1)
			start := time.Now()
			must(t, runAsTask(e, func() { // This may run on the creator's goroutine.
				for range 10 {
					g.Go(newTimedMember(time.Second, nil))
				}
			}))
			assertEqual(t, "the other task was blocked for", time.Since(start), 0)
			must(t, g.Wait())
			assertEqual(t, "the members took", time.Since(start), 10*time.Second)
		}))
	})
}

func TestGroupMemberRunByCreatorAddsMembers(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 1, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		ran := make(runLog, 20)
		must(t, runAsTask(e, func() {
			g, _ := gmp.NewGroup(t.Context(), e)
			g.SetLimit(1)
			for i := 0; i < len(ran); i += 2 {
				g.Go(func() error {
					g.Go(func() error { ran[i+1]++; return nil })
					ran[i]++
					return nil
				})
			}
			must(t, g.Wait())
		}))
		ran.assertEachOnce(t)
	})
}

// An external caller needs both queue capacity and a slot in the group. If it
// held one while it waited for the other, the task's members could take that other.
func TestGroupWithLimitAndFullQueueRunsEveryMember(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 1, 4, 300}, func(t *testing.T, e *gmp.Executor, size int) {
		for _, limit := range []int{1, 2} {
			g, _ := gmp.NewGroup(t.Context(), e)
			g.SetLimit(limit)
			submitThroughFullQueue(t, e, size, func(task func()) { g.Go(func() error { task(); return nil }) })
			must(t, g.Wait())
		}
	})
}

// submitThroughFullQueue fills the queue of e, whose limit is 1. External callers then wait in
// add, while a task adds more than the queue holds. Every task must run once.
func submitThroughFullQueue(t *testing.T, e *gmp.Executor, queueSize int, add func(task func())) {
	t.Helper()
	const externalCallers = 3
	ran, callersBlocked := make(runLog, externalCallers+queueSize+1), make(chan struct{})
	must(t, e.Go(func() {
		<-callersBlocked
		for i := externalCallers; i < len(ran); i++ {
			add(ran.task(i))
		}
	}))
	goTimes(t, e, queueSize, func() {})
	go func() { synctest.Wait(); close(callersBlocked) }()
	runConcurrently(externalCallers, func(i int) { add(ran.task(i)) })
	e.Wait()
	ran.assertEachOnce(t)
}

// forEachGroup runs test on a zero group, and on a group of each caller's.
func forEachGroup(t *testing.T, test func(t *testing.T, g *gmp.Group)) {
	t.Run("zero", func(t *testing.T) { failOnHang(t); test(t, new(gmp.Group)) })
	forEachCaller(t, 2, func(t *testing.T, e *gmp.Executor) {
		g, _ := gmp.NewGroup(t.Context(), e)
		test(t, g)
	})
}

func TestGroupReuseReportsLatestBatchAndFirstError(t *testing.T) {
	forEachGroup(t, func(t *testing.T, g *gmp.Group) {
		g.SetLimit(1)
		add := func(errs ...error) {
			for _, err := range errs {
				g.Go(func() error { return err })
			}
		}
		assertBatch := func(expected ...error) {
			t.Helper()
			for range 2 { // Only Go forgets, so a second wait says the same.
				assertEqual(t, "WaitAll", fmt.Sprint(g.WaitAll()), fmt.Sprint(errors.Join(expected...)))
				assertEqual(t, "Wait", g.Wait(), errFirst)
			}
		}
		add(errFirst, nil, errSecond)
		assertBatch(errFirst, errSecond)
		add(io.EOF, nil, errSecond)
		assertBatch(io.EOF, errSecond)
		add(nil)
		assertBatch()
		add(io.EOF)
		assertEqual(t, "Wait", g.Wait(), errFirst) // This covers the error, as WaitAll would.
		add(errSecond)
		assertBatch(errSecond)
	})
}

// See sourcegraph/conc 128.
func TestGroupReuseReleasesReportedErrors(t *testing.T) {
	forEachGroup(t, func(t *testing.T, g *gmp.Group) {
		g.Go(func() error { return errFirst })
		assertEqual(t, "Wait", g.Wait(), errFirst)
		var covered []weak.Pointer[fs.PathError]
		for range 10 {
			for range 100 {
				err := new(fs.PathError)
				covered = append(covered, weak.Make(err))
				g.Go(func() error { return err })
			}
			assertEqual(t, "Wait", g.Wait(), errFirst)
		}
		g.Go(func() error { return nil })
		assertEqual(t, "Wait", g.Wait(), errFirst)
		assertCollected(t, covered...)
		runtime.KeepAlive(g)
	})
}

func TestZeroGroupSetLimitPanicsWhileAMemberIsActive(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		var group gmp.Group
		gate := make(chan struct{})
		group.Go(func() error { <-gate; return errFirst })
		assertMisusePanic(t, "SetLimit", func() { group.SetLimit(1) })
		close(gate)
		assertErrorIs(t, group.Wait(), errFirst)
	})
}
