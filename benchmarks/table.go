package main

import (
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"text/tabwriter"

	"github.com/gmp/gmp/internal/bench"
)

var gmpContenderNames = []string{"gmp.New", "gmp.NewPool"}

// printTable writes the medians and ratios as plain text. A baseline's column has its
// medians for New and NewPool, each with the speed-up of this binary over it.
func printTable(output io.Writer, comparisons []comparison, baselinePaths []string) {
	table := tabwriter.NewWriter(output, 0, 0, 2, ' ', 0)
	defer table.Flush()
	header := []string{"row", "New", "NewPool"}
	for _, path := range baselinePaths {
		header = append(header, "vs "+filepath.Base(path))
	}
	fmt.Fprintln(table, strings.Join(append(header, "vs library", "vs hand-written", "peers"), "\t"))
	for _, c := range comparisons {
		cells := []string{c.appendCaption(c.row.Name)}
		for _, name := range gmpContenderNames {
			cells = append(cells, c.formatMedian(name))
		}
		for _, path := range baselinePaths {
			var speedUps []string
			for _, name := range gmpContenderNames {
				if baseline := formatBaselineSeries(path, name); c.hasSamples(name) && c.hasSamples(baseline) {
					speedUps = append(speedUps, fmt.Sprintf("%.2fx (%s)", c.computeRatio(name, baseline), c.formatMedian(baseline)))
				}
			}
			cells = append(cells, strings.Join(speedUps, " "))
		}
		cells = append(cells, c.compareWithBest(bench.Library).String(), c.compareWithBest(bench.HandWritten).String(), c.formatPeers())
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
}
