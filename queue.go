package gmp

import (
	"cmp"
	"slices"
)

// A fifo is a growable circular queue. The zero value is empty.
type fifo[T any] struct {
	items    []T // Its length is zero or a power of two.
	length   int
	popCount uint64 // Items removed so far, which is also the index of the front item.
}

// maxIdleCapacity is the largest backing array that is kept when it is mostly unused.
const maxIdleCapacity = 4096

// at returns the item at index, counted from the front.
func (q *fifo[T]) at(index int) *T {
	return &q.items[(uint(q.popCount)+uint(index))&uint(len(q.items)-1)]
}

func (q *fifo[T]) push(item T) {
	if q.length == len(q.items) {
		q.resize(max(2*q.length, 4))
	}
	*q.at(q.length) = item
	q.length++
}

func (q *fifo[T]) pushFront(item T) {
	if q.length == len(q.items) {
		q.resize(max(2*q.length, 4))
	}
	q.popCount--
	q.length++
	*q.at(0) = item
}

// pushPruning is push for a queue whose items expire. It deletes expired items
// before it grows, at a constant amortized cost.
func (q *fifo[T]) pushPruning(item T, isExpired func(T) bool) {
	if q.length == len(q.items) {
		q.deleteFunc(isExpired)
		if 2*q.length > len(q.items) {
			q.resize(2 * len(q.items))
		}
	}
	q.push(item)
}

func (q *fifo[T]) pop() (item T) {
	front := q.at(0)
	item, *front = *front, item
	q.popCount++
	q.length--
	if len(q.items) > maxIdleCapacity {
		q.shrink()
	}
	return item
}

// popReversed fills destination from its end, with as many items as it has elements.
func (q *fifo[T]) popReversed(destination []T) {
	for len(destination) > 0 {
		front := int(q.popCount) & (len(q.items) - 1)
		source := q.items[front:min(front+len(destination), len(q.items))]
		rest := destination[:len(destination)-len(source)]
		copy(destination[len(rest):], source)
		clear(source)
		slices.Reverse(destination[len(rest):])
		destination = rest
		q.popCount += uint64(len(source))
		q.length -= len(source)
	}
}

// deleteFunc preserves the order of the remaining items, and returns how many it deleted.
func (q *fifo[T]) deleteFunc(shouldDelete func(T) bool) int {
	deletedCount := 0
	for i := q.length - 1; i >= 0; i-- {
		if item := *q.at(i); shouldDelete(item) {
			deletedCount++
		} else if deletedCount > 0 {
			*q.at(i + deletedCount) = item
		}
	}
	for range deletedCount {
		q.pop()
	}
	return deletedCount
}

func (q *fifo[T]) shrink() {
	if q.length < len(q.items)/4 {
		q.resize(max(len(q.items)/2, maxIdleCapacity))
	}
}

func (q *fifo[T]) resize(capacity int) {
	previous := *q
	q.items = make([]T, capacity)
	for i := range q.length {
		*q.at(i) = *previous.at(i)
	}
}

func popLast[T any](stack *[]T) (last T) {
	index := len(*stack) - 1
	last, (*stack)[index] = (*stack)[index], last
	*stack = (*stack)[:index]
	return last
}

// A list is an intrusive doubly linked list. The zero value is empty.
type list[T any] struct {
	front, back *node[T]
	length      int
}

// A node is a value's membership of at most one list.
type node[T any] struct {
	value          T
	list           *list[T]
	previous, next *node[T]
}

// pushBack moves n from its current list, if any, to the back of l.
func (l *list[T]) pushBack(n *node[T]) {
	n.unlink()
	n.list, n.previous = l, l.back
	if l.back == nil {
		l.front = n
	} else {
		l.back.next = n
	}
	l.back = n
	l.length++
}

// all yields the values from front to back. The caller may unlink the current one.
func (l *list[T]) all(yield func(T) bool) {
	for n := l.front; n != nil; {
		next := n.next
		if !yield(n.value) {
			return
		}
		n = next
	}
}

// setMember links or unlinks n, and leaves its position unchanged if it stays in l.
func (l *list[T]) setMember(n *node[T], isMember bool) {
	if !isMember {
		n.unlink()
	} else if n.list == nil {
		l.pushBack(n)
	}
}

func (n *node[T]) isLinked() bool { return n.list != nil }

func (n *node[T]) unlink() {
	if n.list != nil {
		n.list.remove(n)
	}
}

func (l *list[T]) remove(n *node[T]) {
	if n.previous == nil {
		l.front = n.next
	} else {
		n.previous.next = n.next
	}
	if n.next == nil {
		l.back = n.previous
	} else {
		n.next.previous = n.previous
	}
	l.length--
	n.list, n.previous, n.next = nil, nil, nil
}

// A minHeap is an intrusive binary heap. Values with equal keys are in insertion
// order. The zero value is empty.
type minHeap[K cmp.Ordered, V any] struct {
	entries  []heapEntry[K, V]
	sequence uint64
}

// A heapEntry has a copy of the key, so that a comparison dereferences no node.
type heapEntry[K cmp.Ordered, V any] struct {
	key      K
	sequence uint64
	node     *heapNode[V]
}

// A heapNode is a value's membership of at most one heap.
type heapNode[V any] struct {
	value    V
	position int // The entry's index plus one, or 0 while it is in no heap.
}

func (n *heapNode[V]) isInHeap() bool { return n.position > 0 }

func (a *heapEntry[K, V]) precedes(b *heapEntry[K, V]) bool {
	return a.key < b.key || a.key == b.key && a.sequence < b.sequence
}

func (h *minHeap[K, V]) len() int { return len(h.entries) }

// peek returns the least key and its value. h must not be empty.
func (h *minHeap[K, V]) peek() (K, V) { return h.entries[0].key, h.entries[0].node.value }

// set inserts n, or changes its key.
func (h *minHeap[K, V]) set(n *heapNode[V], key K) {
	h.sequence++
	entry := heapEntry[K, V]{key, h.sequence, n}
	if !n.isInHeap() {
		h.entries = append(h.entries, entry)
		n.position = len(h.entries)
	}
	h.sift(n.position-1, entry)
}

// remove requires that n is in h.
func (h *minHeap[K, V]) remove(n *heapNode[V]) {
	if last := popLast(&h.entries); last.node != n {
		h.sift(n.position-1, last)
	}
	n.position = 0
	if cap(h.entries) > max(4*len(h.entries), maxIdleCapacity/4) {
		h.entries = append([]heapEntry[K, V](nil), h.entries...)
	}
}

// sift stores entry, starting at the vacant index i and moving up or down.
func (h *minHeap[K, V]) sift(i int, entry heapEntry[K, V]) {
	for ; i > 0 && entry.precedes(&h.entries[(i-1)/2]); i = (i - 1) / 2 {
		h.store(i, h.entries[(i-1)/2])
	}
	for child := 2*i + 1; child < len(h.entries); i, child = child, 2*child+1 {
		if child+1 < len(h.entries) && h.entries[child+1].precedes(&h.entries[child]) {
			child++
		}
		if !h.entries[child].precedes(&entry) {
			break
		}
		h.store(i, h.entries[child])
	}
	h.store(i, entry)
}

func (h *minHeap[K, V]) store(i int, entry heapEntry[K, V]) {
	h.entries[i], entry.node.position = entry, i+1
}
