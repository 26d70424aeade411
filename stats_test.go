package gmp_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"expvar"
	"io"
	"log/slog"
	"math"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gmp/gmp"
)

func TestStatsStringFormatsSchedLine(t *testing.T) {
	for expected, s := range map[string]gmp.Stats{
		"SCHED 1001ms: procs=4 idleprocs=1 workers=6 spinning=3 idleworkers=2 runqueue=7 [1 0 5 0]": {
			Uptime: 1001900 * time.Microsecond, Procs: 4, IdleProcs: 1, Workers: 6, SpinningWorkers: 3, IdleWorkers: 2,
			Queued: 13, GlobalQueue: 7, LocalQueues: []int{1, 0, 5, 0},
		},
		"SCHED 0ms: procs=0 idleprocs=0 workers=0 spinning=0 idleworkers=0 runqueue=0 []": {},
	} {
		if got := s.String(); got != expected {
			t.Errorf("got  %s\nexpected %s", got, expected)
		}
	}
}

func TestStatsRoundTripThroughJSON(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e := newExecutor(gmp.Unbounded)
		for range 10 {
			must(t, e.Go(func() { gmp.Block(func() {}) }))
		}
		e.Close()
		expected := e.Stats()
		text := expvar.Func(func() any { return expected }).String()
		var got gmp.Stats
		must(t, json.Unmarshal([]byte(text), &got))
		if !reflect.DeepEqual(got, expected) || got.Completed != 10 || got.RunTime.Count != 10 {
			t.Errorf("%#v\nwas decoded as\n%#v", expected, got)
		}
		if strings.Contains(text, "null") {
			t.Errorf("a list is null, not empty: %s", text)
		}
	})
}

// formatSlogAttr returns what a text handler writes for one attribute.
func formatSlogAttr(key string, value any) string {
	var out bytes.Buffer
	slog.New(slog.NewTextHandler(&out, nil)).Info("m", key, value)
	_, attrs, _ := strings.Cut(strings.TrimSpace(out.String()), "msg=m ")
	return attrs
}

func TestStatsLogValue(t *testing.T) {
	newUniformHistogram := func(d time.Duration) gmp.Histogram {
		return gmp.Histogram{Count: 100, Buckets: []gmp.Bucket{{UpperBound: d, Count: 100}}}
	}
	got := formatSlogAttr("s", gmp.Stats{
		Uptime: time.Minute, Procs: 1, IdleProcs: 2, Limit: 3, Workers: 4, Running: 5, Blocked: 6, Queued: 7,
		Submitted: 8, Completed: 9, Dropped: 10, Rejected: 11, Panicked: 12,
		Steals: 13, Overflows: 14, Handoffs: 15, Retakes: 16, SlowTasks: 17,
		QueueTime: newUniformHistogram(100 * time.Millisecond), RunTime: newUniformHistogram(200 * time.Millisecond),
	})
	const expected = "s.uptime=1m0s s.procs=1 s.idle_procs=2 s.limit=3 s.workers=4 s.running=5 s.blocked=6 s.queued=7 " +
		"s.submitted=8 s.completed=9 s.dropped=10 s.rejected=11 s.panicked=12 " +
		"s.steals=13 s.overflows=14 s.handoffs=15 s.retakes=16 s.slow_tasks=17 " +
		"s.queue_p50=50ms s.queue_p99=99ms s.run_p50=100ms s.run_p99=198ms"
	for attr := range strings.FieldsSeq(expected) {
		if !slices.Contains(strings.Fields(got), attr) {
			t.Errorf("%s is missing from %s", attr, got)
		}
	}
}

// taskCounts are the parts of Stats that a lane has to itself.
type taskCounts struct {
	Running, Blocked, Queued                          int
	Submitted, Completed, Dropped, Rejected, Panicked uint64
}

func assertTaskCounts(t *testing.T, what string, e *gmp.Executor, expected taskCounts) {
	t.Helper()
	s := e.Stats()
	got := taskCounts{s.Running, s.Blocked, s.Queued, s.Submitted, s.Completed, s.Dropped, s.Rejected, s.Panicked}
	if got != expected {
		t.Errorf("%s:\ngot  %+v\nexpected %+v", what, got, expected)
	}
}

