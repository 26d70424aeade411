package main

import (
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestProgress(t *testing.T) {
	for duration, expected := range map[time.Duration]string{
		999 * time.Millisecond:  "",
		1300 * time.Millisecond: "\r5 files hashed\r10 files hashed\r               \r",
	} {
		synctest.Test(t, func(t *testing.T) {
			var terminal strings.Builder
			fileCount := 0
			stop := startProgress(&terminal, func() int { fileCount += 5; return fileCount })
			time.Sleep(duration)
			stop()
			if actual := terminal.String(); actual != expected {
				t.Errorf("after %v: got %q, expected %q", duration, actual, expected)
			}
		})
	}
}

func TestPipeIsNotTerminal(t *testing.T) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	defer writer.Close()
	if isTerminal(writer) {
		t.Error("isTerminal returned true for a pipe")
	}
}
