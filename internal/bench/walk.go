package bench

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"go/build"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/gmp/gmp"
)

// A spawnFunc schedules job.
type spawnFunc = func(job func() error)

// A jobRunner runs root and every job that is passed to spawn meanwhile.
type jobRunner func(root func(spawn spawnFunc) error) error

func newGroupRunner(ctx context.Context, e *gmp.Executor) jobRunner {
	return func(root func(spawnFunc) error) error {
		g, _ := gmp.NewGroup(ctx, e)
		g.Go(func() error { return root(g.Go) })
		return g.Wait()
	}
}

// runJobsOnErrgroup runs a job inline when the group is full, because waiting would deadlock.
func runJobsOnErrgroup(root func(spawnFunc) error) error {
	var g errgroup.Group
	g.SetLimit(2 * CountCores())
	g.Go(func() error {
		return root(func(job func() error) {
			if !g.TryGo(job) {
				Must(job())
			}
		})
	})
	return g.Wait()
}

// runJobsOnGoroutines starts a goroutine for each job, and bounds the open files with a semaphore.
func runJobsOnGoroutines(root func(spawnFunc) error) error {
	var wg sync.WaitGroup
	defer wg.Wait()
	slots := make(channelSemaphore, 2*CountCores())
	return root(func(job func() error) {
		wg.Go(func() {
			slots <- struct{}{}
			defer func() { <-slots }()
			Must(job())
		})
	})
}

// runJobsOnStack has a worker for each core pop jobs from one stack.
func runJobsOnStack(root func(spawnFunc) error) error {
	var mu sync.Mutex
	var jobs []func() error
	pendingCount, changed := 0, sync.NewCond(&mu)
	spawn := func(job func() error) {
		mu.Lock()
		defer mu.Unlock()
		jobs, pendingCount = append(jobs, job), pendingCount+1
		changed.Signal()
	}
	spawn(func() error { return root(spawn) })
	distributeOps(CountCores(), 0, func(int) {
		mu.Lock()
		defer mu.Unlock()
		for pendingCount > 0 {
			if len(jobs) == 0 {
				changed.Wait()
				continue
			}
			job := jobs[len(jobs)-1]
			jobs = jobs[:len(jobs)-1]
			mu.Unlock()
			Must(job())
			mu.Lock()
			pendingCount--
		}
		changed.Broadcast()
	})
	return nil
}

// A walker visits every file below Go's source directory.
type walker struct {
	hashFiles bool              // Each file is a job that hashes it. Otherwise files are only listed.
	block     func(call func()) // If set, wraps each system call.
	spawn     spawnFunc
	checksum  atomic.Uint64 // Independent of the order of the files.
}

func (w *walker) walk(runJobs jobRunner) (checksum uint64) {
	root := filepath.Join(build.Default.GOROOT, "src")
	if Short {
		root = filepath.Join(root, "container")
	}
	Must(runJobs(func(spawn spawnFunc) error {
		w.spawn = spawn
		return w.visitDirectory(root)
	}))
	return w.checksum.Load()
}

func (w *walker) runSystemCall(call func()) {
	if w.block == nil {
		call()
	} else {
		w.block(call)
	}
}

func (w *walker) visitDirectory(directory string) (err error) {
	var entries []os.DirEntry
	w.runSystemCall(func() { entries, err = os.ReadDir(directory) })
	var totalPathLength uint64
	for _, entry := range entries {
		path := directory + "/" + entry.Name()
		switch {
		case entry.IsDir():
			w.spawn(func() error { return w.visitDirectory(path) })
		case w.hashFiles && entry.Type().IsRegular():
			w.spawn(func() error { return w.hashFile(path) })
		default:
			totalPathLength += uint64(len(path))
		}
	}
	w.checksum.Add(totalPathLength)
	return err
}

type readBuffer [128 << 10]byte

var readBuffers = sync.Pool{New: func() any { return new(readBuffer) }}

func (w *walker) hashFile(path string) (err error) {
	var file *os.File
	if w.runSystemCall(func() { file, err = os.Open(path) }); err != nil {
		return err
	}
	defer file.Close()
	buffer := readBuffers.Get().(*readBuffer)
	defer readBuffers.Put(buffer)
	hash := sha256.New()
	for err == nil {
		var byteCount int
		w.runSystemCall(func() { byteCount, err = file.Read(buffer[:]) })
		hash.Write(buffer[:byteCount])
	}
	if err != io.EOF {
		return err
	}
	w.checksum.Add(binary.LittleEndian.Uint64(hash.Sum(nil)))
	return nil
}

func (s *suite) addWalkRows() {
	s.addWalkRow("Dirhash", "SHA-256 of every file in Go's source tree", true)
	s.addWalkRow("Walk", "List every file in Go's source tree", false)
}

func (s *suite) addWalkRow(name, description string, hashFiles bool) {
	var expected uint64
	walk := func(runJobs jobRunner, block func(func())) {
		if checksum := (&walker{hashFiles: hashFiles, block: block}).walk(runJobs); checksum != expected {
			panic(fmt.Sprintf("%s: checksum is %d, expected %d", name, checksum, expected))
		}
	}
	reference := external.newGmpContender(func(ctx context.Context, e *gmp.Executor) { walk(newGroupRunner(ctx, e), gmp.Block) })
	reference.Name, reference.Kind = "gmp.Block", Reference
	row := s.addRow(name, description, addPeakMemory([]Contender{
		external.newGmpContender(func(ctx context.Context, e *gmp.Executor) { walk(newGroupRunner(ctx, e), nil) }),
		reference,
		newPeerContender("stack", HandWritten, func() { walk(runJobsOnStack, nil) }),
		newPeerContender("goroutines", HandWritten, func() { walk(runJobsOnGoroutines, nil) }),
		newPeerContender("errgroup", Library, func() { walk(runJobsOnErrgroup, nil) }),
	})...)
	// This walk also loads the files into the page cache.
	row.prepareInput = func() { expected = (&walker{hashFiles: hashFiles}).walk(runJobsOnStack) }
}
