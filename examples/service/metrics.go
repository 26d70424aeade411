package main

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gmp/gmp"
)

// A collector exports the statistics of lanes, labeled with their names.
type collector []*gmp.Executor

// bucketStride keeps 15 of the 59 cumulative buckets: each bound is 4 times the previous one.
const bucketStride = 4

func (c collector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, e := range c {
		s := e.Stats()
		desc := func(name, help string) *prometheus.Desc {
			return prometheus.NewDesc("gmp_"+name, help, nil, prometheus.Labels{"lane": s.Name})
		}
		gauge := func(name, help string, n int) {
			out <- prometheus.MustNewConstMetric(desc(name, help), prometheus.GaugeValue, float64(n))
		}
		counter := func(name, help string, n uint64) {
			out <- prometheus.MustNewConstMetric(desc(name, help), prometheus.CounterValue, float64(n))
		}
		histogram := func(name, help string, h gmp.Histogram) {
			buckets := map[float64]uint64{}
			for i := len(h.Buckets) - 1; i >= 0; i -= bucketStride {
				buckets[h.Buckets[i].UpperBound.Seconds()] = h.Buckets[i].Count
			}
			out <- prometheus.MustNewConstHistogram(desc(name, help), h.Count, h.SumSeconds, buckets)
		}

		gauge("limit", "Tasks that may be in flight.", s.Limit)
		gauge("running", "Tasks in flight with a proc.", s.Running)
		gauge("blocked", "Tasks in flight without a proc.", s.Blocked)
		gauge("queued", "Tasks that cannot start yet.", s.Queued)
		gauge("lent_procs", "Tasks that run without a proc. Every lane shows the same figure.", s.Lent)
		counter("submitted_total", "Tasks accepted.", s.Submitted)
		counter("completed_total", "Tasks that have ended.", s.Completed)
		counter("dropped_total", "Tasks accepted but never started.", s.Dropped)
		counter("rejected_total", "Tasks rejected.", s.Rejected)
		counter("failed_total", "Tasks that returned an error or panicked.", s.Failed)
		counter("panicked_total", "Tasks that panicked.", s.Panicked)
		counter("slow_tasks_total", "Tasks that overran the time slice.", s.SlowTasks)
		histogram("queue_seconds", "Time from acceptance to start, sampled.", s.QueueTime)
		histogram("run_seconds", "Time from start to end, sampled.", s.RunTime)
	}
}
