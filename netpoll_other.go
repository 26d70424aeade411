//go:build !unix

package gmp

import "time"

// A poller does nothing where the runtime cannot poll a pipe; see netpoll_unix.go.
type poller struct{}

func (*poller) poll(time.Duration) bool { return false }
func (*poller) close()                  {}

// These systems have no activityInC, which is the only use of the CPU time and of syscallPC.

func readCPUTime() time.Duration   { return 0 }
func probeSyscall(*goroutine) bool { return true }
