package gmp

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestFifoMatchesSliceModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var queue fifo[int]
	var model []int
	for step := 1; step <= 10_000; step++ {
		divisor := 2 + random.IntN(20)
		isMultiple := func(item int) bool { return item%divisor == 0 }
		switch operation := random.IntN(200); {
		case operation < 80 || len(model) == 0:
			queue.push(step)
			model = append(model, step)
		case operation < 100:
			queue.pushFront(step)
			model = slices.Insert(model, 0, step)
		case operation < 130:
			if queue.length == len(queue.items) {
				model = slices.DeleteFunc(model, isMultiple)
			}
			queue.pushPruning(step, isMultiple)
			model = append(model, step)
		case operation < 135:
			items := make([]int, random.IntN(len(model)+1))
			queue.popReversed(items)
			if slices.Reverse(items); !slices.Equal(items, model[:len(items)]) {
				t.Fatalf("step %d: popReversed gave the reverse of %v, expected that of %v", step, items, model[:len(items)])
			}
			model = model[len(items):]
		case operation < 190:
			if item := queue.pop(); item != model[0] {
				t.Fatalf("step %d: pop = %d, expected %d", step, item, model[0])
			}
			model = model[1:]
		case operation < 199:
			previousLength := len(model)
			model = slices.DeleteFunc(model, isMultiple)
			if count := queue.deleteFunc(isMultiple); count != previousLength-len(model) {
				t.Fatalf("step %d: deleteFunc = %d, expected %d", step, count, previousLength-len(model))
			}
		default:
			queue.deleteFunc(func(int) bool { return true })
			model = nil
		}
		cells := make([]int, len(queue.items))
		for i := range cells {
			cells[i] = *queue.at(i)
		}
		expected := make([]int, len(cells)) // Unused cells are zero.
		if copy(expected, model); queue.length != len(model) || !slices.Equal(cells, expected) {
			t.Fatalf("step %d: length %d and cells %v, expected %v", step, queue.length, cells, model)
		}
	}
}

func TestListMatchesSliceModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var (
		lists  [2]list[int]
		models [2][]int
		nodes  [8]node[int]
	)
	for step := range 5000 {
		index, value := random.IntN(len(lists)), random.IntN(len(nodes))
		n, operation := &nodes[value], random.IntN(3)
		n.value = value
		wasLinked := slices.Contains(models[0], value) || slices.Contains(models[1], value)
		if n.isLinked() != wasLinked {
			t.Fatalf("step %d: isLinked = %t", step, !wasLinked)
		}
		if operation == 0 {
			lists[index].pushBack(n)
		} else {
			lists[index].setMember(n, operation == 1)
		}
		isUnchanged := operation == 1 && wasLinked
		for i := range models {
			if !isUnchanged {
				models[i] = slices.DeleteFunc(models[i], func(v int) bool { return v == value })
			}
			if !isUnchanged && i == index && operation != 2 {
				models[i] = append(models[i], value)
			}
			if actual := slices.Collect(lists[i].all); !slices.Equal(actual, models[i]) || lists[i].length != len(actual) {
				t.Fatalf("step %d: list %d = %v with length %d, expected %v", step, i, actual, lists[i].length, models[i])
			}
		}
	}
	for value := range lists[0].all {
		nodes[value].unlink()
	}
	if lists[0] != (list[int]{}) {
		t.Errorf("list = %+v after unlinking during iteration, expected empty", lists[0])
	}
}

func TestMinHeapMatchesStableSort(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var (
		heap  minHeap[int, int]
		nodes [64]heapNode[int]
		keys  [64]int
		model []int // Indexes of nodes, in the expected order.
	)
	for step := range 10_000 {
		index, operation := random.IntN(len(nodes)), random.IntN(5)
		if operation == 0 && len(model) > 0 {
			index = model[0]
		}
		n := &nodes[index]
		if n.isInHeap() != slices.Contains(model, index) {
			t.Fatalf("step %d: isInHeap = %t", step, n.isInHeap())
		}
		model = slices.DeleteFunc(model, func(i int) bool { return i == index })
		if operation < 2 && n.isInHeap() {
			heap.remove(n)
		} else {
			n.value, keys[index] = index, random.IntN(8)
			heap.set(n, keys[index])
			model = append(model, index)
			slices.SortStableFunc(model, func(a, b int) int { return keys[a] - keys[b] })
		}
		if heap.len() != len(model) {
			t.Fatalf("step %d: len = %d, expected %d", step, heap.len(), len(model))
		}
		if len(model) > 0 {
			if key, value := heap.peek(); value != model[0] || key != keys[value] {
				t.Fatalf("step %d: peek = %d, %d, expected %d, %d", step, key, value, keys[model[0]], model[0])
			}
		}
	}
}

func TestDrainedQueuesReleaseMemory(t *testing.T) {
	var queue fifo[int]
	var heap minHeap[int, int]
	nodes := make([]heapNode[int], 4*maxIdleCapacity)
	for i := range nodes {
		queue.push(i)
		heap.set(&nodes[i], i)
	}
	for i := range nodes {
		if key, _ := heap.peek(); key != i || queue.pop() != i {
			t.Fatalf("item %d is out of order", i)
		}
		heap.remove(&nodes[i])
	}
	if max(cap(queue.items), cap(heap.entries)) > maxIdleCapacity {
		t.Errorf("capacities are %d (fifo) and %d (minHeap), expected <= %d", cap(queue.items), cap(heap.entries), maxIdleCapacity)
	}
}
