package gmp_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gmp/gmp"
	"pgregory.net/rapid"
)

// A programStep is a node of a random program. A leaf does one small thing; any
// other step runs its children through one of the package's calls, and waits.
type programStep struct {
	Op         string
	Value      uint64 // a leaf's result
	Lane       int    // where the children run; see programRun.lanes
	Limit      int    // of a group, a lane or a key that the step makes
	Window     int    // of a stream, or the queue size of a key; 0 for the default
	Unordered  bool   // of a stream
	Cancelable bool   // its context is cancelable, though no child cancels it
	Catches    bool   // a failure below it becomes the result 0
	Children   []*programStep
	runs       atomic.Int32
}

var (
	programLeaves = []string{"value", "value", "value", "block", "block", "block", "feed", "feed", "close", "stop", "error", "faulty", "panic", "cancel"}
	programErrors = map[string]error{
		"error": errFirst, "faulty": faultyError("returned"), "panic": faultyError("raised"), "cancel": context.Canceled,
	}

	// After any failure these skip the children that have not started.
	callsThatStopEarly = []string{"For", "ForRange", "Map", "Reduce", "Stream", "Stream2", "StreamChan"}
	// These reject a child once their context is canceled.
	callsThatReject = []string{"Submit", "TrySubmit", "SubmitKeyed", "Do", "GoAfter"}
	programCalls    = slices.Concat(callsThatStopEarly, callsThatReject, []string{"Group", "shared group", "Join", "JoinFunc", "lane", "keys", "Race", "Hedge", "SubmitWithDeps", "Then"})
)

const lastProgramLane = 4

func drawProgram(t *rapid.T, depth, lane int) *programStep {
	if depth == 0 || rapid.IntRange(0, 4).Draw(t, "leaf") == 4 {
		return &programStep{Op: rapid.SampledFrom(programLeaves).Draw(t, "op"), Value: rapid.Uint64().Draw(t, "value")}
	}
	s := &programStep{
		Op:         programCalls[rapid.Uint32().Draw(t, "op")%uint32(len(programCalls))], // SampledFrom favours the first few
		Lane:       rapid.IntRange(lane, min(lane+2, lastProgramLane)).Draw(t, "lane"),
		Limit:      rapid.IntRange(1, 4).Draw(t, "limit"),
		Window:     rapid.IntRange(0, 3).Draw(t, "window"),
		Unordered:  rapid.Bool().Draw(t, "unordered"),
		Cancelable: rapid.Bool().Draw(t, "cancelable"),
		Catches:    rapid.Bool().Draw(t, "catches"),
	}
	for range rapid.IntRange(2, 5).Draw(t, "children") {
		s.Children = append(s.Children, drawProgram(t, depth-1, s.Lane))
	}
	return s
}

// hashInOrder is a hash, so that a result that is lost or out of order shows.
func hashInOrder(values []uint64) (hash uint64) {
	for _, v := range values {
		hash = hash*1_000_003 + v + 1
	}
	return hash
}

// runSequentially returns s's result, or the errors of which it must give one.
func (s *programStep) runSequentially() (uint64, []error) {
	if err := programErrors[s.Op]; err != nil {
		return 0, []error{err}
	}
	if s.Children == nil {
		return s.Value, nil
	}
	values, errs := s.runChildrenSequentially()
	if errs == nil {
		return hashInOrder(values), nil
	}
	if s.Catches {
		return 0, nil
	}
	return 0, errs
}

func (s *programStep) runChildrenSequentially() (values []uint64, errs []error) {
	for _, child := range s.Children {
		value, childErrs := child.runSequentially()
		values, errs = append(values, value), append(errs, childErrs...)
	}
	return values, errs
}

func (s *programStep) cancels() bool {
	return slices.ContainsFunc(s.Children, func(child *programStep) bool { return child.Op == "cancel" })
}

// checkRuns checks that each step ran once, or not at all where a failure may
// have stopped its parent early. It resets the counts, and returns how many panicked.
func (s *programStep) checkRuns(t *rapid.T, optional bool) (panics uint64) {
	if runs := s.runs.Swap(0); runs == 0 && optional {
		return 0
	} else if runs != 1 {
		t.Fatalf("a %s step ran %d times", s.Op, runs)
	}
	if s.Op == "panic" {
		return 1
	}
	_, errs := s.runChildrenSequentially()
	stopsEarly := errs != nil && slices.Contains(callsThatStopEarly, s.Op) || s.cancels() && slices.Contains(callsThatReject, s.Op)
	for _, child := range s.Children {
		panics += child.checkRuns(t, stopsEarly)
	}
	return panics
}

// A programRun is a program's run on an executor.
type programRun struct {
	t *testing.T
	// Limits act like locks, so steps only move forward through lanes. The
	// first and last are the root, and the third is a lane of the second.
	lanes  [lastProgramLane + 1]*gmp.Executor
	leaves [lastProgramLane]concurrencyTracker // in flight under each limit

	// A run either closes its executor midway, or has external callers that keep
	// the queues full. Closing would reject their members, and so fail a group.
	closes          bool
	externalCallers sync.WaitGroup

	// Tasks and external callers both fill these limited groups, one in each lane.
	// No step waits for them, so no waiter can run a member that is stuck.
	groups       [lastProgramLane + 1]*gmp.Group
	extraPending atomic.Int64 // tasks that are no step, and have not run
}

