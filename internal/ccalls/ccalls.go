//go:build cgo && unix

// Package ccalls gives gmp's tests calls into C, which a test file cannot make
// itself. The library does not import it.
package ccalls

/*
#include <time.h>
#include <unistd.h>

static long long now_ns(clockid_t clock) {
	struct timespec t;
	clock_gettime(clock, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void compute(clockid_t clock, long long ns) {
	for (long long end = now_ns(clock) + ns; now_ns(clock) < end;) {
	}
}

static void await_eof(int fd) {
	char byte;
	while (read(fd, &byte, 1) != 0) {
	}
}
*/
import "C"

import "time"

// Compute keeps a core busy in C for d.
func Compute(d time.Duration) { C.compute(C.CLOCK_MONOTONIC, C.longlong(d)) }

// Work computes in C until the thread has had a core for d, however long that takes.
func Work(d time.Duration) { C.compute(C.CLOCK_THREAD_CPUTIME_ID, C.longlong(d)) }

// AwaitEOF sleeps in C until the other end of the blocking pipe fd is closed.
func AwaitEOF(fd int) { C.await_eof(C.int(fd)) }
