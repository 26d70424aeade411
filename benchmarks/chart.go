package main

import (
	"cmp"
	"fmt"
	"html"
	"math"
	"slices"
	"strings"

	"github.com/gmp/gmp/internal/bench"
)

const worstLossCount = 5

// A bar compares gmp with the best peer of any kind.
type bar struct {
	label string
	ratio ratio
}

// newBars returns a bar for each comparison that has a peer, highest ratio first.
func newBars(comparisons []comparison) (bars []bar) {
	for _, c := range comparisons {
		if r := c.compareWithBest(bench.Library, bench.HandWritten); r.peer != "" {
			bars = append(bars, bar{c.appendCaption(c.row.Name), r})
		}
	}
	slices.SortStableFunc(bars, func(a, b bar) int { return cmp.Compare(b.ratio.value, a.ratio.value) })
	return bars
}

// selectWorstLosses returns the lowest ratios below 1 among all comparisons.
func selectWorstLosses(comparisons []comparison) []bar {
	losses := slices.DeleteFunc(newBars(comparisons), func(b bar) bool { return b.ratio.value >= 1 })
	return losses[max(len(losses)-worstLossCount, 0):]
}

// drawChart returns an SVG of the headline rows and the worst losses, on a logarithmic scale.
func drawChart(comparisons []comparison) string {
	const width, top, rowHeight, originX, pixelsPerDoubling = 920, 56, 22, 540, 44
	computeX := func(value float64) float64 { return originX + pixelsPerDoubling*min(max(math.Log2(value), -4.3), 5.3) }

	var body strings.Builder
	y := top
	drawSection := func(title string, bars []bar) {
		fmt.Fprintf(&body, `<text x="12" y="%d" font-weight="bold">%s</text>`+"\n", y+16, title)
		y += rowHeight
		for _, b := range bars {
			color, x := "#59636e", computeX(b.ratio.value)
			if b.ratio.value > 1+levelTolerance {
				color = "#0969da"
			} else if b.ratio.value < 1-levelTolerance {
				color = "#bc4c00"
			}
			fmt.Fprintf(&body, `<text x="12" y="%d">%s</text><rect x="%.1f" y="%d" width="%.1f" height="15" fill="%s"/><text x="%.0f" y="%d">%s</text>`+"\n",
				y+16, html.EscapeString(b.label), min(x, originX), y+4, max(math.Abs(x-originX), 1), color, max(x, originX)+6, y+16, html.EscapeString(b.ratio.String()))
			y += rowHeight
		}
	}
	drawSection("Headline rows", newBars(selectHeadlines(comparisons)))
	drawSection("The worst losses among all rows", selectWorstLosses(comparisons))

	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="12" y="24" font-size="15" font-weight="bold">gmp against the best peer, library or hand-written (right of 1x is better)</text>
`, width, y+12)
	for value := 0.0625; value <= 32; value *= 2 {
		fmt.Fprintf(&svg, `<path d="M%.0f %dV%d" stroke="#d8dee4"/><text x="%.0f" y="%d" text-anchor="middle" fill="#59636e">%.2gx</text>`+"\n",
			computeX(value), top, y, computeX(value), top-6, value)
	}
	return svg.String() + body.String() + "</svg>\n"
}
