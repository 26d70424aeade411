package gmp_test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"expvar"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sync/semaphore"

	"github.com/gmp/gmp"
)

// Tasks compute on a proc, and give it up while they wait in Block.
func Example() {
	e := gmp.New()
	names := []string{"a", "b"}
	sums := make([][sha256.Size]byte, len(names))
	for i, name := range names {
		_ = e.Go(func() {
			var data []byte
			gmp.Block(func() {
				time.Sleep(time.Millisecond) // a slow read
				data = []byte(name)
			})
			sums[i] = sha256.Sum256(data)
		})
	}
	e.Close()
	fmt.Printf("%.4x %.4x\n", sums[0], sums[1])
	// Output: ca978112 3e23e816
}

func ExampleNew() {
	e := gmp.New(
		gmp.WithProcs(4),   // compute at once
		gmp.WithLimit(100), // in flight, computing or blocked
		gmp.WithQueueSize(gmp.Unbounded),
		gmp.WithIdleTimeout(time.Minute),
	)
	defer e.Close()
	fmt.Println(e.Stats().Procs, e.Stats().Limit)
	// Output: 4 100
}

// A pool runs a fixed number of tasks at once, whether they compute or wait.
func ExampleNewPool() {
	pool := gmp.NewPool(10)
	var sent atomic.Int32
	for range 100 {
		_ = pool.Go(func() {
			time.Sleep(time.Millisecond) // a request
			sent.Add(1)
		})
	}
	pool.Close()
	fmt.Println(sent.Load())
	// Output: 100
}

// A task never waits for queue capacity, so it can submit more at any limit.
func ExampleExecutor_Go() {
	e := gmp.NewPool(2, gmp.WithQueueSize(0))
	var nodes atomic.Int32
	var visit func(depth int)
	visit = func(depth int) {
		nodes.Add(1)
		for range depth {
			_ = e.Go(func() { visit(depth - 1) })
		}
	}
	_ = e.Go(func() { visit(3) })
	e.Close()
	fmt.Println(nodes.Load())
	// Output: 16
}

func ExampleExecutor_TryGo() {
	pool := gmp.NewPool(1, gmp.WithQueueSize(0))
	defer pool.Close()
	release := make(chan struct{})
	defer close(release)

	fmt.Println(pool.TryGo(func() { <-release }))
	fmt.Println(pool.TryGo(func() {}))
	// Output:
	// <nil>
	// gmp: queue is full
}

func ExampleExecutor_GoContext() {
	e := gmp.New()
	defer e.Close()
	ctx, cancel := context.WithCancel(context.Background())
	task := func(ctx context.Context) {
		gmp.Block(func() { <-ctx.Done() })
		fmt.Println("accepted, so it ran")
	}
	_ = e.GoContext(ctx, task)
	cancel()
	e.Wait()
	fmt.Println("rejected:", e.GoContext(ctx, task))
	// Output:
	// accepted, so it ran
	// rejected: context canceled
}

func ExampleExecutor_Wait() {
	e := gmp.New()
	defer e.Close()
	var done atomic.Int32
	for range 2 {
		for range 50 {
			_ = e.Go(func() { done.Add(1) })
		}
		e.Wait()
		fmt.Println(done.Load())
	}
	// Output:
	// 50
	// 100
}

func ExampleExecutor_Close() {
	e := gmp.New()
	_ = e.Go(func() { fmt.Println("finished first") })
	e.Close()
	fmt.Println(e.Go(func() {}))
	// Output:
	// finished first
	// gmp: executor is closed
}

func ExampleExecutor_Shutdown() {
	pool := gmp.NewPool(1)
	started, release := make(chan struct{}), make(chan struct{})
	_ = pool.Go(func() { close(started); <-release })
	_ = pool.Go(func() { fmt.Println("never runs") })
	<-started

	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	fmt.Println(pool.Shutdown(ctx))

	close(release)
	pool.Close() // waits for the task that was running
	fmt.Println("dropped:", pool.Stats().Dropped)
	// Output:
	// context deadline exceeded
	// dropped: 1
}

// Stop rejects new work, and leaves what was accepted to finish.
func ExampleExecutor_Stop() {
	e := gmp.New()
	defer e.Close()
	release := make(chan struct{})
	_ = e.Go(func() { <-release; fmt.Println("finished") })
	e.Stop()
	fmt.Println(e.Go(func() {}))
	close(release)
	// Output:
	// gmp: executor is closed
	// finished
}

// A lane is stopped when its parent is.
func ExampleExecutor_Stopped() {
	e := gmp.New()
	lane := e.NewLane()
	fmt.Println(lane.Stopped())
	e.Close()
	fmt.Println(lane.Stopped())
	// Output:
	// false
	// true
}

func ExampleExecutor_SetProcs() {
	e := gmp.New(gmp.WithProcs(8))
	defer e.Close()
	e.SetProcs(2) // leave cores for something else
	fmt.Println(e.Stats().Procs)
	// Output: 2
}

func ExampleExecutor_SetLimit() {
	pool := gmp.NewPool(4)
	defer pool.Close()
	pool.SetLimit(0)
	_ = pool.Go(func() { fmt.Println("resumed") })
	fmt.Println("paused, with", pool.Stats().Queued, "queued")
	pool.SetLimit(8)
	// Output:
	// paused, with 1 queued
	// resumed
}

