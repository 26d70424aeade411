package bench

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gmp/gmp"
)

// A Group runs members, and waits for them and their first error.
type Group interface {
	Go(member func() error)
	Wait() error
}

// A GroupFactory is a peer in the group rows.
type GroupFactory struct {
	Name      string
	Kind      Kind
	Unlimited bool
	// Open creates whatever the groups share, and release frees it.
	Open func(ctx context.Context, shape Shape) (newGroup func() Group, release func())
}

var peerGroups = []GroupFactory{
	{"errgroup", Library, true, func(ctx context.Context, _ Shape) (func() Group, func()) { return openErrgroups(ctx, -1) }},
	{"errgroup.limit", Library, false, func(ctx context.Context, shape Shape) (func() Group, func()) {
		return openErrgroups(ctx, shape.CountWorkers())
	}},
	{"goroutines", HandWritten, true, func(ctx context.Context, _ Shape) (func() Group, func()) {
		return openPoolGroups(ctx, Pool{Submit: func(task func()) { go task() }, Close: func() {}})
	}},
	{"channel", HandWritten, false, func(ctx context.Context, shape Shape) (func() Group, func()) {
		return openPoolGroups(ctx, openChannelPool(shape.CountWorkers(), shape.ChooseQueueSize()))
	}},
}

func openErrgroups(ctx context.Context, limit int) (newGroup func() Group, release func()) {
	return func() Group {
		g, _ := errgroup.WithContext(ctx)
		g.SetLimit(limit)
		return g
	}, func() {}
}

func openPoolGroups(ctx context.Context, p Pool) (newGroup func() Group, release func()) {
	return func() Group {
		groupCtx, cancel := context.WithCancelCause(ctx)
		return &poolGroup{submit: p.Submit, ctx: groupCtx, cancel: cancel}
	}, p.Close
}

// A poolGroup is a hand-written group on a pool that outlives it.
type poolGroup struct {
	submit  func(task func())
	ctx     context.Context
	cancel  context.CancelCauseFunc
	members sync.WaitGroup
}

func (g *poolGroup) Go(member func() error) {
	g.members.Add(1)
	g.submit(func() {
		defer g.members.Done()
		if err := member(); err != nil {
			g.cancel(err)
		}
	})
}

func (g *poolGroup) Wait() error {
	g.members.Wait()
	defer g.cancel(nil)
	return context.Cause(g.ctx)
}

// A groupShape describes a group workload.
type groupShape struct {
	from     caller
	limit    int // If not 0, the maximum number of members queued or in flight.
	poolSize int // If not 0, the size of the peers that require one, when limit is 0.
}

func (s *suite) newGroupContenders(shape groupShape, run func(newGroup func() Group, opCount int) Metrics) []Contender {
	contenders := []Contender{{Name: "gmp.New", Run: func(opCount int) Metrics {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		e := gmp.New()
		defer e.Close()
		newGroup := func() Group {
			g, _ := gmp.NewGroup(ctx, e)
			if shape.limit != 0 {
				g.SetLimit(shape.limit)
			}
			return g
		}
		return shape.from.measure(e, func() Metrics { return run(newGroup, opCount) })
	}}}
	poolShape := Shape{Size: shape.poolSize}
	if shape.limit != 0 {
		poolShape = Shape{Size: shape.limit, QueueSize: new(0)}
	}
	for _, factory := range slices.Concat(peerGroups, s.libraries.Groups) {
		var skipReason string
		if factory.Unlimited && shape.limit != 0 {
			skipReason = "has no limit, which the workload requires"
		}
		contenders = append(contenders, Contender{factory.Name, factory.Kind, skipReason, func(opCount int) Metrics {
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			newGroup, release := factory.Open(ctx, poolShape)
			defer release()
			return run(newGroup, opCount)
		}})
	}
	return contenders
}

func runGroup(g Group, memberCount int, member func() error) {
	for range memberCount {
		g.Go(member)
	}
	Must(g.Wait())
}

// addGroupRow times one whole group.
func (s *suite) addGroupRow(name, description string, shape groupShape, memberCount int, size taskSize) {
	work := size.newWork()
	member := func() error { work(); return nil }
	s.addRow(name, description+shape.from.describe(), s.newGroupContenders(shape, func(newGroup func() Group, opCount int) Metrics {
		return measureRepeated(opCount, func() { runGroup(newGroup(), scaleCount(memberCount), member) })
	})...)
}

func (s *suite) addGroupRows() {
	for _, size := range taskSizes {
		for _, memberCount := range []int{10, 10_000} {
			for _, from := range callers {
				s.addGroupRow(fmt.Sprintf("Group/n=%d,from=%s,task=%v", memberCount, from, size),
					fmt.Sprintf("A group of %s", size.describeTasks(memberCount, "task")), groupShape{from: from}, memberCount, size)
			}
		}
	}
	s.addGroupRow("GroupLimit/limit=8,task=3us", "A group of 10,000 tasks of 3 µs with a limit of 8", groupShape{from: external, limit: 8}, 10_000, 3*task1us)

	shortWork := task1us.newWork()
	for _, limit := range []int{500, 50_000} {
		description := fmt.Sprintf("A task adds 150,000 members of 1 µs to its group with a limit of %s, per member", formatCount(limit))
		s.addRow(fmt.Sprintf("GroupLimit/limit=%d,task=1us", limit), description,
			s.newGroupContenders(groupShape{from: internal, limit: scaleCount(limit)}, func(newGroup func() Group, opCount int) Metrics {
				memberCount := scaleCount(150_000)
				result := measureRepeated(opCount, func() { runGroup(newGroup(), memberCount, func() error { shortWork(); return nil }) })
				result[Time] /= float64(memberCount)
				return result
			})...)
	}

	longWork := newWork(200 * time.Microsecond)
	s.addRow("GroupLimit/limit=4,task=200us", "A task passes 500 chunks of 256 KiB to a group with a limit of 4, for 200 µs each",
		s.newGroupContenders(groupShape{from: internal, limit: 4}, func(newGroup func() Group, opCount int) Metrics {
			return measureTimeAndMemory(opCount, func() {
				for range opCount {
					g := newGroup()
					for range scaleCount(500) {
						chunk := make([]byte, 256<<10)
						g.Go(func() error { longWork(); runtime.KeepAlive(chunk); return nil })
					}
					Must(g.Wait())
				}
			})
		})...)
}