var limitsAboveLane = [lastProgramLane + 1][]int{{0}, {0, 1}, {0, 1, 2}, {0, 3}, {0}}

func (r *programRun) runLeaf(s *programStep, lane int, cancelParent func()) (uint64, error) {
	for _, l := range limitsAboveLane[lane] {
		r.leaves[l].add(1)
		defer r.leaves[l].add(-1)
	}
	switch s.Op {
	case "block":
		gmp.Block(runtime.Gosched)
	case "feed":
		r.submitExternally(1, lane, r.groups[lane].Go)
		for range 3 {
			r.groups[lane].Go(r.newExtraTask(lane))
		}
	case "close":
		if r.closes {
			r.lanes[0].Close() // tasks may go on submitting, so no result changes
		}
	case "stop":
		if r.closes {
			r.lanes[0].Stop()
		}
	case "panic":
		panic(programErrors[s.Op])
	case "cancel":
		cancelParent()
	}
	return s.Value, programErrors[s.Op]
}

// newExtraTask returns a task for lane that is no step, but must run all the same.
func (r *programRun) newExtraTask(lane int) func() error {
	r.extraPending.Add(1)
	return func() error {
		defer r.extraPending.Add(-1)
		_, err := r.runLeaf(&programStep{Op: "block"}, lane, nil)
		return err
	}
}

// submitExternally has a new goroutine give n tasks to submit, which runs them in lane.
// No step waits for that goroutine, which may need the step's slot.
func (r *programRun) submitExternally(n, lane int, submit func(task func() error)) {
	if r.closes {
		return
	}
	r.externalCallers.Go(func() {
		for range n {
			submit(r.newExtraTask(lane))
		}
	})
	runtime.Gosched() // The external caller has a chance to go first.
}

func (r *programRun) runStep(s *programStep, lane int, cancelParent func()) (uint64, error) {
	s.runs.Add(1)
	if s.Children == nil {
		return r.runLeaf(s, lane, cancelParent)
	}
	ctx, cancel := context.Background(), func() {}
	if s.Cancelable || s.cancels() {
		ctx, cancel = context.WithCancel(ctx)
	}
	defer cancel()
	values, err := r.runCall(ctx, s, func(_ context.Context, i int) (uint64, error) { return r.runStep(s.Children[i], s.Lane, cancel) })
	if err == nil {
		return hashInOrder(values), nil
	}
	if s.Catches {
		return 0, nil
	}
	return 0, err
}

