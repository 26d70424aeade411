package main

import (
	"context"
	"errors"
	"iter"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gmp/gmp"
)

const hangTimeout = 2 * time.Minute

var errFirst, errSecond = errors.New("first"), errors.New("second")

// startWatchdog crashes the test binary with every goroutine's stack if t runs for longer than hangTimeout.
func startWatchdog(t *testing.T) {
	timer := time.AfterFunc(hangTimeout, func() {
		debug.SetTraceback("all")
		panic(t.Name() + " timed out")
	})
	t.Cleanup(func() { timer.Stop() })
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	assertErrorIs(t, err, nil)
}

func assertErrorIs(t *testing.T, actual, expected error) {
	t.Helper()
	if !errors.Is(actual, expected) {
		t.Errorf("got error %v, expected %v", actual, expected)
	}
}

func assertEqual[T comparable](t *testing.T, name string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Errorf("%s: got %v, expected %v", name, actual, expected)
	}
}

func assertSequence(t *testing.T, actual []int, length int) {
	t.Helper()
	if !slices.Equal(actual, slices.Collect(newSequence(length))) {
		t.Errorf("got %v, expected 0 to %d in order", actual, length-1)
	}
}

// newForbiddenTask returns a task that must be rejected or dropped.
func newForbiddenTask(t *testing.T) func() {
	return func() { t.Error("a rejected or dropped task ran") }
}

// newBarrier returns a function that blocks until callerCount callers have called it.
func newBarrier(callerCount int) func() {
	var wg sync.WaitGroup
	wg.Add(callerCount)
	return func() { wg.Done(); wg.Wait() }
}

// newSequence yields 0 to length-1.
func newSequence(length int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range length {
			if !yield(i) {
				return
			}
		}
	}
}

// newSequenceChannel returns a closed channel that holds 0 to length-1.
func newSequenceChannel(length int) <-chan int {
	items := make(chan int, length)
	defer close(items)
	for i := range length {
		items <- i
	}
	return items
}

func echoItem(_ context.Context, item int) (int, error) { return item, nil }

// drainStream collects the results, and the error if it is yielded last.
func drainStream(stream iter.Seq2[int, error]) (results []int, err error) {
	for result, itemErr := range stream {
		if err = itemErr; err == nil {
			results = append(results, result)
		}
	}
	return results, err
}

// A runLog counts the runs of each task, by index.
type runLog []int

func (l runLog) newTask(index int) func() { return func() { l[index]++ } }

func (l runLog) assertEachOnce(t *testing.T) {
	t.Helper()
	for i, runCount := range l {
		if runCount != 1 {
			t.Errorf("task %d ran %d times, expected 1", i, runCount)
		}
	}
}

// newLimitCheck returns a function that fails t if more than limit calls of it overlap.
func newLimitCheck(t *testing.T, limit int64) func() {
	var activeCount atomic.Int64
	return func() {
		if count := activeCount.Add(1); count > limit {
			t.Errorf("%d tasks ran concurrently, expected at most %d", count, limit)
		}
		gmp.Block(runtime.Gosched)
		activeCount.Add(-1)
	}
}
