//go:build unix

package gmp

import (
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// pollInterval is the minimum time between two forced polls by one executor.
const pollInterval = 180 * time.Microsecond

// A poller forces a network poll. runtime.Gosched lets timers run, but the runtime polls
// sockets only when a core has nothing runnable, or every 10 ms. So a worker parks on a
// pipe that is already readable, and only a poll makes it runnable again.
type poller struct {
	mu             sync.Mutex // Guards the rest. The parked worker holds it.
	polledAt       time.Duration
	load           loadReader
	reader, writer *os.File
}

// poll reports false if the caller has not yielded.
func (p *poller) poll(now time.Duration) bool {
	if !p.mu.TryLock() {
		return false
	}
	defer p.mu.Unlock()
	if now-p.polledAt < pollInterval {
		return false
	}
	p.polledAt = now
	// An idle core polls anyway, and waking its thread would leave none waiting for the next timer.
	load := p.load.readGoroutineCounts()
	return load.runningCount >= load.coreCount && p.parkOnPipe() == nil
}

func (p *poller) parkOnPipe() (err error) {
	if p.reader == nil {
		p.reader, p.writer, err = os.Pipe()
		if err != nil {
			return err
		}
	}
	connection, err := p.reader.SyscallConn()
	if err != nil {
		return err
	}
	var token [1]byte
	isWritten := false
	// If the function returns false, Read calls it again once a poll has reported the pipe.
	return connection.Read(func(fd uintptr) (isDone bool) {
		if isWritten {
			_, _ = syscall.Read(int(fd), token[:]) // If this fails, the next call reads the byte.
			return true
		}
		_, err := p.writer.Write(token[:])
		isWritten = true
		return err != nil
	})
}

// close releases the pipe, unless a worker is parked on it. A later poll creates another.
func (p *poller) close() {
	if !p.mu.TryLock() {
		return
	}
	defer p.mu.Unlock()
	if p.reader != nil {
		_, _ = p.reader.Close(), p.writer.Close() // The pipe holds no data that matters.
		p.reader, p.writer = nil, nil
	}
}

// readCPUTime returns the CPU time of all the process's threads.
func readCPUTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only on an invalid argument.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// probeSyscall checks that syscallPC is a code address after g, the caller, has made a system call.
//
//go:norace
func probeSyscall(g *goroutine) bool {
	_, _ = syscall.Read(-1, nil)
	return runtime.FuncForPC(g.syscallPC) != nil
}
