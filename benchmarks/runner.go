package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime/pprof"
	"slices"
	"syscall"
	"time"

	"github.com/gmp/gmp/internal/bench"
)

// A job samples one contender of one row, in this binary or in a baseline.
type job struct {
	binaryPath, rowName, contenderName string
	seriesName                         string // The key in sampleStore.
}

func formatBaselineSeries(binaryPath, contenderName string) string {
	return filepath.Base(binaryPath) + ":" + contenderName
}

func listJobs(c *config, binaryPath string, row *bench.Row) (jobs []job) {
	for _, contender := range row.Contenders {
		if contender.SkipReason != "" || !c.contenderPattern.MatchString(contender.Name) {
			continue
		}
		jobs = append(jobs, job{binaryPath, row.Name, contender.Name, contender.Name})
		if contender.Kind == bench.Gmp {
			for _, path := range c.baselinePaths {
				jobs = append(jobs, job{path, row.Name, contender.Name, formatBaselineSeries(path, contender.Name)})
			}
		}
	}
	return jobs
}

// runRounds adds c.roundCount samples of each selected contender to store. A row's
// contenders run consecutively, in random order. A job that fails is not repeated.
func runRounds(c *config, rows []*bench.Row, store *sampleStore) error {
	binaryPath, err := os.Executable()
	if err != nil {
		return err
	}
	failedJobs := map[job]bool{}
	progress := newProgressDisplay(c.roundCount, len(rows))
	for round := range c.roundCount {
		for _, row := range rows {
			progress.startRow(row.Name)
			jobs := slices.DeleteFunc(listJobs(c, binaryPath, row), func(j job) bool { return failedJobs[j] })
			rand.Shuffle(len(jobs), reflect.Swapper(jobs))
			for _, j := range jobs {
				if round == 0 && !c.appendSamples {
					delete(store.Rows[row.Name], j.seriesName)
				}
				metrics, err := j.run(c.sampleDuration)
				if err != nil {
					progress.clearLine()
					log.Printf("%s with %s: %v", row.Name, j.seriesName, err)
					failedJobs[j] = true
					continue
				}
				store.add(row.Name, j.seriesName, metrics)
			}
		}
		progress.finishRound()
		store.Environment = describeEnvironment(c.sampleDuration)
		if err := store.save(c.samplesPath); err != nil {
			return err
		}
	}
	if len(failedJobs) > 0 {
		return fmt.Errorf("%d contenders failed", len(failedJobs))
	}
	return nil
}

// run takes the sample in a new process, so that it inherits no goroutines, threads
// or heap. A process that hangs receives SIGQUIT, which prints its goroutines.
func (j job) run(duration time.Duration) (metrics bench.Metrics, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second+10*duration)
	defer cancel()
	cmd := exec.CommandContext(ctx, j.binaryPath, "-sample", j.rowName, "-with", j.contenderName, "-time", duration.String(),
		fmt.Sprint("-short=", bench.Short), fmt.Sprint("-calibration=", bench.IterationsPerMillisecond))
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGQUIT) }
	cmd.WaitDelay = 5 * time.Second
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%w\n%.6000s", errors.Join(ctx.Err(), err), &stderr)
	}
	err = json.Unmarshal(output, &metrics)
	return metrics, err
}

// printSample is the child process of job.run.
func printSample(c *config, rows []*bench.Row) error {
	rowIndex := slices.IndexFunc(rows, func(row *bench.Row) bool { return row.Name == c.rowName })
	if rowIndex < 0 {
		return fmt.Errorf("-sample %q is not a row; -list prints the names", c.rowName)
	}
	row := rows[rowIndex]
	index := slices.IndexFunc(row.Contenders, func(contender bench.Contender) bool {
		return contender.Name == c.contenderName && contender.SkipReason == ""
	})
	if index < 0 {
		return fmt.Errorf("-with %q does not run %s", c.contenderName, row.Name)
	}
	row.Start() // The background load stops with the process.
	if c.cpuProfilePath != "" {
		file, err := os.Create(c.cpuProfilePath)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	return json.NewEncoder(os.Stdout).Encode(row.Contenders[index].Sample(c.sampleDuration))
}
