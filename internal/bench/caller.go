package bench

import (
	"context"

	"github.com/gmp/gmp"
)

// A caller is the goroutine that calls gmp. A peer's caller is always an ordinary
// goroutine, because a nested wait can deadlock the peers that have a limit.
type caller string

const (
	external caller = "external"
	internal caller = "task"
)

var callers = []caller{external, internal}

// describe returns the suffix for row descriptions.
func (c caller) describe() string {
	if c == internal {
		return ", called from a task"
	}
	return ""
}

// measure calls run on the current goroutine, or in a task of e. For a peer, e is nil.
func (c caller) measure(e *gmp.Executor, run func() Metrics) (result Metrics) {
	if c == external || e == nil {
		return run()
	}
	Must(e.Go(func() { result = run() }))
	e.Wait()
	return result
}

// newGmpContender times op on gmp.New, with a cancelable context like a server's.
func (c caller) newGmpContender(op func(context.Context, *gmp.Executor), options ...gmp.Option) Contender {
	return Contender{Name: "gmp.New", Kind: Gmp, Run: func(opCount int) Metrics {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		e := gmp.New(options...)
		defer e.Close()
		return c.measure(e, func() Metrics { return measureRepeated(opCount, func() { op(ctx, e) }) })
	}}
}

// newPeerContender times op.
func newPeerContender(name string, kind Kind, op func()) Contender {
	return Contender{Name: name, Kind: kind, Run: func(opCount int) Metrics { return measureRepeated(opCount, op) }}
}

// forEachSize calls addRow for both callers at smallSize, and for an external
// caller at largeSize, where the caller makes no difference.
func forEachSize(smallSize, largeSize int, addRow func(size int, from caller)) {
	addRow(smallSize, external)
	addRow(smallSize, internal)
	addRow(largeSize, external)
}
