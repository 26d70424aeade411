package bench

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"
)

type event struct {
	ID      int      `json:"id"`
	User    string   `json:"user"`
	Path    string   `json:"path"`
	Tags    []string `json:"tags"`
	Country string   `json:"country,omitempty"`
}

// An eventBatch holds 2,000 events, encoded or decoded.
type eventBatch struct {
	data   []byte
	events []event
}

// generateEventLines returns about 250 KiB of JSON lines.
func generateEventLines() []byte {
	var lines bytes.Buffer
	random, encoder := rand.New(rand.NewPCG(1, 2)), json.NewEncoder(&lines)
	for id := range scaleCount(2000) {
		Must(encoder.Encode(event{
			ID:   id,
			User: fmt.Sprintf("user-%x", random.Uint32()),
			Path: fmt.Sprintf("/catalogue/items/%d/reviews?page=%d", random.IntN(1e6), random.IntN(50)),
			Tags: []string{"web", "returning", fmt.Sprint("campaign-", random.IntN(100))},
		}))
	}
	return lines.Bytes()
}

func (b *eventBatch) decode() {
	for line := range bytes.Lines(b.data) {
		b.events = append(b.events, event{})
		Must(json.Unmarshal(line, &b.events[len(b.events)-1]))
	}
	b.data = nil
}

// enrich sleeps to simulate one lookup for the whole batch.
func (b *eventBatch) enrich() {
	sleepMillisecond()
	for i, event := range b.events {
		b.events[i].Country = strings.ToUpper(event.User[len(event.User)-2:])
	}
}

var compressors = sync.Pool{New: func() any {
	compressor, err := gzip.NewWriterLevel(nil, gzip.BestSpeed)
	Must(err)
	return compressor
}}

func (b *eventBatch) compress() {
	var output bytes.Buffer
	compressor := compressors.Get().(*gzip.Writer)
	defer compressors.Put(compressor)
	compressor.Reset(&output)
	encoder := json.NewEncoder(compressor)
	for i := range b.events {
		Must(encoder.Encode(&b.events[i]))
	}
	Must(compressor.Close())
	*b = eventBatch{data: output.Bytes()}
}

// addPipelineRows adds an ordered pipeline whose sink takes 2 ms for each batch. The items
// are indexes of batches. The plain form has one stage and gmp's default window. The staged
// form has three, and a window equal to the peers' worker count.
func (s *suite) addPipelineRows() {
	var lines []byte
	batches, expectedIndex, workerCount := make([]eventBatch, scaleCount(100)), 0, 2*CountCores()
	newStage := func(process func(*eventBatch)) func(int) int {
		return func(i int) int { process(&batches[i]); return i }
	}
	staged := Stream{
		Source: func(yield func(int) bool) {
			for i := range batches {
				if batches[i].data = slices.Clone(lines); !yield(i) {
					return
				}
			}
		},
		Stages: []func(int) int{newStage((*eventBatch).decode), newStage((*eventBatch).enrich), newStage((*eventBatch).compress)},
		Sink: func(i int) {
			if i != expectedIndex {
				panic(fmt.Sprintf("received batch %d, expected %d", i, expectedIndex))
			}
			expectedIndex = (i + 1) % len(batches)
			time.Sleep(2 * time.Millisecond)
			batches[i] = eventBatch{}
		},
		WorkerCount: workerCount,
		queueSize:   workerCount,
		window:      workerCount,
	}
	plain := staged
	plain.Stages, plain.window = []func(int) int{staged.ApplyStages}, 0
	addRow := func(form, stages string, stream Stream) {
		row := s.addRow("Pipeline/form="+form, "Decode, enrich and compress 25 MB of JSON lines in order, in "+stages,
			addPeakMemory(s.newStreamContenders(stream, external))...)
		row.prepareInput = func() { lines = generateEventLines() }
	}
	addRow("plain", "one stage", plain)
	addRow("staged", "three stages", staged)
}