func TestStatsSeparateQueuedBlockedAndRunning(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(gmp.WithProcs(4))
		defer e.Close()
		db, other := e.NewLane(gmp.WithLimit(3)), e.NewLane()
		release := make(chan struct{})
		goTimes(t, db, 7, func() { receiveInBlock(release) })
		goTimes(t, e, 1, func() { receiveInBlock(release) })
		synctest.Wait()
		must(t, other.Go(func() { <-release }))
		synctest.Wait()

		assertTaskCounts(t, "db", db, taskCounts{Blocked: 3, Queued: 4, Submitted: 7})
		assertTaskCounts(t, "other", other, taskCounts{Running: 1, Submitted: 1})
		assertTaskCounts(t, "parent", e, taskCounts{Running: 1, Blocked: 4, Queued: 4, Submitted: 9})
		if s := db.Stats(); s.Limit != 3 || s.Procs != 4 || s.IdleProcs != 3 || s.GlobalQueue != 4 || len(s.LocalQueues) != 0 {
			t.Errorf("db has limit %d and %v", s.Limit, s)
		}

		close(release)
		e.Wait()
		time.Sleep(time.Minute)
		assertEqual(t, "Uptime of a lane", db.Stats().Uptime, time.Minute)
		assertTaskCounts(t, "db after Wait", db, taskCounts{Submitted: 7, Completed: 7})
		assertTaskCounts(t, "parent after Wait", e, taskCounts{Submitted: 9, Completed: 9})
	})
}

func TestStatsOfClosedLaneRemainInAncestors(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New(mutePanics)
		defer e.Close()
		tenant, sibling := e.NewLane(), e.NewLane()
		lane := tenant.NewLane(gmp.WithLimit(1), gmp.WithQueueSize(2))
		must(t, lane.Go(func() { time.Sleep(time.Second); panic("boom") }))
		synctest.Wait()
		must(t, lane.Go(func() {}))
		must(t, lane.Go(func() {}))
		if err := lane.TryGo(func() {}); !errors.Is(err, gmp.ErrFull) {
			t.Errorf("TryGo = %v, expected ErrFull", err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if err := lane.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Shutdown = %v, expected a timeout", err)
		}
		lane.Close()

		for name, l := range map[string]*gmp.Executor{"lane": lane, "its parent": tenant, "the root": e} {
			assertTaskCounts(t, name, l, taskCounts{Submitted: 3, Completed: 1, Dropped: 2, Rejected: 1, Panicked: 1})
			if s := l.Stats(); s.SlowTasks != 1 || s.RunTime.Count != 1 {
				t.Errorf("%s has %d slow tasks and %d run times, expected 1 and 1", name, s.SlowTasks, s.RunTime.Count)
			}
		}
		assertTaskCounts(t, "sibling", sibling, taskCounts{})
	})
}

func TestStatsQueuedIncludesTasksOfRunningSubmitter(t *testing.T) {
	forEachQueueSize(t, 1, []int{0, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		keyed := gmp.NewKeyed[int](e)
		for name, submit := range map[string]func(){
			"Go":       func() { must(t, e.Go(func() {})) },
			"Submit":   func() { submitFunc(e, func() {}) },
			"Keyed.Go": func() { must(t, keyed.Go(0, func() {})) },
		} {
			for _, n := range []int{1, 100, 1000} {
				must(t, e.Go(func() {
					for range n {
						submit()
					}
					assertEqual(t, name+": Queued", e.Stats().Queued, n)
				}))
				e.Wait()
			}
		}
	})
}

func TestStatsCountEveryLaneOnceWhileLanesRunAndClose(t *testing.T) {
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		e, lanes := newExecutor(4), make([]*gmp.Executor, 500)
		defer e.Close()
		for i := range lanes {
			lanes[i] = e.NewLane()
			must(t, lanes[i].Go(func() {}))
		}
		e.Wait()
		var closer sync.WaitGroup
		defer closer.Wait()
		closer.Go(func() {
			for _, lane := range lanes {
				must(t, lane.Go(func() {}))
				lane.Close()
			}
		})
		least, most := uint64(len(lanes)), uint64(2*len(lanes))
		waitForStats(e, func(s gmp.Stats) bool {
			if s.Completed < least || s.Completed > s.Submitted || s.Submitted > most {
				t.Errorf("Completed is %d and Submitted %d, expected both from %d to %d", s.Completed, s.Submitted, least, most)
			}
			least = s.Completed
			return s.Completed == most || t.Failed()
		})
	})
}

