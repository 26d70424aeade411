package main

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

const progressDelay, progressInterval = time.Second, 200 * time.Millisecond

// isTerminal reports whether file is a character device, which excludes pipes and regular files.
func isTerminal(file *os.File) bool {
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

// startProgress rewrites one line of terminal, beginning after progressDelay. stop erases the line.
func startProgress(terminal io.Writer, countFiles func() int) (stop func()) {
	done := make(chan struct{})
	var reporter sync.WaitGroup
	reporter.Go(func() {
		width := 0
		for delay := progressDelay; ; delay = progressInterval {
			select {
			case <-time.After(delay):
				line := fmt.Sprintf("%d files hashed", countFiles())
				width = len(line)
				fmt.Fprint(terminal, "\r", line)
			case <-done:
				if width > 0 {
					fmt.Fprintf(terminal, "\r%*s\r", width, "")
				}
				return
			}
		}
	})
	return func() { close(done); reporter.Wait() }
}
