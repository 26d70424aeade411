package gmp

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// A faultyTask panics in the scheduling loop, outside any user code.
type faultyTask struct{ contextTask }

func (*faultyTask) getHeader() *header { panic("injected scheduler fault") }

func TestSchedulerPanicCrashesProcess(t *testing.T) {
	const variable = "GMP_TEST_SCHEDULER_FAULT"
	if os.Getenv(variable) != "" {
		e := New(WithProcs(1), WithPanicHandler(func(*PanicError) { os.Exit(0) }))
		_ = e.Go(func() {
			w := getCurrentWorker()
			w.next, w.countdown = new(faultyTask), 1
		})
		e.Close()
		return
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	command := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
	command.Env = append(os.Environ(), variable+"=1", "GOTRACEBACK=single")
	output, err := command.CombinedOutput()
	if _, hasExited := errors.AsType[*exec.ExitError](err); err != nil && !hasExited {
		t.Skipf("cannot start the test binary, as under an emulator: %v", err)
	}
	if command.ProcessState.ExitCode() != 2 || !strings.Contains(string(output), "panic: injected scheduler fault") {
		t.Errorf("the process ended with %v, expected a panic with exit status 2. Output:\n%s", err, output)
	}
}

func TestOverflowMovesNewestHalfOfRing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // The monitor, which also flushes rings, cannot tick.
		e := NewPool(1)
		defer e.Close()
		tasks := make([]task, ringCells+1)
		for i := range tasks {
			tasks[i] = new(numberedTask)
		}
		var inRing, spilled []task
		err := e.Go(func() {
			w := getCurrentWorker()
			for _, next := range tasks {
				w.pushLocal(next)
			}
			e.sched.mu.Lock() // The tasks were never accepted, so they must not run.
			defer e.sched.mu.Unlock()
			for w.ring.len() > 0 {
				inRing = append(inRing, w.ring.popOldest())
			}
			for e.spilled.length > 0 {
				next, _ := e.popGlobal(false)
				spilled = append(spilled, next)
			}
			e.update()
		})
		if err != nil {
			t.Fatal(err)
		}
		synctest.Wait()
		if kept := ringCells - ringSize/2; !slices.Equal(inRing, tasks[:kept]) || !slices.Equal(spilled, tasks[kept:]) {
			t.Errorf("%d tasks stayed and %d moved, expected the oldest %d to stay and the rest to move in order", len(inRing), len(spilled), kept)
		}
	})
}
