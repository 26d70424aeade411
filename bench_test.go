package gmp_test

import (
	"flag"
	"testing"

	"github.com/gmp/gmp/internal/bench"
)

var benchAllRows = flag.Bool("allrows", false, "benchmark every row instead of only the headline rows")

// The default -benchtime of 1s would take over ten minutes.
func init() {
	testing.Init()
	bench.Must(flag.Set("test.benchtime", "100ms"))
}

// Benchmark compares gmp with goroutines, a channel pool, errgroup and a semaphore.
// The workloads are in internal/bench, and the benchmarks module adds other
// libraries to them. With -short, every input is small.
func Benchmark(b *testing.B) {
	bench.Short = testing.Short()
	for _, row := range bench.NewRows(bench.Libraries{}) {
		if !row.IsHeadline() && !*benchAllRows {
			continue
		}
		b.Run(row.Name, func(b *testing.B) {
			defer row.Start()()
			for _, contender := range row.Contenders {
				if contender.SkipReason != "" {
					continue
				}
				b.Run("with="+contender.Name, func(b *testing.B) {
					b.ReportMetric(0, bench.Time) // Omits the default, which includes setup.
					for unit, value := range contender.Run(b.N) {
						b.ReportMetric(value, unit)
					}
				})
			}
		})
	}
}
