package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gmp/gmp/internal/bench"
)

// A unit describes how to compare and format one metric.
type unit struct {
	name, caption  string
	symbol         string // Follows a value. It is empty for a time, which is scaled.
	higherIsBetter bool
	isCost         bool    // Any pool can reduce it by running slowly.
	noiseFloor     float64 // Smaller values count as this in a ratio.
}

var units = []unit{
	{name: bench.Time},
	{name: bench.CPUTime, caption: "CPU time"},
	{name: bench.FirstBurstTime, caption: "first burst"},
	{name: bench.LaterBurstTime, caption: "later bursts"},
	{name: bench.WaitTime},
	{name: bench.P50, caption: "median"},
	{name: bench.P90, caption: "p90"},
	{name: bench.P99, caption: "p99"},
	{name: bench.TaskRate, caption: "rate", symbol: "/s", higherIsBetter: true, noiseFloor: 1},
	{name: bench.ReplyRate, caption: "replies in time", symbol: "/s", higherIsBetter: true, noiseFloor: 1},
	{name: bench.CapacityShare, caption: "replies in time", symbol: "%", higherIsBetter: true, noiseFloor: 1},
	{name: bench.QuietTenantP99, caption: "quiet tenant's p99"},
	{name: bench.HealthCheckP99, caption: "health check's p99"},
	{name: bench.ShareError, caption: "error", symbol: "%", noiseFloor: 1},
	{name: bench.PeakTasks, caption: "peak concurrency", symbol: " tasks", isCost: true, noiseFloor: 1},
	// The collector does not run below 4 MiB, so that much may be garbage.
	{name: bench.PeakMemory, caption: "peak memory", symbol: " MiB", isCost: true, noiseFloor: 4},
}

// maxSlowdownForCost is how many times the fastest peer's time a peer may take and
// still be compared on a cost.
const maxSlowdownForCost = 1.25

// A comparison is one metric of one row, for every contender that has samples.
type comparison struct {
	row    *bench.Row
	unit   unit
	series map[string]series // By contender name, baselines included.
}

// compareRows returns a comparison for each metric that has samples.
func compareRows(rows []*bench.Row, store *sampleStore) (comparisons []comparison) {
	for _, row := range rows {
		for _, u := range units {
			c := comparison{row, u, store.Rows[row.Name]}
			if slices.ContainsFunc(row.Contenders, func(contender bench.Contender) bool { return c.hasSamples(contender.Name) }) {
				comparisons = append(comparisons, c)
			}
		}
	}
	return comparisons
}

func (c comparison) hasSamples(name string) bool { return len(c.series[name][c.unit.name]) > 0 }

func (c comparison) computeMedian(name string) float64 {
	return computeMedian(c.series[name][c.unit.name])
}

// computeRatio returns how many times better contender a is than contender b.
func (c comparison) computeRatio(a, b string) float64 {
	if c.unit.higherIsBetter {
		a, b = b, a
	}
	floor := cmp.Or(c.unit.noiseFloor, 0.01)
	return max(c.computeMedian(b), floor) / max(c.computeMedian(a), floor)
}

// rankContenders returns the contenders of the given kinds that have samples, best first.
func (c comparison) rankContenders(kinds ...bench.Kind) (names []string) {
	for _, contender := range c.row.Contenders {
		if slices.Contains(kinds, contender.Kind) && contender.SkipReason == "" && c.hasSamples(contender.Name) {
			names = append(names, contender.Name)
		}
	}
	slices.SortStableFunc(names, func(a, b string) int { return cmp.Compare(1, c.computeRatio(a, b)) })
	return names
}

// findSubject returns the worse of gmp's contenders, or "" if neither has samples.
func (c comparison) findSubject() string {
	if names := c.rankContenders(bench.Gmp); len(names) > 0 {
		return names[len(names)-1]
	}
	return ""
}

// A ratio compares gmp with one peer. Above 1, gmp is better.
type ratio struct {
	value float64
	peer  string
}

// String returns "" for the zero ratio, which means that there is no peer.
func (r ratio) String() string {
	switch {
	case r.peer == "":
		return ""
	case r.value < 0.001:
		return "under 0.001x " + r.peer
	case r.value < 0.1:
		return fmt.Sprintf("%.2gx %s", r.value, r.peer)
	}
	return fmt.Sprintf("%.2fx %s", r.value, r.peer)
}

// compareWithBest compares gmp with the best peer of the given kinds.
func (c comparison) compareWithBest(kinds ...bench.Kind) ratio {
	subject, peers := c.findSubject(), c.rankContenders(kinds...)
	times := comparison{c.row, unit{name: bench.Time}, c.series}
	if fastest := times.rankContenders(kinds...); c.unit.isCost && len(fastest) > 0 {
		peers = slices.DeleteFunc(peers, func(name string) bool { return times.computeRatio(fastest[0], name) > maxSlowdownForCost })
	}
	if subject == "" || len(peers) == 0 {
		return ratio{}
	}
	return ratio{c.computeRatio(subject, peers[0]), peers[0]}
}

// appendCaption adds the metric's caption, if it has one, to a row's name or description.
func (c comparison) appendCaption(text string) string {
	if c.unit.caption == "" {
		return text
	}
	return text + " (" + c.unit.caption + ")"
}

// formatMedian returns "" if the contender has no samples.
func (c comparison) formatMedian(name string) string {
	if !c.hasSamples(name) {
		return ""
	}
	value, symbol := c.computeMedian(name), c.unit.symbol
	if symbol == "" {
		scales := []string{" ns", " µs", " ms", " s"}
		for ; value >= 999.5 && len(scales) > 1; scales = scales[1:] {
			value /= 1000
		}
		symbol = scales[0]
	}
	if len(c.series[name][bench.TimedOut]) > 0 {
		symbol += " (timed out)"
	}
	if value >= 100 {
		return fmt.Sprintf("%.0f%s", value, symbol)
	}
	return fmt.Sprintf("%.3g%s", value, symbol)
}

// formatPeers lists every contender other than gmp, best first. References are in parentheses.
func (c comparison) formatPeers() string {
	var cells []string
	for _, name := range c.rankContenders(bench.Library, bench.HandWritten) {
		cells = append(cells, name+" "+c.formatMedian(name))
	}
	for _, name := range c.rankContenders(bench.Reference) {
		cells = append(cells, "("+name+" "+c.formatMedian(name)+")")
	}
	return strings.Join(cells, ", ")
}