// assertHistogram checks that h holds n tasks that took the given time in all.
func assertHistogram(t *testing.T, what string, h gmp.Histogram, n uint64, sum time.Duration) {
	t.Helper()
	if h.Count != n || math.Abs(h.SumSeconds-sum.Seconds()) > 1e-6 {
		t.Errorf("%s has %d tasks and %vs, expected %d and %v", what, h.Count, h.SumSeconds, n, sum)
	}
}

func TestHistogramIsExactAtLowRate(t *testing.T) {
	forEachQueueSize(t, 4, []int{0, 4096}, func(t *testing.T, e *gmp.Executor, _ int) {
		const n, duration = 20, 3 * time.Millisecond
		for round, burst := range []int{0, 3000} {
			goTimes(t, e, burst, func() {})
			e.Wait()
			time.Sleep(time.Second)
			before := e.Stats().RunTime.Count
			for range n {
				must(t, e.Go(func() { time.Sleep(duration) }))
				time.Sleep(100 * time.Millisecond)
			}
			assertHistogram(t, "RunTime", e.Stats().RunTime, before+n, time.Duration(round+1)*n*duration)
			assertHistogram(t, "QueueTime", e.Stats().QueueTime, before+n, 0)
		}
	})
}

func TestHistogramSeparatesQueueTimeFromRunTime(t *testing.T) {
	failOnHang(t)
	work := func() { sleepInBlock(time.Second) }
	for name, submitFour := range map[string]func(*testing.T, *gmp.Executor){
		"behind a limit": func(t *testing.T, e *gmp.Executor) {
			e.SetLimit(1)
			for range 4 {
				must(t, e.Go(work))
			}
		},
		"behind a key": func(t *testing.T, e *gmp.Executor) {
			keyed := gmp.NewKeyed[int](e)
			for range 4 {
				must(t, keyed.Go(0, work))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e := gmp.New()
				submitFour(t, e)
				e.Close()
				assertHistogram(t, "QueueTime", e.Stats().QueueTime, 4, (0+1+2+3)*time.Second)
				assertHistogram(t, "RunTime", e.Stats().RunTime, 4, 4*time.Second)
			})
		})
	}
}

// A lane that guards a database is used this way: a task submits to it, and waits.
func TestHistogramIncludesTasksRunByWaiter(t *testing.T) {
	failOnHang(t)
	query := func(context.Context) (int, error) { time.Sleep(time.Millisecond); return 0, nil }
	for name, call := range map[string]func(context.Context, *gmp.Executor) error{
		"Future": func(ctx context.Context, db *gmp.Executor) error {
			_, err := gmp.Submit(ctx, db, query).Wait(context.Background())
			return err
		},
		"Future with a cancelable context": func(ctx context.Context, db *gmp.Executor) error {
			_, err := gmp.Submit(ctx, db, query).Wait(ctx)
			return err
		},
		"Group": func(ctx context.Context, db *gmp.Executor) error {
			g, ctx := gmp.NewGroup(ctx, db)
			g.Go(func() error { _, err := query(ctx); return err })
			return g.Wait()
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e := gmp.New(gmp.WithProcs(1))
				defer e.Close()
				db := e.NewLane(gmp.WithLimit(10))
				for range 10 {
					must(t, e.Go(func() { must(t, call(t.Context(), db)) }))
					time.Sleep(100 * time.Millisecond)
				}
				assertHistogram(t, "RunTime", db.Stats().RunTime, 10, 10*time.Millisecond)
				assertHistogram(t, "QueueTime", db.Stats().QueueTime, 10, 0)
			})
		})
	}
}

// Every other task is slow, which would bias a sampler with a fixed interval. The bounds
// on their share are over 5 standard deviations away.
func TestHistogramEstimatesHighRate(t *testing.T) {
	const n = 12_000
	for _, name := range []string{"external", "internal", "lane"} {
		t.Run(name, func(t *testing.T) {
			runInBubble(t, func(t *testing.T) {
				root := gmp.NewPool(4)
				e := root
				submit := func() {
					for range n / 2 {
						must(t, e.Go(func() {}))
						must(t, e.Go(func() { sleepInBlock(time.Microsecond) }))
					}
				}
				if name == "lane" {
					e = root.NewLane()
				}
				if name == "internal" {
					must(t, e.Go(submit))
				} else {
					submit()
				}
				root.Close()
				for _, s := range []gmp.Stats{e.Stats(), root.Stats()} {
					h := s.RunTime
					if h.Count < n*8/10 || h.Count > n*12/10 || s.QueueTime.Count != h.Count {
						t.Errorf("Count is %d for RunTime and %d for QueueTime, expected both near %d", h.Count, s.QueueTime.Count, n)
					}
					if share := float64(h.Buckets[0].Count) / float64(h.Count); share < 0.15 || share > 0.85 {
						t.Errorf("%.2f of the tasks were short, expected about half", share)
					}
				}
			})
		})
	}
}