// runCall runs s's children through its call. To cover a new call, add a case here,
// and its name to callsThatStopEarly, callsThatReject or programCalls.
func (r *programRun) runCall(ctx context.Context, s *programStep, child func(context.Context, int) (uint64, error)) ([]uint64, error) {
	e, n := r.lanes[s.Lane], len(s.Children)
	values, errs := make([]uint64, n), make([]error, n)
	store := func(ctx context.Context, i int) error {
		errs[i] = programErrors["panic"] // unless it returns
		values[i], errs[i] = child(ctx, i)
		return errs[i]
	}
	switch s.Op {
	case "Submit", "TrySubmit", "SubmitKeyed":
		futures := r.submitAll(ctx, s, child)
		for i := range n {
			if s.Op == "SubmitKeyed" {
				i = n - 1 - i // The waiter then has the key's earlier tasks in its way.
			}
			_, _ = futures[i].Wait(ctx)
			values[i], errs[i] = futures[i].Wait(context.Background())
		}
	case "Do":
		for i := range n {
			values[i], errs[i] = gmp.Do(ctx, e, func(ctx context.Context) (uint64, error) { return child(ctx, i) })
		}
	case "Race", "Hedge": // Every attempt fails, so that each child runs. One that panics leaves its error in errs.
		var startedCount atomic.Int64
		attempt := func(ctx context.Context) (int, error) {
			_ = store(ctx, int(startedCount.Add(1))-1)
			return 0, errSecond
		}
		if ctx := context.WithoutCancel(ctx); s.Op == "Race" {
			_, _ = gmp.Race(ctx, e, slices.Repeat([]resultTask{attempt}, n)...)
		} else {
			_, _ = gmp.Hedge(ctx, e, time.Duration(s.Window)*time.Microsecond, n, attempt)
		}
	case "SubmitWithDeps", "Then": // A failure would drop the dependents, so each child runs in a nested task.
		ctx := context.WithoutCancel(ctx)
		last := submitFunc(e, func() {})
		deps := []gmp.Dependency{last}
		for i := range n {
			task := func(ctx context.Context, _ int) (int, error) {
				_ = runAsTask(e, func() { _ = store(ctx, i) })
				return 0, nil
			}
			if s.Op == "Then" {
				last = last.Then(ctx, task)
			} else {
				last = gmp.SubmitWithDeps(ctx, e, deps[:i/2+1], func(ctx context.Context) (int, error) { return task(ctx, 0) })
			}
			deps = append(deps, last)
		}
		must(r.t, waitForError(submitAfter(ctx, e, func() {}, deps...)))
	case "GoAfter":
		lane := e.NewLane(gmp.WithLimit(s.Limit))
		for i := range n {
			if err := lane.GoAfter(ctx, time.Duration(i)*time.Microsecond, func(ctx context.Context) { _ = store(ctx, i) }); err != nil {
				errs[i] = err
			}
		}
		lane.Wait()
	case "Group", "shared group":
		g, ctx := gmp.NewGroup(ctx, e)
		g.SetLimit(s.Limit)
		for i := range n {
			if s.Op == "shared group" {
				r.submitExternally(2, s.Lane, g.Go)
			}
			g.Go(func() error { return store(ctx, i) })
		}
		return values, g.Wait()
	case "Join", "JoinFunc":
		var halve func(items []int) int
		halve = func(items []int) int {
			switch a, b := items[:len(items)/2], items[len(items)/2:]; {
			case len(a) == 0:
				_ = store(ctx, b[0])
			case s.Op == "Join":
				gmp.Join(e, func() { halve(a) }, func() { halve(b) })
			default:
				gmp.JoinFunc(e, halve, a, b)
			}
			return 0
		}
		if raised := recoverPanic(func() { halve(slices.Collect(newSequence(n))) }); raised != nil {
			return nil, raised.(*gmp.PanicError)
		}
	case "For":
		return values, gmp.For(ctx, e, n, store)
	case "ForRange":
		return values, gmp.ForRange(ctx, e, n, func(ctx context.Context, lo, hi int) (err error) {
			for i := lo; i < hi && err == nil; i++ {
				err = store(ctx, i)
			}
			return err
		})
	case "Map":
		return gmp.Map(ctx, e, slices.Collect(newSequence(n)), child)
	case "Reduce":
		merged, err := gmp.Reduce(ctx, e, n, func(lo, hi int) []uint64 {
			for i := lo; i < hi; i++ {
				_ = store(ctx, i)
			}
			return values[lo:hi]
		}, func(left, right []uint64) []uint64 { return slices.Concat(left, right) })
		return merged, errors.Join(err, errors.Join(errs...))
	case "Stream", "Stream2", "StreamChan":
		order, err := drainStream(newStreamOfForm(ctx, e, s.Op, n, s.Window, s.Unordered, func(ctx context.Context, i int) (int, error) {
			return i, store(ctx, i)
		}))
		assertStreamed(r.t, order, err, n, s.Unordered)
		return values, err
	case "lane":
		lane := e.NewLane(gmp.WithLimit(s.Limit), gmp.WithWeight(n))
		for i := range n {
			must(r.t, lane.Go(func() { _ = store(ctx, i) }))
		}
		lane.Wait()
	case "keys":
		lane := e.NewLane()
		keyed, due := gmp.NewKeyed[int](lane), [2]int{0, 1}
		for i := range n {
			must(r.t, keyed.Go(i%2, func() {
				defer func() { due[i%2] += 2 }()
				assertEqual(r.t, "task of the key", i, due[i%2])
				_ = store(ctx, i)
			}))
		}
		lane.Close()
	}
	return values, errors.Join(errs...)
}

// submitAll makes a future of each of s's children, through its call.
func (r *programRun) submitAll(ctx context.Context, s *programStep, child func(context.Context, int) (uint64, error)) []*gmp.Future[uint64] {
	e, futures := r.lanes[s.Lane], make([]*gmp.Future[uint64], len(s.Children))
	keyed := newKeyedWithLimits(e, s.Limit, s.Window)
	var inKey [2]concurrencyTracker
	for i := range futures {
		task := func(ctx context.Context) (uint64, error) { return child(ctx, i) }
		switch s.Op {
		case "SubmitKeyed":
			futures[i] = gmp.SubmitKeyed(ctx, keyed, i%2, func(ctx context.Context) (value uint64, err error) {
				defer inKey[i%2].assertAtMost(r.t, s.Limit)
				inKey[i%2].during(func() { value, err = task(ctx) })
				return value, err
			})
		case "TrySubmit":
			var err error
			futures[i], err = gmp.TrySubmit(ctx, e, task)
			assertEqual(r.t, "TrySubmit gave a future", futures[i] != nil, err == nil)
			if err != gmp.ErrFull && err != ctx.Err() {
				must(r.t, err)
			}
		}
		if futures[i] == nil {
			futures[i] = gmp.Submit(ctx, e, task)
		}
	}
	return futures
}