// Block hands the only proc to the second task at once. Without it, the proc
// would be retaken a few milliseconds later.
func ExampleBlock() {
	e := gmp.New(gmp.WithProcs(1))
	defer e.Close()
	reply := make(chan string, 1)
	_ = e.Go(func() {
		_ = e.Go(func() { reply <- "pong" })
		var got string
		gmp.Block(func() { got = <-reply })
		fmt.Println(got)
	})
	// Output: pong
}

func ExampleBlockValue() {
	e := gmp.New()
	defer e.Close()
	body := strings.NewReader("hello")
	_ = e.Go(func() {
		data, err := gmp.BlockValue(func() ([]byte, error) { return io.ReadAll(body) })
		fmt.Println(string(data), err)
	})
	// Output: hello <nil>
}

// A long computation lets a queued task have the only proc.
func ExampleYield() {
	e := gmp.New(gmp.WithProcs(1), gmp.WithTimeSlice(time.Millisecond))
	defer e.Close()
	var enough atomic.Bool
	_ = e.Go(func() {
		_ = e.Go(func() {
			fmt.Println("the short task ran")
			enough.Store(true)
		})
		for !enough.Load() {
			gmp.Yield()
		}
		fmt.Println("the long task ended")
	})
	// Output:
	// the short task ran
	// the long task ended
}

func ExampleWithPanicHandler() {
	e := gmp.New(gmp.WithPanicHandler(func(p *gmp.PanicError) {
		fmt.Println("recovered:", p.Value) // p.Stack says where
	}))
	defer e.Close()
	_ = e.Go(func() { panic("boom") })
	// Output: recovered: boom
}

func ExamplePanicError() {
	e := gmp.New(gmp.WithPanicHandler(func(*gmp.PanicError) {}))
	defer e.Close()
	ctx := context.Background()
	_, err := gmp.Submit(ctx, e, func(context.Context) (int, error) { panic(io.EOF) }).Wait(ctx)

	_, panicked := errors.AsType[*gmp.PanicError](err)
	fmt.Println(err)
	fmt.Println(panicked, errors.Is(err, io.EOF))
	// Output:
	// gmp: task panicked: EOF
	// true true
}

func Example_goexit() {
	e := gmp.New()
	defer e.Close()
	g, _ := gmp.NewGroup(context.Background(), e)
	g.Go(func() error {
		runtime.Goexit() // as testing.T.Fatal does
		return nil
	})
	fmt.Println(errors.Is(g.Wait(), gmp.ErrGoexit))
	// Output: true
}

// A handler runs its work under the executor's limit, on its own goroutine.
func ExampleDo() {
	e := gmp.New()
	defer e.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	fmt.Println(gmp.Do(ctx, e, func(context.Context) (int, error) { return strconv.Atoi("42") }))
	// Output: 42 <nil>
}

// A task that cannot start by its deadline never runs.
func ExampleDo_deadline() {
	pool := gmp.NewPool(1)
	defer pool.Close()
	pool.SetLimit(0) // a pause stands in for a busy pool
	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	_, err := gmp.Do(ctx, pool, func(context.Context) (int, error) { return fmt.Println("never runs") })
	fmt.Println(err)
	// Output: context deadline exceeded
}

func ExampleTrySubmit() {
	pool := gmp.NewPool(1, gmp.WithQueueSize(0))
	defer pool.Close()
	ctx, release := context.Background(), make(chan struct{})
	render := func(context.Context) (string, error) { <-release; return "page", nil }

	first, err := gmp.TrySubmit(ctx, pool, render)
	fmt.Println(err)
	_, err = gmp.TrySubmit(ctx, pool, render)
	fmt.Println(err)
	close(release)
	fmt.Println(first.Wait(ctx))
	// Output:
	// <nil>
	// gmp: queue is full
	// page <nil>
}

// A delayed task leaves the pool's only slot free, and Close waits for it.
func ExampleExecutor_GoAfter() {
	pool := gmp.NewPool(1)
	defer pool.Close()
	_ = pool.Go(func() {
		_ = pool.GoAfter(context.Background(), 10*time.Millisecond, func(context.Context) { fmt.Println("later") })
		fmt.Println("now")
	})
	// Output:
	// now
	// later
}

func ExampleWithSkipCanceled() {
	pool := gmp.NewPool(1, gmp.WithSkipCanceled())
	pool.SetLimit(0) // a pause stands in for a busy pool
	ctx, cancel := context.WithCancel(context.Background())
	reply := gmp.Submit(ctx, pool, func(context.Context) (int, error) { return fmt.Println("never runs") })
	cancel() // the client has left
	pool.Close()

	_, err := reply.Wait(context.Background())
	fmt.Println(err)
	fmt.Println("dropped:", pool.Stats().Dropped)
	// Output:
	// context canceled
	// dropped: 1
}

// A handler sends no error text, which may be a panic's, and passes an abort on to net/http.
func ExampleDo_httpHandler() {
	e := gmp.New(gmp.WithPanicHandler(func(*gmp.PanicError) {}))
	defer e.Close()
	serve := func(render func(context.Context) (string, error)) {
		handler := func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
			defer cancel()
			page, err := gmp.Do(ctx, e, render)
			if errors.Is(err, http.ErrAbortHandler) {
				panic(http.ErrAbortHandler)
			}
			if err != nil {
				http.Error(w, "unavailable", http.StatusServiceUnavailable)
				return
			}
			_, _ = fmt.Fprintln(w, page)
		}
		defer func() { // as net/http does
			if value := recover(); value != nil {
				fmt.Println(value)
			}
		}()
		response := httptest.NewRecorder()
		handler(response, httptest.NewRequest(http.MethodGet, "/page", nil))
		fmt.Print(response.Code, " ", response.Body)
	}
	serve(func(context.Context) (string, error) { return "page", nil })
	serve(func(context.Context) (string, error) { panic("secret") })
	serve(func(context.Context) (string, error) { panic(http.ErrAbortHandler) })
	// Output:
	// 200 page
	// 503 unavailable
	// net/http: abort Handler
}