func TestHistogramIsExactInLowRateLaneBesideHighRateLane(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		e := gmp.New()
		defer e.Close()
		quiet, busy := e.NewLane(), e.NewLane()
		for range 10 {
			must(t, quiet.Go(func() { sleepInBlock(5 * time.Millisecond) }))
			for range 1000 {
				must(t, busy.Go(func() {}))
			}
			time.Sleep(100 * time.Millisecond)
		}
		e.Wait()
		busyCount := busy.Stats().RunTime.Count
		assertHistogram(t, "the quiet lane", quiet.Stats().RunTime, 10, 50*time.Millisecond)
		assertHistogram(t, "the busy lane", busy.Stats().RunTime, busyCount, 0)
		assertHistogram(t, "the parent", e.Stats().RunTime, busyCount+10, 50*time.Millisecond)
	})
}

// measureRunTimes returns the RunTime of tasks that take exactly the given times, at a low rate.
func measureRunTimes(t *testing.T, times ...time.Duration) (h gmp.Histogram) {
	synctest.Test(t, func(t *testing.T) {
		e := gmp.New()
		for _, d := range times {
			must(t, e.Go(func() { sleepInBlock(d) }))
			time.Sleep(100 * time.Millisecond)
		}
		e.Close()
		h = e.Stats().RunTime
	})
	return h
}

func TestHistogramBoundsAreFixedAndIncreasing(t *testing.T) {
	failOnHang(t)
	empty, used := measureRunTimes(t), measureRunTimes(t, time.Millisecond)
	if len(empty.Buckets) == 0 || len(empty.Buckets) != len(used.Buckets) {
		t.Fatalf("%d buckets when empty, %d when used", len(empty.Buckets), len(used.Buckets))
	}
	for i, b := range empty.Buckets {
		if b.Count != 0 || b.UpperBound != used.Buckets[i].UpperBound {
			t.Errorf("bucket %d is %v when empty, %v when used", i, b, used.Buckets[i])
		}
		if i > 0 {
			if below := empty.Buckets[i-1].UpperBound; b.UpperBound <= below || b.UpperBound > below*3/2 {
				t.Errorf("bound %v follows %v", b.UpperBound, below)
			}
		}
	}
	first, last := empty.Buckets[0].UpperBound, empty.Buckets[len(empty.Buckets)-1].UpperBound
	if first != 128 || last.Round(time.Second) != 69*time.Second {
		t.Errorf("bounds run from %v to %v, expected 128ns to about 69s", first, last)
	}
}

func TestHistogramBucketIncludesItsBound(t *testing.T) {
	failOnHang(t)
	for _, edge := range measureRunTimes(t).Buckets {
		times := []time.Duration{0, edge.UpperBound - 1, edge.UpperBound, edge.UpperBound + 1}
		h := measureRunTimes(t, times...)
		for _, b := range h.Buckets {
			var expected uint64
			for _, d := range times {
				if d <= b.UpperBound {
					expected++
				}
			}
			if b.Count != expected {
				t.Fatalf("of %v, %d are at most %v; expected %d", times, b.Count, b.UpperBound, expected)
			}
		}
		if expected := 3 * edge.UpperBound.Seconds(); h.Count != 4 || math.Abs(h.SumSeconds-expected) > expected/1e9 {
			t.Fatalf("%v: Count %d and SumSeconds %v, expected 4 and %v", times, h.Count, h.SumSeconds, expected)
		}
	}
}

func TestHistogramCountsTimesPastTheLastBound(t *testing.T) {
	failOnHang(t)
	h := measureRunTimes(t, time.Second, time.Hour)
	last := h.Buckets[len(h.Buckets)-1]
	if h.Count != 2 || last.Count != 1 || h.SumSeconds != 3601 {
		t.Errorf("Count %d, last bucket %d, SumSeconds %v; expected 2, 1, 3601", h.Count, last.Count, h.SumSeconds)
	}
	if got := h.Quantile(1); got != last.UpperBound {
		t.Errorf("Quantile(1) = %v, expected the last bound, %v", got, last.UpperBound)
	}
}