func checkProgram(t *testing.T, rt *rapid.T, program *programStep, newExecutor executorFactory, limit int) {
	limits := append([]int{limit}, rapid.SliceOfN(rapid.IntRange(1, 3), 3, 3).Draw(rt, "lane limits")...)
	e := newExecutor(limit, mutePanics, gmp.WithQueueSize(rapid.SampledFrom([]int{4096, 0, 1, 2}).Draw(rt, "queue size")))
	outer := e.NewLane(gmp.WithLimit(limits[1]))
	r := &programRun{t: t, lanes: [...]*gmp.Executor{e, outer, outer.NewLane(gmp.WithLimit(limits[2])), e.NewLane(gmp.WithLimit(limits[3])), e}}
	r.closes = rapid.Bool().Draw(rt, "closes")
	for lane, to := range r.lanes {
		r.groups[lane], _ = gmp.NewGroup(t.Context(), to)
		r.groups[lane].SetLimit(rapid.IntRange(1, 2).Draw(rt, "group limit"))
		r.submitExternally(rapid.IntRange(0, 12).Draw(rt, "external tasks"), lane, func(task func() error) {
			must(t, to.Go(func() { must(t, task()) }))
		})
	}

	var got uint64
	var err error
	root := func(context.Context) (uint64, error) { return r.runStep(program, 0, func() {}) }
	if rapid.Bool().Draw(rt, "starts in Do") {
		got, err = gmp.Do(t.Context(), e, root)
	} else {
		got, err = gmp.Submit(t.Context(), e, root).Wait(t.Context())
	}
	e.Wait() // No step is left to start another external caller.
	r.externalCallers.Wait()
	e.Close()
	if left := r.extraPending.Load(); left != 0 {
		rt.Fatalf("%d extra tasks did not run", left)
	}

	expected, expectedErrs := program.runSequentially()
	if expectedErrs == nil && (got != expected || err != nil) ||
		expectedErrs != nil && !slices.ContainsFunc(expectedErrs, func(expected error) bool { return containsError(err, expected) }) {
		rt.Fatalf("got %d, %v; a sequential run gives %d, %v", got, err, expected, expectedErrs)
	}
	panics := program.checkRuns(rt, false)
	if s := e.Stats(); s.Panicked != panics || s.Submitted != s.Completed || s.Queued != 0 {
		rt.Fatalf("after %d panics: %#v", panics, s)
	}
	for l, limit := range limits {
		if most := r.leaves[l].peak; most > limit {
			rt.Fatalf("%d tasks were in flight in lane %d, whose limit is %d", most, l, limit)
		}
	}
}

// The programs are the same on every run. For others, or more, pass -rapid.seed
// and -rapid.checks.
func TestRandomProgramsMatchSequentialRun(t *testing.T) {
	seed, kinds := flag.Lookup("rapid.seed").Value, 0
	forEachKind(t, func(t *testing.T, newExecutor executorFactory) {
		if kinds++; seed.String() == "0" {
			must(t, seed.Set(fmt.Sprint(kinds*1_000_000)))
			defer func() { must(t, seed.Set("0")) }()
		}
		rapid.Check(t, func(rt *rapid.T) {
			program := drawProgram(rt, 4, 0)
			checkProgram(t, rt, program, newExecutor, 1)
			checkProgram(t, rt, program, newExecutor, rapid.IntRange(2, 8).Draw(rt, "limit"))
		})
	})
}

var (
	soakFor   = flag.Duration("soak", 500*time.Millisecond, "how long TestSoak runs; past ten minutes, raise -timeout too")
	soakTasks = flag.Uint64("soak.tasks", 0, "run TestSoak until this many tasks have completed, however long that takes")
)

const (
	soakProducers = 4
	soakBatches   = 12 // of each producer in a round
	soakMaxLimit  = 32
	soakHeapSlack = 8 << 20
)

// TestSoak runs rounds of every feature at once. One executor lasts through the
// whole soak, to show any slow leak; the others are closed under load.
func TestSoak(t *testing.T) {
	watchdog := startWatchdog(t)
	defer watchdog.Stop()
	goroutines, heap := runtime.NumGoroutine(), readLiveHeapBytes()
	persistent := newSoakFixture(t, gmp.New(gmp.WithLimit(soakMaxLimit), mutePanics), false, 4096)
	defer persistent.e.Close()

	var tasks, rounds uint64
	start := time.Now()
	finished := func() bool {
		if *soakTasks > 0 {
			return tasks >= *soakTasks
		}
		return time.Since(start) >= *soakFor
	}
	for last := false; !last && !t.Failed(); rounds++ {
		watchdog.Reset(hangTimeout)
		if rounds%2 == 0 {
			tasks += persistent.runRound(false)
		} else {
			tasks += newRandomSoakFixture(t).runRound(true)
		}
		if last = rounds > 0 && finished(); last || rounds%64 == 0 {
			if now := readLiveHeapBytes(); now > heap+soakHeapSlack {
				t.Errorf("the heap grew from %d to %d bytes", heap, now)
			}
		}
		// The persistent executor has workers, and a closed one's may be on their last instructions.
		if now := runtime.NumGoroutine(); now > goroutines+4*soakMaxLimit {
			t.Errorf("goroutines grew from %d to %d", goroutines, now)
		}
	}
	took := time.Since(start)
	t.Logf("%d tasks in %d rounds and %v (%.1f million a second) at GOMAXPROCS %d; heap %d KiB, then %d; goroutines %d, then %d",
		tasks, rounds, took.Round(time.Millisecond), float64(tasks)/took.Seconds()/1e6, runtime.GOMAXPROCS(0),
		heap>>10, readLiveHeapBytes()>>10, goroutines, runtime.NumGoroutine())
}

