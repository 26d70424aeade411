//go:build cgo && unix

package gmp_test

import (
	"testing"
	"time"

	"github.com/gmp/gmp"
	"github.com/gmp/gmp/internal/ccalls"
)

func TestTasksThatComputeInCStayWithinTwiceProcs(t *testing.T) {
	skipWithoutGoroutineStatus(t)
	failOnHang(t)
	e := gmp.New(gmp.WithProcs(2))
	var computing computeGauge
	goTimes(t, e, 12, func() { computing.during(func() { ccalls.Compute(30 * time.Millisecond) }) })
	e.Close()
	computing.assertAtMost(t, 4)
}

func TestTasksThatSleepInCDoNotHangAnIdleProcess(t *testing.T) {
	failOnHang(t)
	e := gmp.New(gmp.WithProcs(1))
	reader, unblock := newPipe(t)
	fd := int(reader.Fd())
	goTimes(t, e, 3, func() { ccalls.AwaitEOF(fd) })
	must(t, e.Go(unblock))
	e.Close()
	assertTaskTotals(t, e, 4, 0)
}
