//go:build unix

package bench

import (
	"syscall"
	"time"
)

func init() {
	readCPUTime = func() time.Duration {
		var usage syscall.Rusage
		Must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
}