func ExampleSubmit() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	answer := gmp.Submit(ctx, e, func(context.Context) (int, error) { return strconv.Atoi("42") })
	fmt.Println(answer.Wait(ctx))
	// Output: 42 <nil>
}

// A task may wait for another, even in a pool of one.
func ExampleFuture_Wait() {
	pool := gmp.NewPool(1)
	defer pool.Close()
	ctx := context.Background()
	outer := gmp.Submit(ctx, pool, func(ctx context.Context) (string, error) {
		inner := gmp.Submit(ctx, pool, func(context.Context) (string, error) { return "nested", nil })
		return inner.Wait(ctx)
	})
	fmt.Println(outer.Wait(ctx))
	// Output: nested <nil>
}

func ExampleFuture_Done() {
	pool := gmp.NewPool(2)
	defer pool.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	origin := gmp.Submit(ctx, pool, func(ctx context.Context) (string, error) { <-ctx.Done(); return "", ctx.Err() })
	cache := gmp.Submit(ctx, pool, func(context.Context) (string, error) { return "cached", nil })
	select {
	case <-origin.Done():
		fmt.Println(origin.Wait(ctx))
	case <-cache.Done():
		fmt.Println(cache.Wait(ctx))
	}
	// Output: cached <nil>
}

func ExampleRace() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	primary := func(ctx context.Context) (string, error) {
		<-ctx.Done() // It does not answer, and is canceled when the replica does.
		return "", ctx.Err()
	}
	replica := func(context.Context) (string, error) { return "replica", nil }
	fmt.Println(gmp.Race(ctx, e, primary, replica))
	// Output: replica <nil>
}

func ExampleHedge() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	var attemptCount atomic.Int32
	fmt.Println(gmp.Hedge(ctx, e, time.Hour, 3, func(context.Context) (int32, error) {
		attempt := attemptCount.Add(1)
		if attempt == 1 {
			return 0, io.ErrUnexpectedEOF // A failure starts the next attempt without the delay.
		}
		return attempt, nil
	}))
	// Output: 2 <nil>
}

func ExampleFuture_Then() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	text := gmp.Submit(ctx, e, func(context.Context) (string, error) { return "42", nil })
	number := text.Then(ctx, func(_ context.Context, s string) (int, error) { return strconv.Atoi(s) })
	fmt.Println(number.Wait(ctx))
	// Output: 42 <nil>
}

func ExampleSubmitWithDeps() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	word := gmp.Submit(ctx, e, func(context.Context) (string, error) { return "go", nil })
	count := gmp.Submit(ctx, e, func(context.Context) (int, error) { return 3, nil })
	repeated := gmp.SubmitWithDeps(ctx, e, []gmp.Dependency{word, count}, func(ctx context.Context) (string, error) {
		s, _ := word.Wait(ctx) // Both have succeeded, so these return at once.
		n, _ := count.Wait(ctx)
		return strings.Repeat(s, n), nil
	})
	fmt.Println(repeated.Wait(ctx))
	// Output: gogogo <nil>
}

// The first error cancels the other members' context.
func ExampleNewGroup() {
	e := gmp.New()
	defer e.Close()
	g, ctx := gmp.NewGroup(context.Background(), e)
	g.Go(func() error {
		gmp.Block(func() { <-ctx.Done() })
		return ctx.Err()
	})
	g.Go(func() error { return errors.New("no such user") })
	fmt.Println(g.Wait())
	// Output: no such user
}

// A zero Group runs its members on plain goroutines.
func ExampleGroup() {
	var g gmp.Group
	var user, orders string
	g.Go(func() error { user = "user 7"; return nil })
	g.Go(func() error { orders = "3 orders"; return nil })
	err := g.Wait()
	fmt.Println(user, "has", orders, err)
	// Output: user 7 has 3 orders <nil>
}

func ExampleGroup_SetLimit() {
	e := gmp.New()
	defer e.Close()
	g, _ := gmp.NewGroup(context.Background(), e)
	g.SetLimit(2)
	squares := make([]int, 5)
	for i := range squares {
		g.Go(func() error { // waits while two members are unfinished
			squares[i] = i * i
			return nil
		})
	}
	err := g.Wait()
	fmt.Println(squares, err)
	// Output: [0 1 4 9 16] <nil>
}

func ExampleGroup_TryGo() {
	pool := gmp.NewPool(4)
	defer pool.Close()
	g, _ := gmp.NewGroup(context.Background(), pool)
	g.SetLimit(1)
	release := make(chan struct{})
	refresh := func() error { <-release; return nil }
	fmt.Println(g.TryGo(refresh), g.TryGo(refresh))
	close(release)
	fmt.Println(g.Wait())
	// Output:
	// true false
	// <nil>
}