// A soakFixture is an executor under test. Its limit moves, but never above limit.
type soakFixture struct {
	t                *testing.T
	e                *gmp.Executor
	pool, skips      bool // skips is whether it has WithSkipCanceled
	limit, batchSize int
	inFlight         concurrencyTracker
	panics           atomic.Uint64
	abandoned        atomic.Uint64 // tasks that may count as dropped: canceled calls of Do, losers and dependents
}

func newSoakFixture(t *testing.T, e *gmp.Executor, pool bool, batchSize int) *soakFixture {
	if testing.Short() {
		batchSize /= 8
	}
	return &soakFixture{t: t, e: e, pool: pool, limit: e.Stats().Limit, batchSize: batchSize}
}

func newRandomSoakFixture(t *testing.T) *soakFixture {
	limit, size, batchSize := 1+rand.N(1+rand.N(soakMaxLimit)), 4096, 4096
	if rand.N(3) == 0 {
		size, batchSize = []int{0, 1, 200}[rand.N(3)], 128 // these wait for nearly every task
	}
	opts := []gmp.Option{mutePanics, gmp.WithQueueSize(size), gmp.WithIdleTimeout(rand.N(2 * time.Millisecond)), gmp.WithTimeSlice(time.Millisecond)}
	if rand.N(8) == 0 {
		opts = append(opts, gmp.WithSlowTaskHandler(func(gmp.SlowTask) {}))
	}
	skips := rand.N(3) == 0
	if skips {
		opts = append(opts, gmp.WithSkipCanceled())
	}
	var r *soakFixture
	if rand.N(2) == 0 {
		r = newSoakFixture(t, gmp.NewPool(limit, opts...), true, batchSize)
	} else {
		r = newSoakFixture(t, gmp.New(append(opts, gmp.WithLimit(limit))...), false, batchSize)
	}
	r.skips = skips
	return r
}

// runRound runs the producers, checks every task, and returns how many completed.
func (r *soakFixture) runRound(closes bool) uint64 {
	before := r.e.Stats()
	aborts, stops := closes && rand.N(2) == 0, closes && rand.N(2) == 0
	var batches [soakProducers][soakBatches]*soakBatch
	var producers sync.WaitGroup
	for p := range batches {
		producers.Go(func() {
			for i := range soakBatches {
				batches[p][i] = r.runBatch(closes)
				r.resize()
				r.checkGauges()
				if p == 1 && i == soakBatches*3/4 && stops {
					r.stop()
				} else if p == 0 && i == soakBatches*3/4 && aborts {
					_ = r.e.Shutdown(newCanceledContext())
				} else if i == soakBatches-1 && closes {
					r.e.Close()
				}
			}
		})
	}
	producers.Wait()
	r.e.Wait()

	var missing uint64
	for p := range batches {
		for _, b := range batches[p] {
			missing += b.check()
		}
	}
	s := r.e.Stats()
	dropped, abandoned := s.Dropped-before.Dropped, r.abandoned.Swap(0)
	if missing > dropped || !aborts && !r.skips && (missing > 0 || dropped > abandoned) ||
		s.Submitted != s.Completed+s.Dropped || s.Queued != 0 || s.Panicked != r.panics.Load() {
		r.t.Errorf("%d accepted tasks did not run, and %d panicked: %#v", missing, r.panics.Load(), s)
	}
	r.inFlight.assertAtMost(r.t, r.limit)
	assertEqual(r.t, "InFlight and Queued", [2]int{r.e.InFlight(), r.e.Queued()}, [2]int{})
	assertEqual(r.t, "Stopped", r.e.Stopped(), closes)
	return s.Completed - before.Completed
}

func (r *soakFixture) checkGauges() {
	if inFlight, queued := r.e.InFlight(), r.e.Queued(); inFlight < 0 || inFlight > r.limit || queued < 0 {
		r.t.Errorf("InFlight is %d and Queued %d, at a limit of %d", inFlight, queued, r.limit)
	}
}

func (r *soakFixture) stop() {
	r.e.Stop()
	assertEqual(r.t, "Stopped after Stop", r.e.Stopped(), true)
	assertEqual(r.t, "Go after Stop", r.e.Go(newForbiddenTask(r.t)), gmp.ErrClosed)
}

func (r *soakFixture) resize() {
	switch rand.N(8) {
	case 0:
		r.e.SetLimit(0)
		runtime.Gosched()
		r.e.SetLimit(r.limit)
	case 1:
		r.e.SetLimit(1 + rand.N(r.limit))
	case 2, 3:
		r.e.SetLimit(r.limit)
	case 4:
		if !r.pool {
			r.e.SetProcs(1 + rand.N(2*runtime.GOMAXPROCS(0)))
		}
	}
}

