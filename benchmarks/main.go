// Benchmarks compares gmp with other libraries and with hand-written code, in
// interleaved rounds. Run it in this directory, on an idle machine.
//
//	go run . -rows '^(Tree|Do)/' -rounds 3  # Prints a table.
//	go run . -write                         # Runs every row, and rewrites the pages in ../docs.
//	go run . -write -rows '^Keyed/'         # Replaces the samples of some rows.
//	go run . -write -rounds 0               # Rewrites the pages from the saved samples.
//
// To compare with another version of gmp, pass -baseline a binary from build-baseline.
// To profile one contender:
//
//	go run . -sample Tree/in=root,task=empty -with gmp.New -time 3s -cpuprofile cpu.out
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/gmp/gmp/internal/bench"
)

type config struct {
	rowPattern, contenderPattern regexp.Regexp
	roundCount                   int
	sampleDuration               time.Duration
	baselinePaths                []string
	samplesPath                  string
	appendSamples                bool
	writePages, listRows         bool

	// These select the mode that takes one sample.
	rowName, contenderName string
	cpuProfilePath         string
}

func main() {
	var c config
	matchAll := regexp.MustCompile("")
	flag.TextVar(&c.rowPattern, "rows", matchAll, "run only the rows whose names match this `regexp`")
	flag.TextVar(&c.contenderPattern, "contenders", matchAll, "run only the contenders whose names match this `regexp`, such as gmp")
	flag.IntVar(&c.roundCount, "rounds", 5, "number of samples of each contender")
	flag.DurationVar(&c.sampleDuration, "time", 25*time.Millisecond, "target duration of a sample; a longer operation runs once")
	flag.Func("baseline", "also run gmp's contenders in this `binary` from build-baseline; may be repeated", func(path string) error {
		c.baselinePaths = append(c.baselinePaths, path)
		return nil
	})
	flag.StringVar(&c.samplesPath, "samples", "", "load raw samples from this `file`, and save them after each round (with -write, default "+defaultSamplesPath+")")
	flag.BoolVar(&c.appendSamples, "append", false, "add to the loaded samples of the contenders that run, instead of replacing them")
	flag.BoolVar(&c.writePages, "write", false, "rewrite the results pages and the chart in "+docsDirectory)
	flag.BoolVar(&c.listRows, "list", false, "list the rows and exit")
	flag.BoolVar(&bench.Short, "short", false, "shrink every input, for a smoke run")
	flag.StringVar(&c.rowName, "sample", "", "take one sample of this `row` in this process, and print it as JSON")
	flag.StringVar(&c.contenderName, "with", "gmp.New", "the `contender` for -sample")
	flag.StringVar(&c.cpuProfilePath, "cpuprofile", "", "write a CPU profile of -sample to this `file`")
	flag.IntVar(&bench.IterationsPerMillisecond, "calibration", 0, "work loop `iterations` per millisecond; 0 measures it")
	flag.Parse()
	log.SetFlags(0)
	if err := run(&c, bench.NewRows(libraries)); err != nil {
		log.Fatal("benchmarks: ", err)
	}
}

func run(c *config, allRows []*bench.Row) error {
	if c.rowName != "" {
		return printSample(c, allRows)
	}
	rows := slices.DeleteFunc(slices.Clone(allRows), func(row *bench.Row) bool { return !c.rowPattern.MatchString(row.Name) })
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	case len(rows) == 0:
		return fmt.Errorf("-rows %q matches no row; -list prints the names", &c.rowPattern)
	case c.listRows:
		for _, row := range rows {
			fmt.Printf("%-48s %s\n", row.Name, row.Description)
		}
		return nil
	case c.writePages && bench.Short:
		return errors.New("-write cannot be combined with -short")
	case c.writePages:
		if _, err := os.Stat(docsDirectory); err != nil {
			return fmt.Errorf("-write must run in the benchmarks directory: %w", err)
		}
		c.samplesPath = cmp.Or(c.samplesPath, defaultSamplesPath)
	}

	store, err := loadSamples(c.samplesPath)
	if err != nil {
		return err
	}
	err = runRounds(c, rows, store)
	printTable(os.Stdout, compareRows(rows, store), c.baselinePaths)
	if c.writePages {
		err = errors.Join(err, writePages(docsDirectory, allRows, store))
	}
	return err
}
