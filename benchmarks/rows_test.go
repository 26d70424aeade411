package main

import (
	"math"
	"slices"
	"testing"

	"github.com/gmp/gmp/internal/bench"
)

// TestRows is the smoke run: one operation of every contender, on small inputs.
func TestRows(t *testing.T) {
	bench.Short = true
	rowNames := map[string]bool{}
	for _, row := range bench.NewRows(libraries) {
		if rowNames[row.Name] {
			t.Errorf("duplicate row name %s", row.Name)
		}
		rowNames[row.Name] = true
		t.Run(row.Name, func(t *testing.T) {
			startWatchdog(t)
			defer row.Start()()
			contenderNames := map[string]bool{}
			for _, contender := range row.Contenders {
				if contenderNames[contender.Name] {
					t.Errorf("duplicate contender name %s", contender.Name)
				}
				contenderNames[contender.Name] = true
				if contender.SkipReason == "" {
					assertValidMetrics(t, row, contender.Name, contender.Run(1))
				}
			}
		})
	}
	for _, headline := range bench.Headlines {
		if !rowNames[headline.RowName] {
			t.Errorf("headline %v names no row", headline)
		}
	}
}

func assertValidMetrics(t *testing.T, row *bench.Row, contenderName string, metrics bench.Metrics) {
	if len(metrics) == 0 {
		t.Errorf("%s reported no metrics", contenderName)
	}
	for name, value := range metrics {
		isKnown := name == bench.TimedOut || slices.ContainsFunc(units, func(u unit) bool { return u.name == name })
		if !isKnown || math.IsNaN(value) || math.IsInf(value, 0) {
			t.Errorf("%s reported %v %s, expected a finite value and a known unit", contenderName, value, name)
		}
	}
	for _, headline := range bench.Headlines {
		if _, found := metrics[headline.Unit]; headline.RowName == row.Name && !found {
			t.Errorf("%s did not report the headline unit %s", contenderName, headline.Unit)
		}
	}
}