func ExampleGroup_WaitAll() {
	e := gmp.New()
	defer e.Close()
	g, _ := gmp.NewGroup(context.Background(), e)
	g.Go(func() error { return errors.New("no name") })
	g.Go(func() error { return errors.New("no address") })
	fmt.Println(g.WaitAll())
	// Unordered output:
	// no name
	// no address
}

func ExampleJoin() {
	e := gmp.New()
	defer e.Close()
	names, ages := []string{"c", "a", "b"}, []int{30, 10, 20}
	gmp.Join(e, func() { slices.Sort(names) }, func() { slices.Sort(ages) })
	fmt.Println(names, ages)
	// Output: [a b c] [10 20 30]
}

func ExampleJoinFunc() {
	e := gmp.New()
	defer e.Close()
	var fib func(int) int
	fib = func(n int) int {
		if n < 2 {
			return n
		}
		a, b := gmp.JoinFunc(e, fib, n-1, n-2)
		return a + b
	}
	fmt.Println(fib(20))
	// Output: 6765
}

func ExampleFor() {
	e := gmp.New()
	defer e.Close()
	words := []string{"one", "two", "three"}
	err := gmp.For(context.Background(), e, len(words), func(_ context.Context, i int) error {
		words[i] = strings.ToUpper(words[i])
		return nil
	})
	fmt.Println(words, err)
	// Output: [ONE TWO THREE] <nil>
}

func ExampleMap() {
	e := gmp.New()
	defer e.Close()
	parse := func(_ context.Context, s string) (int, error) { return strconv.Atoi(s) }
	fmt.Println(gmp.Map(context.Background(), e, []string{"1", "2", "3"}, parse))
	fmt.Println(gmp.Map(context.Background(), e, []string{"1", "x", "3"}, parse))
	// Output:
	// [1 2 3] <nil>
	// [] strconv.Atoi: parsing "x": invalid syntax
}

// Each range makes one buffer, and uses it for all of its rows.
func ExampleForRange() {
	e := gmp.New()
	defer e.Close()
	rows := [][]int{{3, 1, 2}, {9, 7, 8}, {5, 6, 4}}
	medians := make([]int, len(rows))
	err := gmp.ForRange(context.Background(), e, len(rows), func(_ context.Context, lo, hi int) error {
		sorted := make([]int, 3)
		for i := lo; i < hi; i++ {
			copy(sorted, rows[i])
			slices.Sort(sorted)
			medians[i] = sorted[1]
		}
		return nil
	})
	fmt.Println(medians, err)
	// Output: [2 8 5] <nil>
}

func ExampleReduce() {
	e := gmp.New()
	defer e.Close()
	sumRange := func(lo, hi int) (sum int) {
		for i := lo; i < hi; i++ {
			sum += i
		}
		return sum
	}
	fmt.Println(gmp.Reduce(context.Background(), e, 10_000, sumRange, func(a, b int) int { return a + b }))
	// Output: 49995000 <nil>
}

func ExampleStream() {
	e := gmp.New()
	defer e.Close()
	parse := func(_ context.Context, s string) (int, error) { return strconv.Atoi(s) }
	for n, err := range gmp.Stream(context.Background(), e, strings.FieldsSeq("1 2 x 4"), parse) {
		if err != nil {
			fmt.Println(err)
			break
		}
		fmt.Println(n)
	}
	// Output:
	// 1
	// 2
	// strconv.Atoi: parsing "x": invalid syntax
}

// The first stage's error passes through the second, at its position in the order.
func ExampleStream2() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	parse := func(_ context.Context, s string) (int, error) { return strconv.Atoi(s) }
	square := func(_ context.Context, n int) (int, error) { return n * n, nil }
	numbers := gmp.Stream(ctx, e, strings.FieldsSeq("2 3 x 5"), parse)
	for n, err := range gmp.Stream2(ctx, e, numbers, square) {
		fmt.Println(n, err)
	}
	// Output:
	// 4 <nil>
	// 9 <nil>
	// 0 strconv.Atoi: parsing "x": invalid syntax
}

// A result arrives while the channel is idle, so the next job may depend on it.
func ExampleStreamChan() {
	e := gmp.New()
	defer e.Close()
	double := func(_ context.Context, n int) (int, error) { return 2 * n, nil }
	jobs := make(chan int, 1)
	jobs <- 1
	for n, err := range gmp.StreamChan(context.Background(), e, jobs, double) {
		fmt.Println(n, err)
		if n < 8 {
			jobs <- n
		} else {
			close(jobs)
		}
	}
	// Output:
	// 2 <nil>
	// 4 <nil>
	// 8 <nil>
}

// The window bounds the items held in memory. At 1, reads and results alternate.
func ExampleWithWindow() {
	e := gmp.New()
	defer e.Close()
	files := func(yield func(string) bool) {
		for _, name := range []string{"a", "b"} {
			fmt.Println("read", name)
			if !yield(name) {
				return
			}
		}
	}
	upper := func(_ context.Context, s string) (string, error) { return strings.ToUpper(s), nil }
	for result, err := range gmp.Stream(context.Background(), e, files, upper, gmp.WithWindow(1)) {
		fmt.Println(result, err)
	}
	// Output:
	// read a
	// A <nil>
	// read b
	// B <nil>
}

// The slow item, though first, does not delay the quick one.
func ExampleUnordered() {
	pool := gmp.NewPool(2)
	defer pool.Close()
	release := make(chan struct{})
	fetch := func(_ context.Context, name string) (string, error) {
		if name == "slow" {
			<-release
		}
		return name, nil
	}
	for name, err := range gmp.Stream(context.Background(), pool, strings.FieldsSeq("slow quick"), fetch, gmp.Unordered()) {
		fmt.Println(name, err)
		if name == "quick" {
			close(release)
		}
	}
	// Output:
	// quick <nil>
	// slow <nil>
}

