package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/gmp/gmp/internal/bench"
)

// newFixture returns a headline row that gmp wins against libraries, and another row that it loses.
func newFixture(t *testing.T) ([]*bench.Row, *sampleStore) {
	contenders := []bench.Contender{
		{Name: "gmp.New"}, {Name: "gmp.NewPool"},
		{Name: "pond", Kind: bench.Library}, {Name: "ants", Kind: bench.Library},
		{Name: "conc", Kind: bench.Library, SkipReason: "deadlocks"},
		{Name: "channel", Kind: bench.HandWritten}, {Name: "sequential", Kind: bench.Reference},
	}
	rows := []*bench.Row{
		{Name: "Sleep", Description: "Sleeps", Contenders: contenders},
		{Name: "Other", Description: "Others", Contenders: contenders},
	}
	store, err := loadSamples("")
	assertNoError(t, err)
	for name, values := range map[string][2]float64{
		"gmp.New": {80, 8}, "gmp.NewPool": {100, 10}, "pond": {200, 40}, "ants": {900, 5}, "channel": {50, 1}, "sequential": {1, 1}, "old:gmp.New": {240, 8},
	} {
		for _, factor := range []float64{1, 50, 0.5} {
			store.add("Sleep", name, bench.Metrics{bench.Time: factor * values[0], bench.PeakMemory: values[1]})
		}
	}
	store.add("Other", "gmp.New", bench.Metrics{bench.TaskRate: 10, bench.TimedOut: 1})
	store.add("Other", "channel", bench.Metrics{bench.TaskRate: 1000})
	return rows, store
}

func assertContains(t *testing.T, text string, substrings ...string) {
	t.Helper()
	for _, substring := range substrings {
		if !strings.Contains(text, substring) {
			t.Errorf("expected %q in:\n%s", substring, text)
		}
	}
}

func TestRatios(t *testing.T) {
	comparisons := compareRows(newFixture(t))
	times, memory, rates := comparisons[0], comparisons[1], comparisons[2]
	assertEqual(t, "the worse gmp median against the best library", times.compareWithBest(bench.Library), ratio{2, "pond"})
	assertEqual(t, "ratio without references", times.compareWithBest(bench.HandWritten), ratio{0.5, "channel"})
	assertEqual(t, "cost without slow peers", memory.compareWithBest(bench.Library), ratio{4, "pond"})
	assertEqual(t, "cost at the noise floor", memory.compareWithBest(bench.HandWritten), ratio{0.4, "channel"})
	assertEqual(t, "rate", rates.compareWithBest(bench.HandWritten), ratio{0.01, "channel"})
	assertEqual(t, "ratio without a peer", rates.compareWithBest(bench.Library), ratio{})
}

func TestTableShowsBaseline(t *testing.T) {
	var table strings.Builder
	printTable(&table, compareRows(newFixture(t)), []string{filepath.Join("bin", "old")})
	assertContains(t, table.String(), "vs old", "3.00x (240 ns)", "10/s (timed out)")
}

func TestSamplesRoundTrip(t *testing.T) {
	_, store := newFixture(t)
	path := filepath.Join(t.TempDir(), defaultSamplesPath)
	assertNoError(t, store.save(path))
	loaded, err := loadSamples(path)
	if err != nil || !reflect.DeepEqual(loaded, store) {
		t.Errorf("loaded %v with error %v, expected %v", loaded, err, store)
	}
}

func TestWritePages(t *testing.T) {
	rows, store := newFixture(t)
	directory := t.TempDir()
	readFile := func(name string) string {
		data, err := os.ReadFile(filepath.Join(directory, name))
		assertNoError(t, err)
		return string(data)
	}
	mainPagePath := filepath.Join(directory, mainPageName)
	assertNoError(t, os.WriteFile(mainPagePath, []byte("no markers"), 0o666))
	assertEqual(t, "fails without markers", writePages(directory, rows, store) != nil, true)

	assertNoError(t, os.WriteFile(mainPagePath, []byte("prefix\n"+beginMarker+"stale\n"+endMarker+"suffix\n"), 0o666))
	assertNoError(t, writePages(directory, rows, store))
	mainPage := readFile(mainPageName)
	assertContains(t, mainPage, "prefix\n", "| Sleeps | 100 ns | 2.00x pond | 0.50x channel |", "ahead in 2,", "behind in 3.", "suffix\n")
	assertEqual(t, "has stale or non-headline rows", strings.Contains(mainPage, "stale") || strings.Contains(mainPage, "Others"), false)
	assertContains(t, readFile(resultsPageName), "Others (rate)", "(sequential 1 ns)", "| conc | deadlocks |", "| not measured | `Other` |")
	assertContains(t, readFile(chartName), "Other (rate)", "0.01x channel")
}
