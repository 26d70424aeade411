package gmp

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

// A numberedTask is only queued, and never run.
type numberedTask struct {
	contextTask
	number int
}

func TestRingMatchesSliceModel(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		var rings [2]runq
		var models [2][]task // The oldest task is first.
		for step := range 4000 {
			index := random.IntN(2)
			ring, model, other := &rings[index], models[index], 1-index
			var actual, expected []task
			switch operation := random.IntN(7); {
			case operation == 0 || len(model) == 0:
				if len(model) == 0 && (ring.popOldest() != nil || ring.popNewest() != nil) {
					t.Fatalf("seed %d, step %d: an empty ring returned a task", seed, step)
				}
				for range random.IntN(ringCells + 2) {
					next, hasCapacity := new(numberedTask), len(model) < ringCells
					if ring.push(next) != hasCapacity {
						t.Fatalf("seed %d, step %d: push at length %d returned %t", seed, step, len(model), !hasCapacity)
					}
					if hasCapacity {
						model = append(model, next)
					}
				}
			case operation == 1:
				actual, expected, model = []task{ring.popOldest()}, model[:1], model[1:]
			case operation == 2:
				last := len(model) - 1
				actual, expected, model = []task{ring.popNewest()}, model[last:], model[:last]
			case operation == 3:
				count := 1 + random.IntN(ringSize)
				for i, end := ring.claimNewest(uint(count)); i < end; i++ {
					actual = append(actual, ring.takeCell(i))
				}
				first := max(len(model)-count, 0)
				expected, model = model[first:], model[:first]
			case operation == 4:
				const searchDepth = 32
				target := random.IntN(len(model))
				isInRange := len(model)-target <= searchDepth
				if ring.remove(model[target].(headerTask)) != isInRange {
					t.Fatalf("seed %d, step %d: remove of index %d of %d returned %t", seed, step, target, len(model), !isInRange)
				}
				if isInRange {
					model = slices.Delete(model, target, target+1)
				}
			case operation == 5:
				var source fifo[task]
				count := random.IntN(ringCells - len(model) + 1)
				for range count {
					next := new(numberedTask)
					source.pushFront(next)
					model = append(model, next)
				}
				expected = []task{new(numberedTask)} // It is behind the batch.
				source.push(expected[0])
				ring.pushBatch(&source, uint(count))
				for source.length > 0 {
					actual = append(actual, source.pop())
				}
			default: // A thief takes the older half, as far as it fits.
				count := min((len(model)+1)/2, ringCells-len(models[other])+1)
				actual, expected = []task{ring.stealInto(&rings[other], ring.load())}, model[:1]
				models[other], model = append(models[other], model[1:count]...), model[count:]
			}
			if !slices.Equal(actual, expected) {
				t.Fatalf("seed %d, step %d: took %v, expected %v", seed, step, actual, expected)
			}
			models[index] = model
			assertRingHolds(t, &rings[0], models[0])
			assertRingHolds(t, &rings[1], models[1])
		}
	}
}

// assertRingHolds also requires that every other cell is cleared.
func assertRingHolds(t *testing.T, ring *runq, expected []task) {
	t.Helper()
	state := ring.load()
	if ring.len() != len(expected) || state.stealing() != 0 {
		t.Fatalf("len = %d and stealing = %d, expected %d and 0", ring.len(), state.stealing(), len(expected))
	}
	for i := 0; i < ringCells && ring.cells != nil; i++ {
		if cell := ring.cells[wrapIndex(state.head()+uint(i))]; i < len(expected) && cell != expected[i] || i >= len(expected) && cell != nil {
			t.Fatalf("cell %d from the head has the wrong task, at length %d", i, len(expected))
		}
	}
}

func TestStealFailsIfTasksWereReplaced(t *testing.T) {
	var victim, own runq
	victim.push(new(numberedTask))
	stale := victim.load()
	victim.popNewest()
	victim.push(new(numberedTask))
	if victim.stealInto(&own, stale) != nil {
		t.Error("stealInto succeeded with a state from before a pop and a push")
	}
}

func TestRingDeliversEachTaskOnceWithThieves(t *testing.T) {
	var (
		ring    runq
		counts  = make([]atomic.Int32, 50_000)
		isDone  atomic.Bool
		thieves sync.WaitGroup
	)
	record := func(taken task) bool {
		if taken != nil {
			counts[taken.(*numberedTask).number].Add(1)
		}
		return taken != nil
	}
	for range 3 {
		thieves.Go(func() {
			for own := new(runq); !isDone.Load(); runtime.Gosched() {
				if state := ring.load(); state.len() > 0 {
					for taken := ring.stealInto(own, state); record(taken); {
						taken = own.popNewest()
					}
				}
			}
		})
	}
	random := rand.New(rand.NewPCG(1, 0))
	var previous headerTask = new(numberedTask)
	for number := range counts {
		next := &numberedTask{number: number}
		if !ring.push(next) {
			record(next)
		}
		switch random.IntN(16) {
		case 0, 1:
			record(ring.popOldest())
		case 2, 3:
			record(ring.popNewest())
		case 4, 5:
			if ring.remove(previous) {
				record(previous)
			}
		case 6:
			runtime.Gosched()
		}
		previous = next
	}
	isDone.Store(true)
	thieves.Wait()
	for ring.len() > 0 {
		record(ring.popOldest())
	}
	for number := range counts {
		if count := counts[number].Load(); count != 1 {
			t.Fatalf("task %d was taken %d times, expected once", number, count)
		}
	}
	assertRingHolds(t, &ring, nil)
}