// A soakBatch is a number of tasks submitted in one way, with a record of each.
type soakBatch struct {
	*soakFixture
	on        *gmp.Executor // the fixture's executor, or a lane of it
	laneLimit int           // 0 if not on a lane
	inLane    concurrencyTracker
	internal  bool // its submitter is a task
	mayReject bool
	mayExit   bool // no task waits for these, so Goexit ends only one
	faultAt   int
	runs      []atomic.Int32
	states    []soakState
}

// A soakState is the state that the package reported for a task.
type soakState uint8

const (
	stateRejected soakState = iota // or never submitted
	stateAccepted                  // runs unless it is counted as dropped
	stateRan
	stateUnknown // its loop, group or stream failed
)

func (r *soakFixture) runBatch(mayReject bool) *soakBatch {
	load, n := soakLoads[rand.N(len(soakLoads))], r.batchSize
	if load.nonblocking {
		n *= 4
	} else {
		n /= 4
	}
	b := &soakBatch{soakFixture: r, on: r.e, mayReject: mayReject}
	if rand.N(4) == 0 {
		b.laneLimit, n = 1+rand.N(r.limit), max(n/4, 2) // with one task, a join would never reach the executor
		b.on = r.e.NewLane(gmp.WithLimit(b.laneLimit), gmp.WithWeight(1+rand.N(8)))
		defer b.on.Close()
	}
	internal := load.internalOnly || rand.N(2) == 0
	b.runs, b.states, b.faultAt = make([]atomic.Int32, n), make([]soakState, n), rand.N(2*n)
	b.internal = internal
	b.mayExit = load.nonblocking || !internal && !load.callerRuns
	if internal {
		b.assertPossibleError(runAsTask(r.e, func() { load.submit(b) }))
	} else {
		load.submit(b)
	}
	return b
}

// task is the body of task i. One in a batch may panic or call Goexit.
func (b *soakBatch) task(i int) {
	b.inFlight.add(1)
	if b.laneLimit > 0 {
		b.inLane.add(1)
	}
	b.runs[i].Add(1)
	if i%512 == 7 {
		gmp.Block(runtime.Gosched)
		gmp.Yield()
	}
	if b.laneLimit > 0 {
		b.inLane.add(-1)
	}
	b.inFlight.add(-1)
	if i == b.faultAt {
		if i%2 == 0 && b.mayExit {
			runtime.Goexit()
		}
		b.panics.Add(1)
		panic(errFirst)
	}
}

// assertPossibleError fails the test if nothing in the round could have caused err.
func (b *soakBatch) assertPossibleError(err error, others ...error) {
	if err != nil && (err != gmp.ErrClosed || !b.mayReject) &&
		!slices.ContainsFunc(others, func(other error) bool { return errors.Is(err, other) }) {
		b.t.Errorf("unexpected error: %v", err)
	}
}

// recordSubmit records the result of submitting task i.
func (b *soakBatch) recordSubmit(i int, err error) {
	if err == nil {
		b.states[i] = stateAccepted
	} else {
		b.assertPossibleError(err, gmp.ErrFull, context.Canceled)
	}
}

// recordOutcome records the outcome of task i. A context's error means that it never ran.
func (b *soakBatch) recordOutcome(i int, err error) {
	if err == nil || errors.Is(err, errFirst) || err == gmp.ErrGoexit {
		b.states[i] = stateRan
	} else {
		b.assertPossibleError(err, context.Canceled)
	}
}

// recordWait records the result of a wait for the whole batch.
func (b *soakBatch) recordWait(err error) {
	b.assertPossibleError(err, errFirst, gmp.ErrGoexit, context.Canceled)
	for i := range b.states {
		if b.states[i] = stateRan; err != nil {
			b.states[i] = stateUnknown
		}
	}
}

// check returns how many accepted tasks did not run.
func (b *soakBatch) check() (missing uint64) {
	b.inLane.assertAtMost(b.t, b.laneLimit)
	for i, state := range b.states {
		runs := b.runs[i].Load()
		if runs > 1 || runs == 1 && state == stateRejected || runs == 0 && state == stateRan {
			b.t.Errorf("task %d, of state %d, ran %d times", i, state, runs)
			break
		}
		if runs == 0 && state == stateAccepted {
			missing++
		}
	}
	return missing
}

// cancelMidway returns a context, and task wrapped so that it may cancel that.
func (b *soakBatch) cancelMidway() (context.Context, func(context.Context, int) (int, error), context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	at := rand.N(4 * len(b.runs))
	return ctx, func(_ context.Context, i int) (int, error) {
		if i == at {
			cancel()
		}
		b.task(i)
		return i, nil
	}, cancel
}