// A lane keeps the queries of all requests to ten at once.
func ExampleExecutor_NewLane() {
	e := gmp.New()
	defer e.Close()
	db := e.NewLane(gmp.WithName("db"), gmp.WithLimit(10))
	query := func(context.Context) (int, error) {
		gmp.Block(func() { time.Sleep(time.Millisecond) })
		return 1, nil
	}
	err := gmp.For(context.Background(), e, 50, func(ctx context.Context, _ int) error {
		_, err := gmp.Do(ctx, db, query)
		return err
	})
	db.Wait()
	fmt.Println(db.Stats().Completed, err)
	// Output: 50 <nil>
}

// While both lanes have a backlog, the first gets four fifths of the pool's time.
func ExampleWithWeight() {
	pool := gmp.NewPool(1, gmp.WithSkipCanceled())
	defer pool.Close()
	interactive, batch := pool.NewLane(gmp.WithWeight(4)), pool.NewLane()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	work := func(context.Context) { time.Sleep(time.Millisecond) }
	for range 4000 {
		_ = batch.GoContext(ctx, work)
	}
	for range 20 {
		_ = interactive.GoContext(ctx, work)
	}
	interactive.Wait()
	fmt.Println("the later lane finished first:", batch.Queued() > 0)
	// Output: the later lane finished first: true
}

// An account's events need no lock: they run one at a time, in order.
func ExampleKeyed() {
	e := gmp.New()
	byAccount := gmp.NewKeyed[int](e)
	var history [2][]string
	for _, event := range []string{"open", "deposit", "close"} {
		for account := range history {
			_ = byAccount.Go(account, func() { history[account] = append(history[account], event) })
		}
	}
	e.Close()
	fmt.Println(history)
	// Output: [[open deposit close] [open deposit close]]
}

// Two tasks of one key can be in flight together, so these two can rendezvous.
func ExampleWithKeyLimit() {
	e := gmp.New()
	defer e.Close()
	byHost := gmp.NewKeyed[string](e, gmp.WithKeyLimit(2))
	greeting := make(chan string)
	_ = byHost.Go("a.example", func() { greeting <- "hello" })
	_ = byHost.Go("a.example", func() { fmt.Println(<-greeting) })
	// Output: hello
}

// One account's backlog cannot take the queue capacity that the others need.
func ExampleWithKeyQueueSize() {
	e := gmp.New()
	defer e.Close()
	byAccount := gmp.NewKeyed[string](e, gmp.WithKeyQueueSize(1))
	release := make(chan struct{})
	defer close(release)
	for _, account := range []string{"busy", "busy", "busy", "quiet"} {
		fmt.Println(account, byAccount.TryGo(account, func() { <-release }))
	}
	// Output:
	// busy <nil>
	// busy <nil>
	// busy gmp: queue is full
	// quiet <nil>
}

// With a key queue size of 0, a refresh that is under way is not repeated.
func ExampleKeyed_TryGo() {
	e := gmp.New()
	defer e.Close()
	refreshes := gmp.NewKeyed[string](e, gmp.WithKeyQueueSize(0))
	release := make(chan struct{})
	defer close(release)
	fmt.Println(refreshes.TryGo("prices", func() { <-release }))
	fmt.Println(refreshes.TryGo("prices", func() {}))
	// Output:
	// <nil>
	// gmp: queue is full
}

func ExampleKeyed_GoContext() {
	e := gmp.New()
	defer e.Close()
	byFile := gmp.NewKeyed[string](e)
	ctx, cancel := context.WithCancel(context.Background())
	save := func(ctx context.Context) { fmt.Println("saving:", ctx.Err()) }
	_ = byFile.GoContext(ctx, "notes.txt", save)
	e.Wait()
	cancel()
	fmt.Println("rejected:", byFile.GoContext(ctx, "notes.txt", save))
	// Output:
	// saving: <nil>
	// rejected: context canceled
}

// The read runs after the account's earlier tasks, so it needs no lock.
func ExampleSubmitKeyed() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	byAccount := gmp.NewKeyed[string](e)
	balance := 0
	for _, amount := range []int{100, -30} {
		_ = byAccount.Go("savings", func() { balance += amount })
	}
	read := gmp.SubmitKeyed(ctx, byAccount, "savings", func(context.Context) (int, error) { return balance, nil })
	fmt.Println(read.Wait(ctx))
	// Output: 70 <nil>
}

func ExampleExecutor_Stats() {
	e := gmp.New()
	defer e.Close()
	for range 10 {
		_ = e.Go(func() {})
	}
	e.Wait()
	s := e.Stats()
	fmt.Println(s.Submitted, s.Completed, s.Queued, s.RunTime.Count)
	// Output: 10 10 0 10
}

func ExampleExecutor_Stats_expvar() {
	e := gmp.NewPool(8)
	defer e.Close()
	stats := expvar.Func(func() any { return e.Stats() }) // give this to expvar.Publish

	var scraped struct{ Limit, Queued int }
	err := json.Unmarshal([]byte(stats.String()), &scraped)
	fmt.Printf("%+v %v\n", scraped, err)
	// Output: {Limit:8 Queued:0} <nil>
}

