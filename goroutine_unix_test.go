//go:build unix

package gmp

import (
	"syscall"
	"testing"
)

func TestReadActivityInSystemCall(t *testing.T) {
	skipUnlessPeeking(t)
	var pipe [2]int
	if err := syscall.Pipe(pipe[:]); err != nil {
		t.Fatal(err)
	}
	defer syscall.Close(pipe[0])
	assertActivity(t, "read", activitySyscall, func() {
		for err := error(syscall.EINTR); err == syscall.EINTR; {
			_, err = syscall.Read(pipe[0], make([]byte, 1))
		}
	}, func() { syscall.Close(pipe[1]) })
}
