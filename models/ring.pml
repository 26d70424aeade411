/*
 * One ring, with its owner and two thieves.
 *
 * Mirrors
 *   runq.go    push, fillCell, takeCell, publish, popOldest, popNewest, claimNewest,
 *              remove, beginSteal, endSteal, stealInto
 *   worker.go  pushLocal, popTask, flushRing
 *
 * Of pushLocal and popTask it has a full ring's overflow, and a batch that is filled
 * and then published at once, as stealInto's is in the thief's own ring. A thief
 * takes half of the tasks, one task, or, as flushRing, all of them.
 *
 * Checks that every task leaves the ring exactly once, that no cell is touched
 * by two goroutines at once, and that a cell is cleared when its task leaves.
 *
 * Every load, compare-and-swap, Add and And of the state word is one step. Cells
 * are plain memory, so touching one takes two.
 *
 * Leaves out where a task goes next (it counts as run once it is out of its
 * cell), wakeups, and a change of owner, which is ordered by scheduler.mu. The
 * count of publishes has one bit: it wraps at once, which lets more stale
 * compare-and-swaps succeed than the real one does.
 *
 * Broken variants
 *   BROKEN_PUBLISH_FIRST   push publishes the cell before it fills it
 *   BROKEN_PUBLISH_STORE   publish stores a state taskCount from the one push loaded
 *   BROKEN_FREE_STEALING   stealing cells count as free
 *   BROKEN_POP_STEALING    popOldest does not extend stealing
 *   BROKEN_SECOND_THIEF    beginSteal ignores another thief
 *   BROKEN_EARLY_RELEASE   a thief releases its cells before it empties them
 *   BROKEN_EARLY_REPUBLISH remove publishes before it closes the gap
 *   BROKEN_NO_CLEAR        takeCell leaves the task in its cell
 */

#define RING_SIZE 2
#define CELLS (RING_SIZE + 1)
#ifndef TASKS
#define TASKS 5
#endif

#define MIN(a, b) ((a) < (b) -> (a) : (b))

/* A ringState, with two bits to a field. */
#define ONE_LEN    4
#define ONE_STEALING 16
#define ONE_PUBLISH 64
#define WORD       127
#define HEAD(s)   ((s) & 3)
#define LEN(s)    ((s) / ONE_LEN & 3)
#define STEALING(s) ((s) / ONE_STEALING & 3)
#define TAIL(s)   (HEAD(s) + LEN(s))
#define WITHOUT_OLDEST(s, n) ((s) - HEAD(s) - (n) * ONE_LEN + (HEAD(s) + (n)) % CELLS)

#ifdef BROKEN_FREE_STEALING
#define FREE(s) (CELLS - LEN(s))
#else
#define FREE(s) (CELLS - LEN(s) - STEALING(s))
#endif

#ifdef BROKEN_POP_STEALING
#define AFTER_POP(s) WITHOUT_OLDEST(s, 1)
#else
#define AFTER_POP(s) (WITHOUT_OLDEST(s, 1) + (STEALING(s) > 0 -> ONE_STEALING : 0))
#endif

#ifdef BROKEN_SECOND_THIEF
#define STEALABLE(s) (LEN(s) > 0)
#else
#define STEALABLE(s) (LEN(s) > 0 && STEALING(s) == 0)
#endif

byte state;
byte cells[CELLS]; /* tasks are numbered from 1 */

/* For the checks only. */
bool touched[CELLS];
bool ran[TASKS + 1];
byte taskCount;

inline runTask(t) {
	assert(t != 0 && !ran[t]);
	ran[t] = true
}

inline touch(index) {
	d_step { assert(!touched[(index) % CELLS]); touched[(index) % CELLS] = true }
}

inline fillCell(index) {
	touch(index);
	d_step {
		assert(cells[(index) % CELLS] == 0);
		taskCount++;
		cells[(index) % CELLS] = taskCount;
		touched[(index) % CELLS] = false
	}
}

inline publish(count) {
#ifdef BROKEN_PUBLISH_STORE
	state = (s + count * ONE_LEN + ONE_PUBLISH) & WORD
#else
	state = (state + count * ONE_LEN + ONE_PUBLISH) & WORD
#endif
}

