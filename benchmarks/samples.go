package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/gmp/gmp/internal/bench"
)

const defaultSamplesPath = "samples.json"

// A series holds one contender's samples of one row, by unit.
type series map[string][]float64

// A sampleStore holds raw samples.
type sampleStore struct {
	Environment string                       // Of the latest run.
	Rows        map[string]map[string]series // By row name and then by contender name.
}

// loadSamples returns an empty store if path is empty or does not exist.
func loadSamples(path string) (*sampleStore, error) {
	store := &sampleStore{Rows: map[string]map[string]series{}}
	data, err := os.ReadFile(path)
	if path == "" || errors.Is(err, fs.ErrNotExist) {
		return store, nil
	}
	if err == nil {
		err = json.Unmarshal(data, store)
	}
	if err != nil {
		return nil, fmt.Errorf("loading samples from %s: %w", path, err)
	}
	return store, nil
}

// save does nothing if path is empty. It writes a line for each contender, for readable diffs.
func (s *sampleStore) save(path string) error {
	if path == "" {
		return nil
	}
	data, err := json.MarshalIndent(s, "", "\t")
	if err != nil {
		return err
	}
	data = regexp.MustCompile(`\n\t{4,}|\n\t{3}(\})`).ReplaceAll(data, []byte("$1"))
	return os.WriteFile(path, append(data, '\n'), 0o666)
}

func (s *sampleStore) add(rowName, contenderName string, metrics bench.Metrics) {
	if s.Rows[rowName] == nil {
		s.Rows[rowName] = map[string]series{}
	}
	row := s.Rows[rowName]
	if row[contenderName] == nil {
		row[contenderName] = series{}
	}
	for unit, value := range metrics {
		row[contenderName][unit] = append(row[contenderName][unit], math.Round(value*100)/100)
	}
}

func computeMedian(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func describeEnvironment(sampleDuration time.Duration) string {
	processor := "an unknown processor"
	cpuInfo, _ := os.ReadFile("/proc/cpuinfo") // Exists only on Linux.
	if match := regexp.MustCompile(`model name\s*: (.+)`).FindSubmatch(cpuInfo); match != nil {
		processor = string(match[1])
	}
	return fmt.Sprintf("%s, GOMAXPROCS %d, %s, %s/%s, with `-time %v`", processor, bench.CountCores(), runtime.Version(), runtime.GOOS, runtime.GOARCH, sampleDuration)
}
