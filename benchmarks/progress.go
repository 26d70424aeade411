package main

import (
	"fmt"
	"os"
	"time"
)

// A progressDisplay writes a line to standard error after each round. On a terminal
// it also shows the current row.
type progressDisplay struct {
	roundCount, rowCount int
	startedCount         int // Rows started, over all rounds.
	start                time.Time
	isTerminal           bool
}

func newProgressDisplay(roundCount, rowCount int) *progressDisplay {
	info, err := os.Stderr.Stat()
	return &progressDisplay{roundCount: roundCount, rowCount: rowCount, start: time.Now(), isTerminal: err == nil && info.Mode()&os.ModeCharDevice != 0}
}

func (p *progressDisplay) startRow(name string) {
	if p.isTerminal {
		p.clearLine()
		fmt.Fprintf(os.Stderr, "round %d/%d, row %d/%d: %s", p.startedCount/p.rowCount+1, p.roundCount, p.startedCount%p.rowCount+1, p.rowCount, name)
	}
	p.startedCount++
}

func (p *progressDisplay) finishRound() {
	p.clearLine()
	finishedCount, elapsed := p.startedCount/p.rowCount, time.Since(p.start)
	remaining := elapsed / time.Duration(finishedCount) * time.Duration(p.roundCount-finishedCount)
	fmt.Fprintf(os.Stderr, "round %d/%d done: %v elapsed, about %v remaining\n", finishedCount, p.roundCount, elapsed.Round(time.Second), remaining.Round(time.Second))
}

func (p *progressDisplay) clearLine() {
	if p.isTerminal {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
