// Dirhash prints the SHA-256 of every regular file below a directory, as
// sha256sum does, sorted by path. Each directory and each file is a task. If standard
// error is a terminal, a run that lasts over a second shows its progress there.
//
//	go run ./examples/dirhash [DIR]
package main

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gmp/gmp"
)

func main() {
	root := "."
	if len(os.Args) > 2 {
		fmt.Fprintln(os.Stderr, "usage: dirhash [DIR]")
		os.Exit(2)
	} else if len(os.Args) == 2 {
		root = os.Args[1]
	}

	// The executor starts more tasks while some wait for the disk. The limit is
	// there only to bound the open files.
	e := gmp.New(gmp.WithLimit(64))
	group, _ := gmp.NewGroup(context.Background(), e)
	t := &tree{group: group, sums: map[string][]byte{}}
	group.Go(func() error { return t.walk(root) })
	stopProgress := func() {}
	if isTerminal(os.Stderr) {
		stopProgress = startProgress(os.Stderr, t.countFiles)
	}
	err := group.WaitAll()
	stopProgress()
	err = errors.Join(err, t.print(os.Stdout))
	e.Close()

	stats := e.Stats()
	fmt.Fprintf(os.Stderr, "%d files in %v: %d tasks, %d steals, %d retakes\n%v\n",
		len(t.sums), stats.Uptime.Round(time.Millisecond), stats.Completed, stats.Steals, stats.Retakes, stats)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

type tree struct {
	group *gmp.Group
	mu    sync.Mutex
	sums  map[string][]byte // by path
}

func (t *tree) countFiles() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.sums)
}

func (t *tree) walk(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		path := strings.TrimSuffix(dir, "/") + "/" + entry.Name()
		if entry.IsDir() {
			t.group.Go(func() error { return t.walk(path) })
		} else if entry.Type().IsRegular() {
			t.group.Go(func() error { return t.hash(path) })
		}
	}
	return err
}

var buffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

func (t *tree) hash(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	buffer := buffers.Get().(*[128 << 10]byte)
	defer buffers.Put(buffer)

	sum := sha256.New()
	// The wrapper hides File.WriteTo, which would allocate a buffer of its own.
	if _, err := io.CopyBuffer(sum, struct{ io.Reader }{file}, buffer[:]); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sums[path] = sum.Sum(nil)
	return nil
}

var escaper = strings.NewReplacer(`\`, `\\`, "\n", `\n`, "\r", `\r`)

func (t *tree) print(w io.Writer) error {
	out := bufio.NewWriter(w)
	for _, path := range slices.Sorted(maps.Keys(t.sums)) {
		name, mark := escaper.Replace(path), ""
		if name != path {
			mark = `\` // how sha256sum marks an escaped name
		}
		fmt.Fprintf(out, "%s%x  %s\n", mark, t.sums[path], name)
	}
	return out.Flush()
}