// soakLoads has an entry for each call: add one to cover a new call.
// Nonblocking loads get larger batches, and wait for nothing. Where an external caller
// runs tasks itself, Goexit would end the producer.
var soakLoads = []struct {
	nonblocking, internalOnly, callerRuns bool
	submit                                func(b *soakBatch)
}{
	{nonblocking: true, submit: (*soakBatch).submitFlat},
	{nonblocking: true, submit: (*soakBatch).submitFlat},
	{nonblocking: true, submit: (*soakBatch).submitTree},
	{nonblocking: true, submit: (*soakBatch).submitTree},
	{submit: (*soakBatch).submitKeys},
	{submit: (*soakBatch).submitKeyedFutures},
	{submit: (*soakBatch).submitFutures},
	{submit: (*soakBatch).submitRequests, callerRuns: true},
	{submit: (*soakBatch).submitGroup},
	{submit: (*soakBatch).submitRaces},
	{submit: (*soakBatch).submitGraph},
	{submit: (*soakBatch).submitJoin, internalOnly: true}, // an external caller would run rejected halves above the limit
	{submit: (*soakBatch).submitLoop, callerRuns: true},
	{submit: (*soakBatch).submitStream},
}

func (b *soakBatch) submitFlat() {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	for i := range b.runs {
		switch i % 32 {
		case 0:
			b.recordSubmit(i, b.on.TryGo(func() { b.task(i) }))
		case 1:
			b.recordSubmit(i, b.on.GoContext(ctx, func(ctx context.Context) { _, _ = task(ctx, i) }))
		case 2:
			b.recordSubmit(i, b.on.GoAfter(ctx, rand.N(200*time.Microsecond), func(ctx context.Context) { _, _ = task(ctx, i) }))
		default:
			b.recordSubmit(i, b.on.Go(func() { b.task(i) }))
		}
	}
}

func (b *soakBatch) submitTree() { b.spawn(0) }

func (b *soakBatch) spawn(i int) {
	if i < len(b.runs) {
		b.recordSubmit(i, b.on.Go(func() { b.spawn(2*i + 1); b.spawn(2*i + 2); b.task(i) }))
	}
}

func (b *soakBatch) submitKeys() {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	keyed, latest := newKeyedWithLimits(b.on, 1, rand.N(3)), make([]int, 1+rand.N(64))
	for i := range b.runs {
		key := i % len(latest)
		inOrder := func() {
			if latest[key] > i {
				b.t.Errorf("task %d of a key ran after task %d", i, latest[key])
			}
			latest[key] = i
			_, _ = task(ctx, i)
		}
		switch i % 8 {
		case 0:
			b.recordSubmit(i, keyed.TryGo(key, inOrder))
		case 1:
			b.recordSubmit(i, keyed.GoContext(ctx, key, func(context.Context) { inOrder() }))
		default:
			b.recordSubmit(i, keyed.Go(key, inOrder))
		}
	}
}

func (b *soakBatch) submitKeyedFutures() {
	limit, inKey := 1+rand.N(3), make([]concurrencyTracker, 1+rand.N(8))
	keyed := newKeyedWithLimits(b.on, limit, rand.N(3))
	b.submitAndWait(func(ctx context.Context, i int, task func(context.Context) (int, error)) *gmp.Future[int] {
		key := i % len(inKey)
		return gmp.SubmitKeyed(ctx, keyed, key, func(ctx context.Context) (result int, err error) {
			inKey[key].during(func() { result, err = task(ctx) })
			return result, err
		})
	})
	for key := range inKey {
		inKey[key].assertAtMost(b.t, limit)
	}
}

func (b *soakBatch) submitFutures() {
	b.submitAndWait(func(ctx context.Context, i int, task func(context.Context) (int, error)) *gmp.Future[int] {
		if i%8 != 0 {
			return gmp.Submit(ctx, b.on, task)
		}
		f, err := gmp.TrySubmit(ctx, b.on, task)
		assertEqual(b.t, "TrySubmit gave a future", f != nil, err == nil)
		b.assertPossibleError(err, gmp.ErrFull, context.Canceled)
		return f
	})
}

// submitAndWait makes a future of each task. For a rejection, submit may return nil.
func (b *soakBatch) submitAndWait(submit func(ctx context.Context, i int, task func(context.Context) (int, error)) *gmp.Future[int]) {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	futures := make([]*gmp.Future[int], len(b.runs))
	for i := range futures {
		futures[i] = submit(ctx, i, func(ctx context.Context) (int, error) { return task(ctx, i) })
	}
	for i, f := range futures {
		if f == nil {
			continue
		}
		if i%61 == 0 {
			_, _ = f.Wait(ctx)
		}
		b.recordOutcome(i, waitForError(f))
	}
}