/* Empties the claimed span of n cells from first on. */
inline emptySpan() {
	do
	:: n > 0 ->
		touch(first);
		d_step {
			runTask(cells[first]);
#ifndef BROKEN_NO_CLEAR
			cells[first] = 0;
#endif
			touched[first] = false;
			n--;
			first = (n > 0 -> (first + 1) % CELLS : 0)
		}
	:: else -> break
	od
}

inline claimNewest(maxCount) {
	do
	:: s = state;
		atomic {
			n = MIN(maxCount, LEN(s));
			if
			:: n == 0 -> s = 0; break
			:: n > 0 && state == s ->
				state = s - n * ONE_LEN;
				first = (TAIL(s) - n) % CELLS;
				s = 0;
				break
			:: else -> s = 0; n = 0
			fi
		}
	od
}

inline push() {
	s = state;
	if
	:: FREE(s) == 0 -> /* overflow */
		claimNewest(RING_SIZE / 2);
		emptySpan();
		atomic { taskCount++; runTask(taskCount) }
	:: else ->
#ifdef BROKEN_PUBLISH_FIRST
		publish(1);
		fillCell(TAIL(s));
#else
		fillCell(TAIL(s));
		publish(1);
#endif
		s = 0
	fi
}

inline pushBatch() {
	s = state;
	if
	:: FREE(s) >= 2 -> fillCell(TAIL(s)); fillCell(TAIL(s) + 1); publish(2)
	:: else
	fi;
	s = 0
}

inline popOldest() {
	do
	:: s = state;
		atomic {
			if
			:: LEN(s) == 0 -> s = 0; break
			:: LEN(s) > 0 && state == s ->
				state = AFTER_POP(s);
				first = HEAD(s);
				n = 1;
				s = 0;
				break
			:: else -> s = 0
			fi
		}
	od;
	emptySpan()
}

/* The task to remove is any of the claimed ones, or none. */
inline remove() {
	claimNewest(CELLS);
	do
	:: offset < n ->
#ifdef BROKEN_EARLY_REPUBLISH
		if
		:: isFound && offset == n - 1 -> publish(offset)
		:: else
		fi;
#endif
		touch(first + offset);
		atomic {
			if
			:: isFound ->
				assert(!touched[(first + offset - 1) % CELLS] && cells[(first + offset - 1) % CELLS] == 0);
				cells[(first + offset - 1) % CELLS] = cells[(first + offset) % CELLS]
			:: !isFound -> runTask(cells[(first + offset) % CELLS]); isFound = true
			:: !isFound
			fi;
			cells[(first + offset) % CELLS] = (isFound -> 0 : cells[(first + offset) % CELLS]);
			touched[(first + offset) % CELLS] = false;
			offset++
		}
	:: else -> break
	od;
	atomic {
		n = n - isFound;
#ifdef BROKEN_EARLY_REPUBLISH
		n = (isFound -> 0 : n);
#endif
		if
		:: n > 0 -> publish(n)
		:: else
		fi;
		n = 0; first = 0; offset = 0; isFound = false
	}
}

inline endSteal() {
	state = state & ~(3 * ONE_STEALING)
}

active proctype owner() {
	byte s, first, n, offset;
	bool isFound;
	do
	:: taskCount < TASKS -> push()
	:: taskCount + 2 <= TASKS -> pushBatch()
	:: popOldest()
	:: remove()
	:: claimNewest(1); emptySpan() /* popNewest */
	:: taskCount == TASKS && LEN(state) == 0 -> break
	od
}

proctype thief() {
	byte s, first, n;
end:
	do
	:: atomic { STEALABLE(state) -> s = state } /* any other load ends the attempt */
		atomic {
			if
			:: state == s ->
				if
				:: n = (LEN(s) + 1) / 2
				:: n = 1 /* its own ring is full */
				:: n = LEN(s) /* flushRing */
				fi;
				state = WITHOUT_OLDEST(s, n) + n * ONE_STEALING;
				first = HEAD(s);
				s = 0
			:: else -> s = 0; goto end
			fi
		}
#ifdef BROKEN_EARLY_RELEASE
		endSteal();
		emptySpan()
#else
		emptySpan();
		endSteal()
#endif
	od
}

init {
	byte i;
	atomic { run thief(); run thief() }
	atomic {
		timeout;
		assert(LEN(state) == 0 && STEALING(state) == 0);
		for (i : 1 .. TASKS) { assert(ran[i]) }
		for (i : 0 .. CELLS - 1) { assert(cells[i] == 0) }
	}
}