func ExampleExecutor_InFlight() {
	pool := gmp.NewPool(4)
	defer pool.Close()
	started, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	_ = pool.Go(func() { close(started); <-release })
	<-started
	fmt.Println(pool.InFlight())
	// Output: 1
}

// Queued is cheap enough to decide, for each request, whether to shed it.
func ExampleExecutor_Queued() {
	pool := gmp.NewPool(4)
	defer pool.Close()
	pool.SetLimit(0) // a pause stands in for a busy pool
	for request := range 3 {
		if pool.Queued() >= 2 {
			fmt.Println("shed request", request)
			continue
		}
		_ = pool.Go(func() {})
	}
	// Output: shed request 2
}

func ExampleStats_String() {
	e := gmp.New(gmp.WithProcs(4))
	defer e.Close()
	s := e.Stats()
	s.Uptime = time.Second // for the same output on every run
	fmt.Println(s)
	// Output: SCHED 1000ms: procs=4 idleprocs=4 workers=0 spinning=0 idleworkers=0 runqueue=0 [0 0 0 0]
}

func ExampleStats_LogValue() {
	e := gmp.NewPool(8)
	defer e.Close()
	filterAttr := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.MessageKey || a.Key == "limit" || a.Key == "queued" {
			return a
		}
		return slog.Attr{}
	}
	log := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{ReplaceAttr: filterAttr}))
	log.Info("status", "pool", e.Stats())
	// Output: msg=status pool.limit=8 pool.queued=0
}

func ExampleHistogram_Quantile() {
	pool := gmp.NewPool(10)
	for range 10 {
		_ = pool.Go(func() { time.Sleep(5 * time.Millisecond) })
	}
	pool.Close()
	fmt.Println("median over 4 ms:", pool.Stats().RunTime.Quantile(0.5) > 4*time.Millisecond)
	// Output: median over 4 ms: true
}

func rebuildSearchIndex() { time.Sleep(20 * time.Millisecond) }

func ExampleWithSlowTaskHandler() {
	e := gmp.New(gmp.WithName("indexer"), gmp.WithSlowTaskHandler(func(t gmp.SlowTask) {
		fmt.Println(t.ExecutorName, path.Base(t.Func), path.Base(t.File))
	}))
	defer e.Close()
	_ = e.Go(rebuildSearchIndex)
	// Output: indexer gmp_test.rebuildSearchIndex example_test.go
}

func ExampleSlowTask_LogValue() {
	t := gmp.SlowTask{ExecutorName: "api", Func: "main.resize", File: "main.go", Line: 7, Elapsed: time.Second}
	fmt.Println(t.LogValue()) // as in slog.Warn("slow task", "task", t)
	// Output: [executor=api func=main.resize file=main.go line=7 elapsed=1s]
}

func ExampleWithSchedTrace() {
	r, w := io.Pipe() // a program would trace to os.Stderr
	e := gmp.New(gmp.WithProcs(2), gmp.WithSchedTrace(w, 10*time.Millisecond))
	defer e.Close()
	_ = e.Go(func() {
		defer r.Close()
		line, _ := bufio.NewReader(r).ReadString('\n')
		fields := strings.Fields(line)
		fmt.Println(fields[0], fields[2])
	})
	// Output: SCHED procs=2
}

// A CPU profile charges a task to the labels of its context.
func Example_profilerLabels() {
	e := gmp.New()
	defer e.Close()
	ctx := pprof.WithLabels(context.Background(), pprof.Labels("tenant", "t1"))
	_ = e.GoContext(ctx, func(ctx context.Context) {
		fmt.Println(pprof.Label(ctx, "tenant"))
	})
	// Output: t1 true
}

// readMatches returns the first group of each match of pattern in the file at path.
func readMatches(t *testing.T, path, pattern string) (matches []string) {
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(strings.ReplaceAll(string(text), "\r\n", "\n"), -1) {
		matches = append(matches, match[1])
	}
	return matches
}

func TestRecipesPageMatchesExamples(t *testing.T) {
	blocks := readMatches(t, "docs/recipes.md", "(?ms)^```go\n(.*?)^```$")
	recipes := readMatches(t, "example_test.go", `(?ms)^// Each function below is a code block(.*)`)
	bodies := regexp.MustCompile(`(?ms)^func [^\n]*\n(.*?)^}$`).FindAllStringSubmatch(strings.Join(recipes, ""), -1)
	if len(blocks) != len(bodies) || len(blocks) == 0 {
		t.Fatalf("the page has %d code blocks for %d recipes", len(blocks), len(bodies))
	}
	indent := regexp.MustCompile(`(?m)^\t`)
	for i, body := range bodies {
		if expected := indent.ReplaceAllString(body[1], ""); blocks[i] != expected {
			t.Errorf("code block %d of the page is\n%s\nand the recipe that runs is\n%s", i+1, blocks[i], expected)
		}
	}
}

// Each function below is a code block of docs/recipes.md, in the same order.

func Example_jobsInAndResultsOut() {
	e := gmp.New()
	defer e.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel() // It frees the sender, if the stream ends early.
	jobs := make(chan int)
	go func() {
		defer close(jobs)
		for n := range 3 {
			select {
			case jobs <- n + 1:
			case <-ctx.Done():
				return
			}
		}
	}()

	square := func(_ context.Context, n int) (int, error) { return n * n, nil }
	for result, err := range gmp.StreamChan(ctx, e, jobs, square, gmp.Unordered()) {
		fmt.Println(result, err)
	}
	// Unordered output:
	// 1 <nil>
	// 4 <nil>
	// 9 <nil>
}

