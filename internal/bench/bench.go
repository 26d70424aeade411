// Package bench defines the benchmark workloads, and the contenders that need only
// the standard library and x/sync. The root's bench_test.go runs them under go test.
// The benchmarks module adds other libraries, and generates the results pages.
//
// To add a family of workloads, write a method of suite that calls addRow, and
// call it from NewRows. If other libraries can run it, add a field to Libraries.
package bench

import (
	"runtime"
	"time"
)

// Short shrinks every input, for smoke runs. Set it before calling NewRows.
var Short bool

// A Kind determines a contender's part in the ratios.
type Kind int

const (
	Gmp         Kind = iota // The subject of both ratios.
	Library                 // Another library, x/sync included.
	HandWritten             // Code that uses only the standard library.
	Reference               // Reported, but excluded from the ratios.
)

// A Contender is one implementation of a row's workload.
type Contender struct {
	Name string
	Kind Kind
	// SkipReason, if set, explains why the contender does not run the workload.
	SkipReason string
	// Run performs opCount operations, and returns the mean metrics of one.
	Run func(opCount int) Metrics
}

// Sample increases the operation count until one run takes about duration, and
// returns that run's metrics. An operation that takes as long runs only once.
func (c Contender) Sample(duration time.Duration) Metrics {
	for opCount := 1; ; {
		start := time.Now()
		metrics := c.Run(opCount)
		elapsed := max(time.Since(start), 1)
		if elapsed >= duration*3/4 {
			return metrics
		}
		growth := min(float64(duration)/float64(elapsed), 100)
		opCount = max(int(float64(opCount)*growth), opCount+1)
		runtime.GC()
	}
}

// A Row is one workload and its contenders.
type Row struct {
	Name, Description string
	Contenders        []Contender

	prepareInput    func()               // Optional. Keeps NewRows free of large allocations.
	startBackground func() (stop func()) // Optional. Runs beside every contender.
}

// Start prepares the row's input and starts its background load. Contenders must
// run between Start and stop.
//
// The load always includes a 10 ms ticker, as in any server, because a pending
// timer changes how the runtime parks and wakes threads.
func (r *Row) Start() (stop func()) {
	if r.prepareInput != nil {
		r.prepareInput()
	}
	stopBackground := func() {}
	if r.startBackground != nil {
		stopBackground = r.startBackground()
	}
	done := make(chan struct{})
	go func() {
		for ticks := time.Tick(10 * time.Millisecond); ; {
			select {
			case <-ticks:
			case <-done:
				return
			}
		}
	}()
	return func() {
		stopBackground()
		close(done)
	}
}

// Libraries holds the contenders that other modules provide, by family.
type Libraries struct {
	Pools   []PoolFactory
	Groups  []GroupFactory
	Forks   []ForkLibrary
	Loops   []LoopLibrary
	Streams []StreamLibrary
	Lanes   []PartitionedFactory
	Keyed   []PartitionedFactory
}

// A suite accumulates rows.
type suite struct {
	libraries Libraries
	rows      []*Row
}

func (s *suite) addRow(name, description string, contenders ...Contender) *Row {
	row := &Row{Name: name, Description: description, Contenders: contenders}
	s.rows = append(s.rows, row)
	return row
}

// NewRows returns every row, with the built-in contenders and those of libraries.
func NewRows(libraries Libraries) []*Row {
	s := &suite{libraries: libraries}
	s.addSubmissionRows()
	s.addSleepRows()
	s.addOverheadRows()
	s.addRoundTripRows()
	s.addLatencyRows()
	s.addDoRows()
	s.addFutureRows()
	s.addGraphRows()
	s.addHedgeRows()
	s.addGroupRows()
	s.addJoinRows()
	s.addLoopRows()
	s.addStreamRows()
	s.addLaneRows()
	s.addKeyedRows()
	s.addUnsizedWaitRows()
	s.addUnsizedMemoryRows()
	s.addUnsizedContentionRows()
	s.addWalkRows()
	s.addImageRows()
	s.addPipelineRows()
	s.addHTTPRows()
	return s.rows
}

// Must panics, on any goroutine, if err is not nil.
func Must(err error) {
	if err != nil {
		panic(err)
	}
}

// CountCores returns GOMAXPROCS.
func CountCores() int { return runtime.GOMAXPROCS(0) }

// scaleCount returns count, or a hundredth of it if Short is set.
func scaleCount(count int) int {
	if Short {
		return max(count/100, 2)
	}
	return count
}

// scaleDuration returns duration, or a twentieth of it if Short is set.
func scaleDuration(duration time.Duration) time.Duration {
	if Short {
		return duration / 20
	}
	return duration
}