// submitRequests runs each task through Do. Every other caller has a deadline, which
// it never reaches, but which puts it among those that overload may reorder.
func (b *soakBatch) submitRequests() {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	withDeadline, release := context.WithTimeout(ctx, hangTimeout)
	defer release()
	serve := func(first, stride int) {
		for i := first; i < len(b.runs); i += stride {
			_, err := gmp.Do([]context.Context{ctx, withDeadline}[i%2], b.on, func(ctx context.Context) (int, error) { return task(ctx, i) })
			if b.recordOutcome(i, err); err == context.Canceled {
				b.abandoned.Add(1)
			}
		}
	}
	if b.internal {
		serve(0, 1) // Goroutines that it started would be external, and might need its slot.
		return
	}
	const callers = 8
	runConcurrently(callers, func(first int) { serve(first, callers) })
}

// submitRaces runs each task in whichever of two attempts starts first. The other fails.
func (b *soakBatch) submitRaces() {
	for i := range b.runs {
		var isClaimed atomic.Bool
		attempt := func(context.Context) (int, error) {
			if isClaimed.Swap(true) {
				return 0, errSecond
			}
			b.task(i)
			return i, nil
		}
		var err error
		if i%2 == 0 {
			_, err = gmp.Race(context.Background(), b.on, attempt, attempt)
		} else {
			_, err = gmp.Hedge(context.Background(), b.on, rand.N(20*time.Microsecond), 2, attempt)
		}
		b.abandoned.Add(1)
		if b.states[i] = stateRan; err != nil {
			b.states[i] = stateUnknown
			b.assertPossibleError(err, errFirst, gmp.ErrGoexit, gmp.ErrClosed)
		}
	}
}

// submitGraph makes each task depend on one or two earlier ones.
func (b *soakBatch) submitGraph() {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	futures := []*gmp.Future[int]{gmp.Submit(ctx, b.on, withNoResult(func() {}))}
	for i := range b.runs {
		if first := futures[rand.N(i+1)]; i%2 == 0 {
			futures = append(futures, first.Then(ctx, func(ctx context.Context, _ int) (int, error) { return task(ctx, i) }))
		} else {
			futures = append(futures, submitAfter(ctx, b.on, func() { _, _ = task(ctx, i) }, first, futures[rand.N(i+1)]))
		}
	}
	for i, f := range slices.Backward(futures[1:]) {
		if b.states[i] = stateRan; waitForError(f) != nil {
			b.states[i] = stateUnknown
			b.abandoned.Add(1)
			b.assertPossibleError(waitForError(f), errFirst, gmp.ErrGoexit, context.Canceled)
		}
	}
}

func (b *soakBatch) submitGroup() {
	g, _ := gmp.NewGroup(context.Background(), b.on)
	g.SetLimit([]int{-1, -1, 1, 16}[rand.N(4)])
	for i := range b.runs {
		g.Go(func() error { b.task(i); return nil })
	}
	err := g.WaitAll()
	if errors.Is(err, gmp.ErrClosed) {
		b.recordWait(gmp.ErrClosed)
		return
	}
	if b.skips && err != nil { // A failure cancels the group's context.
		b.recordWait(err)
		return
	}
	b.assertPossibleError(err, errFirst, gmp.ErrGoexit)
	b.recordWait(nil)
}

func (b *soakBatch) submitJoin() {
	if b.mayReject {
		b.laneLimit = 0 // the caller runs rejected halves, with no slot in the lane
	}
	var halve func(span [2]int) int
	halve = func(span [2]int) int {
		if lo, mid, hi := span[0], (span[0]+span[1])/2, span[1]; lo == mid {
			b.task(lo)
		} else {
			gmp.JoinFunc(b.on, halve, [2]int{lo, mid}, [2]int{mid, hi})
		}
		return 0
	}
	err, _ := recoverPanic(func() { halve([2]int{0, len(b.runs)}) }).(error)
	b.assertPossibleError(err, errFirst)
	b.recordWait(nil)
}

func (b *soakBatch) submitLoop() {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	var err error
	switch n := len(b.runs); rand.N(4) {
	case 0:
		err = gmp.For(ctx, b.on, n, func(ctx context.Context, i int) error { _, err := task(ctx, i); return err })
	case 1:
		_, err = gmp.Map(ctx, b.on, slices.Collect(newSequence(n)), task)
	case 2:
		err = gmp.ForRange(ctx, b.on, n, func(ctx context.Context, lo, hi int) error {
			for i := lo; i < hi; i++ {
				_, _ = task(ctx, i)
			}
			return nil
		})
	default:
		_, err = gmp.Reduce(ctx, b.on, n, func(lo, hi int) int {
			for i := lo; i < hi; i++ {
				_, _ = task(ctx, i)
			}
			return hi - lo
		}, func(left, right int) int { return left + right })
	}
	b.recordWait(err)
}

func (b *soakBatch) submitStream() {
	ctx, task, cancel := b.cancelMidway()
	defer cancel()
	form, window, unordered := []string{"Stream", "Stream2", "StreamChan"}[rand.N(3)], []int{0, 0, 1, 5}[rand.N(4)], rand.N(2) == 0
	results, err := drainStream(newStreamOfForm(ctx, b.on, form, len(b.runs), window, unordered, task))
	assertStreamed(b.t, results, err, len(b.runs), unordered)
	b.recordWait(err)
}