func Example_pipelineWithBatching() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	parse := func(_ context.Context, s string) (int, error) { return strconv.Atoi(s) }
	store := func(_ context.Context, batch []int) (string, error) { return fmt.Sprint("stored ", batch), nil }

	batches := func(yield func([]int, error) bool) {
		var batch []int
		for n, err := range gmp.Stream(ctx, e, strings.FieldsSeq("1 2 3 4 5"), parse) {
			if err != nil {
				yield(nil, err)
				return
			}
			if batch = append(batch, n); len(batch) == 2 {
				if !yield(batch, nil) {
					return
				}
				batch = nil
			}
		}
		if len(batch) > 0 {
			yield(batch, nil)
		}
	}
	for receipt, err := range gmp.Stream2(ctx, e, batches, store, gmp.WithWindow(4)) {
		fmt.Println(receipt, err)
	}
	// Output:
	// stored [1 2] <nil>
	// stored [3 4] <nil>
	// stored [5] <nil>
}

func Example_retriesWithBackoff() {
	e := gmp.New()
	defer e.Close()
	replies := []error{errors.New("busy"), errors.New("busy"), nil}
	send := func(attempt int) error { return replies[attempt] }

	var try func(ctx context.Context, attempt int)
	try = func(ctx context.Context, attempt int) {
		err := send(attempt)
		if err != nil && attempt < 5 && ctx.Err() == nil {
			err = e.GoAfter(ctx, time.Millisecond<<attempt, func(ctx context.Context) { try(ctx, attempt+1) })
			if err == nil {
				return
			}
		}
		fmt.Println("after", attempt, "retries:", err)
	}
	_ = e.GoContext(context.Background(), func(ctx context.Context) { try(ctx, 0) })
	// Output: after 2 retries: <nil>
}

func Example_rateLimit() {
	e := gmp.New(gmp.WithSkipCanceled())
	const interval = time.Second / 200
	send := func(context.Context) { fmt.Println("sent") }

	start := time.Now()
	for i := range 3 {
		_ = e.GoAfter(context.Background(), time.Duration(i)*interval, send)
	}
	e.Close()
	fmt.Println("paced:", time.Since(start) >= 2*interval)
	// Output:
	// sent
	// sent
	// sent
	// paced: true
}

func Example_limitForEachHost() {
	e := gmp.New(gmp.WithLimit(100))
	defer e.Close()
	byHost := gmp.NewKeyed[string](e, gmp.WithKeyLimit(2))
	for _, page := range []string{"a.example/1", "a.example/2", "a.example/3", "b.example/1"} {
		host, _, _ := strings.Cut(page, "/")
		_ = byHost.Go(host, func() { fmt.Println("fetched", page) })
	}
	// Unordered output:
	// fetched a.example/1
	// fetched a.example/2
	// fetched a.example/3
	// fetched b.example/1
}

func Example_consumerThatAcksInOrder() {
	e := gmp.New()
	defer e.Close()
	ctx, abort := context.WithCancel(context.Background())
	grace, expire := context.WithTimeout(context.Background(), time.Minute)
	defer expire()
	apply := func(ctx context.Context, event string) error {
		if event == "stuck" {
			expire() // stands in for the grace period running out
			<-ctx.Done()
		}
		return ctx.Err()
	}

	context.AfterFunc(grace, func() {
		_ = e.Shutdown(grace) // drops the events that have not started
		abort()               // ends those that have
	})
	pending := make(chan *gmp.Future[any], 100) // bounds the events not yet acked
	go func() {
		byAccount := gmp.NewKeyed[int](e)
		for _, event := range []string{"open", "stuck", "close"} {
			pending <- gmp.SubmitKeyed(context.Background(), byAccount, 7, func(context.Context) (any, error) {
				return nil, apply(ctx, event)
			})
		}
		close(pending)
	}()
	offset := 0
	for f := range pending {
		if _, err := f.Wait(context.Background()); err != nil {
			fmt.Println("nack", offset, err)
		} else {
			fmt.Println("ack", offset)
		}
		offset++
	}
	// Output:
	// ack 0
	// nack 1 context canceled
	// nack 2 gmp: executor is closed
}

func Example_bufferForEachWorker() {
	e := gmp.New()
	defer e.Close()
	lines := []string{"a  b", " c d ", "e   f"}
	err := gmp.ForRange(context.Background(), e, len(lines), func(_ context.Context, lo, hi int) error {
		var buffer bytes.Buffer // one for the whole range
		for i := lo; i < hi; i++ {
			buffer.Reset()
			for word := range strings.FieldsSeq(lines[i]) {
				buffer.WriteString(word)
			}
			lines[i] = buffer.String()
		}
		return nil
	})
	fmt.Println(lines, err)
	// Output: [ab cd ef] <nil>
}

func Example_handleForEachWorker() {
	e := gmp.New()
	defer e.Close()
	handles := make(chan *gzip.Writer, 2) // stands in for the handles of a C library
	for range cap(handles) {
		handles <- gzip.NewWriter(nil)
	}
	lane := e.NewLane(gmp.WithLimit(cap(handles)))

	fmt.Println(gmp.Map(context.Background(), lane, []string{"a", "bb", "ccc"}, func(_ context.Context, s string) (int, error) {
		handle := <-handles // never waits: there is one for each slot
		defer func() { handles <- handle }()
		handle.Reset(io.Discard)
		n, err := io.WriteString(handle, s)
		return n, errors.Join(err, handle.Close())
	}))
	// Output: [1 2 3] <nil>
}