func TestHistogramQuantile(t *testing.T) {
	h := gmp.Histogram{Count: 8, Buckets: []gmp.Bucket{
		{UpperBound: 100, Count: 0},
		{UpperBound: 200, Count: 4},
		{UpperBound: 300, Count: 4},
		{UpperBound: 400, Count: 8},
		{UpperBound: 500, Count: 8},
	}}
	for q, expected := range map[float64]time.Duration{
		math.Inf(-1): 100, -1: 100, 0: 100, 0.25: 150, 0.5: 200, 0.625: 325, 1: 400, 2: 400, math.Inf(1): 400,
	} {
		if got := h.Quantile(q); got != expected {
			t.Errorf("Quantile(%v) = %v, expected %v", q, got, expected)
		}
		if got := (gmp.Histogram{}).Quantile(q); got != 0 {
			t.Errorf("Quantile(%v) of nothing = %v, expected 0", q, got)
		}
	}
}

// Prometheus treats a count that decreases as a restart.
func TestHistogramNeverDecreases(t *testing.T) {
	failOnHang(t)
	e := gmp.New()
	defer e.Close()
	var before gmp.Histogram
	for range 100 {
		lane := e.NewLane()
		for range 50 {
			must(t, lane.Go(func() {}))
		}
		now := e.Stats().QueueTime
		lane.Close()
		if now.Count < before.Count || now.SumSeconds < before.SumSeconds {
			t.Fatalf("%v follows %v", now, before)
		}
		for i, b := range before.Buckets {
			if now.Buckets[i].Count < b.Count {
				t.Fatalf("bucket %v follows %v", now.Buckets[i], b)
			}
		}
		before = now
	}
	if before.Count == 0 {
		t.Error("nothing was counted")
	}
}

type schedWriterFunc func([]byte) (int, error)

func (f schedWriterFunc) Write(p []byte) (int, error) { return f(p) }

// A schedLog records each write separately.
type schedLog struct {
	mu     sync.Mutex
	writes []string
}

func (l *schedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writes = append(l.writes, string(p))
	return len(p), nil
}

// take returns the writes since it was last called.
func (l *schedLog) take() (writes []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	writes, l.writes = l.writes, nil
	return writes
}

var schedLinePattern = regexp.MustCompile(
	`^SCHED (\d+)ms: procs=2 idleprocs=\d workers=\d+ spinning=\d idleworkers=\d+ runqueue=(\d+) \[[\d ]*\]\n$`)

func TestSchedTraceWritesPeriodicallyWhileBusy(t *testing.T) {
	failOnHang(t)
	const busy = 2 * time.Second
	submitAtLowRate := func(t *testing.T, e *gmp.Executor) {
		for range busy / (7 * time.Millisecond) {
			must(t, e.Go(func() {}))
			time.Sleep(7 * time.Millisecond)
		}
	}
	for name, load := range map[string]func(*testing.T, *gmp.Executor){
		"one long task": func(t *testing.T, e *gmp.Executor) { must(t, e.Go(func() { time.Sleep(busy) })) },
		"one task in Block": func(t *testing.T, e *gmp.Executor) {
			must(t, e.Go(func() { sleepInBlock(busy) }))
		},
		"short tasks":           submitAtLowRate,
		"short tasks in a lane": func(t *testing.T, e *gmp.Executor) { submitAtLowRate(t, e.NewLane()) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log schedLog
				e := gmp.New(gmp.WithProcs(2), gmp.WithSchedTrace(&log, 100*time.Millisecond))
				defer e.Close()
				for range 2 { // it resumes after an idle period
					time.Sleep(time.Minute)
					if lines := log.take(); len(lines) > 0 {
						t.Errorf("wrote while idle: %q", lines)
					}
					load(t, e)
					e.Wait()
					time.Sleep(200 * time.Millisecond)
					lines := log.take()
					if len(lines) < 19 || len(lines) > 21 {
						t.Errorf("%d lines in %v, expected about 20", len(lines), busy)
					}
					assertSchedPeriod(t, lines, 100)
				}
			})
		})
	}
}