func Example_partialResultsAtADeadline() {
	e := gmp.New()
	defer e.Close()
	search := func(ctx context.Context, shard int) (string, error) {
		if shard == 1 { // this shard never answers
			<-ctx.Done()
			return "", ctx.Err()
		}
		return fmt.Sprint("hit ", shard), nil
	}

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
	defer cancel()
	hits := make([]string, 3)
	g, _ := gmp.NewGroup(context.Background(), e)
	for shard := range hits {
		g.Go(func() (err error) {
			hits[shard], err = search(ctx, shard)
			return err
		})
	}
	err := g.WaitAll()
	fmt.Printf("%q %v\n", hits, err)
	// Output: ["hit 0" "" "hit 2"] context deadline exceeded
}

func Example_hedgedRequest() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	var attemptCount atomic.Int32
	fetch := func(ctx context.Context) (string, error) {
		if attemptCount.Add(1) == 1 { // The first replica hangs.
			<-ctx.Done()
			return "", ctx.Err()
		}
		return "second replica", nil
	}
	fmt.Println(gmp.Hedge(ctx, e, 10*time.Millisecond, 2, fetch))
	// Output: second replica <nil>
}

func Example_buildGraph() {
	e := gmp.NewPool(8)
	defer e.Close()
	ctx := context.Background()
	addTarget := func(name string, deps ...gmp.Dependency) *gmp.Future[string] {
		return gmp.SubmitWithDeps(ctx, e, deps, func(context.Context) (string, error) {
			if name == "lint" {
				return "", errors.New("lint failed")
			}
			return "built " + name, nil
		})
	}
	generate := addTarget("generate")
	binary := addTarget("binary", addTarget("parser", generate), addTarget("lexer", generate))
	release := addTarget("release", binary, addTarget("lint"))
	fmt.Println(binary.Wait(ctx))
	_, err := release.Wait(ctx)
	fmt.Println(err)
	// Output:
	// built binary <nil>
	// lint failed
}

func Example_coalescingByKey() {
	e := gmp.New()
	keyed := gmp.NewKeyed[string](e, gmp.WithKeyQueueSize(1))
	started, release := make(chan struct{}, 5), make(chan struct{})
	refreshCount := 0
	refresh := func() {
		started <- struct{}{}
		<-release
		refreshCount++
	}
	for change := range 5 {
		if err := keyed.TryGo("index", refresh); err != nil && !errors.Is(err, gmp.ErrFull) {
			fmt.Println(err)
		}
		if change == 0 {
			<-started // The other changes arrive during the first refresh.
		}
	}
	close(release)
	e.Close()
	fmt.Println(refreshCount, "refreshes")
	// Output: 2 refreshes
}

func Example_costForEachTask() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	const budgetMiB = 100
	memory := semaphore.NewWeighted(budgetMiB)
	var totalMiB atomic.Int64
	for _, sizeMiB := range []int64{60, 30, 80, 250} {
		cost := min(sizeMiB, budgetMiB) // A task above the budget runs alone.
		if err := memory.Acquire(ctx, cost); err != nil {
			break
		}
		if err := e.Go(func() {
			defer memory.Release(cost)
			totalMiB.Add(sizeMiB)
		}); err != nil {
			memory.Release(cost)
		}
	}
	e.Wait()
	fmt.Println(totalMiB.Load(), "MiB")
	// Output: 420 MiB
}

func Example_progressOfALoop() {
	e := gmp.New()
	defer e.Close()
	ctx := context.Background()
	const itemCount = 1000
	var doneCount atomic.Int64
	result := make(chan error, 1)
	go func() {
		result <- gmp.For(ctx, e, itemCount, func(context.Context, int) error {
			doneCount.Add(1)
			return nil
		})
	}()
	for ticks := time.Tick(time.Second); ; {
		select {
		case <-ticks:
			fmt.Fprintf(os.Stderr, "%d of %d\r", doneCount.Load(), itemCount)
		case err := <-result:
			fmt.Println(doneCount.Load(), err)
			return
		}
	}
	// Output: 1000 <nil>
}

func Example_droppingDelayedTasks() {
	e := gmp.New(gmp.WithSkipCanceled())
	delayed, dropDelayed := context.WithCancel(context.Background())
	err := errors.Join(
		e.GoAfter(delayed, time.Hour, func(context.Context) { fmt.Println("retry") }),
		e.Go(func() { fmt.Println("flush") }),
	)
	dropDelayed()
	e.Close()
	fmt.Println(e.Stats().Dropped, "dropped", err)
	// Output:
	// flush
	// 1 dropped <nil>
}

func TestRecipeForSynctestAndGoleak(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	synctest.Test(t, func(t *testing.T) {
		e := gmp.New() // inside the bubble, so that it runs on the fake clock
		defer e.Close()
		start := time.Now()
		var waited time.Duration
		if err := e.GoAfter(t.Context(), 24*time.Hour, func(context.Context) { waited = time.Since(start) }); err != nil {
			t.Fatal(err)
		}
		e.Wait()
		if waited != 24*time.Hour {
			t.Errorf("the task ran after %v, expected a day", waited)
		}
	})
}