func assertSchedPeriod(t *testing.T, lines []string, millis int) {
	t.Helper()
	last := 0
	for i, line := range lines {
		match := schedLinePattern.FindStringSubmatch(line)
		if match == nil {
			t.Fatalf("wrote %q, expected one whole SCHED line", line)
		}
		at, _ := strconv.Atoi(match[1])
		if gap := at - last; i > 0 && (gap < millis*9/10 || gap > millis*11/10) {
			t.Errorf("a line at %d ms follows one at %d ms, expected %d ms between them", at, last, millis)
		}
		last = at
	}
}

func TestSchedTraceOfLaneShowsItsQueue(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		var log schedLog
		e := gmp.New(gmp.WithProcs(2))
		defer e.Close()
		traced := e.NewLane(gmp.WithLimit(1), gmp.WithSchedTrace(&log, 100*time.Millisecond))
		child, other := traced.NewLane(), e.NewLane(gmp.WithLimit(1))
		for range 4 {
			must(t, child.Go(func() { time.Sleep(time.Second) }))
			must(t, other.Go(func() { time.Sleep(time.Minute) }))
		}
		time.Sleep(550 * time.Millisecond)
		lines := log.take()
		if len(lines) != 5 {
			t.Fatalf("got %q, expected 5 lines, and none from the lane's own lane", lines)
		}
		if match := schedLinePattern.FindStringSubmatch(lines[0]); match == nil || match[2] != "3" {
			t.Errorf("got %q, expected runqueue=3", lines[0])
		}
		traced.Close()
		log.take()
		e.Wait()
		if lines := log.take(); len(lines) > 0 {
			t.Errorf("wrote after the lane was closed: %q", lines)
		}
	})
}

func TestSchedTraceWriterBlocksNoTask(t *testing.T) {
	failOnHang(t)
	for name, c := range map[string]struct {
		write       func(testOver <-chan struct{}) error
		least, most int32
	}{
		"failing": {func(<-chan struct{}) error { return io.ErrClosedPipe }, 95, 100},
		"slow":    {func(<-chan struct{}) error { time.Sleep(95 * time.Millisecond); return nil }, 9, 11},
		"stuck":   {func(testOver <-chan struct{}) error { <-testOver; return nil }, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var writes, underWay, reports atomic.Int32
				out := schedWriterFunc(func([]byte) (int, error) {
					writes.Add(1)
					if underWay.Add(1) > 1 {
						t.Error("two writes at once")
					}
					defer underWay.Add(-1)
					return 0, c.write(t.Context().Done())
				})
				start := time.Now()
				e := gmp.NewPool(1, gmp.WithSchedTrace(out, 10*time.Millisecond), gmp.WithSlowTaskHandler(func(s gmp.SlowTask) {
					if s.Elapsed < 100*time.Millisecond { // so the monitor saw it
						reports.Add(1)
					}
				}))
				for range 10 {
					must(t, e.Go(func() { time.Sleep(100 * time.Millisecond) }))
				}
				e.Wait()
				if took := time.Since(start); took != time.Second || e.Stats().Completed != 10 {
					t.Errorf("%d tasks took %v, expected 10 in 1s", e.Stats().Completed, took)
				}
				e.Close()
				if took := time.Since(start); took > time.Minute {
					t.Errorf("Close returned after %v", took)
				}
				if n := writes.Load(); n < c.least || n > c.most || reports.Load() != 10 {
					t.Errorf("%d writes and %d prompt reports, expected %d to %d, and 10", n, reports.Load(), c.least, c.most)
				}
			})
		})
	}
}

func TestSchedTraceWriterMayBeReadAfterClose(t *testing.T) {
	runInBubble(t, func(t *testing.T) {
		var out bytes.Buffer
		writing := make(chan struct{})
		e := gmp.New(gmp.WithProcs(2), gmp.WithSchedTrace(schedWriterFunc(func(p []byte) (int, error) {
			close(writing)
			time.Sleep(20 * time.Millisecond)
			return out.Write(p)
		}), time.Second))
		must(t, e.Go(func() { <-writing }))
		e.Close()
		if !schedLinePattern.Match(out.Bytes()) {
			t.Errorf("got %q, expected the line that was being written", &out)
		}
	})
}

func TestSchedTraceRejectsInvalidArguments(t *testing.T) {
	assertMisusePanic(t, "nil", func() { gmp.WithSchedTrace(nil, time.Second) })
	assertMisusePanic(t, "WithSchedTrace", func() { gmp.WithSchedTrace(io.Discard, 0) })
}
