/*
 * The three lock-free handshakes, in an executor of New with one lane and no limit.
 * In each, both sides write one word and then read the other's:
 *
 *   publish, then read hasLocalTasks   against   clear hasLocalTasks, then scan the rings
 *   publish, then read stateProcless   against   set stateProcless, then flush the ring
 *   set stateBlocked, then read wakeOnBlock   against   set wakeOnBlock, then read the state
 *
 * Mirrors
 *   worker.go     pushLocal, announceLocalTasks, flushRing, lockAndFindTask, unlockAndPark
 *   steal.go      stealWithoutLock, stealOnce, allVictims
 *   handoff.go    enterBlock, exitBlock, searchForProc, freeProc, retake
 *   scheduler.go  wakeSearchers, armWakeOnBlock
 *
 * The owner runs one task that never ends. It pushes and pops tasks, enters and leaves
 * Block, and may stop at any point. Two other workers run tasks that end at once. An
 * external caller submits one task, and the owner may lose its proc once outside Block.
 *
 * Checks that no task is lost or runs twice, and that, once nothing can move, no task is
 * queued while a proc is idle or its owner is in Block. No monitor tick repairs a lost wakeup.
 *
 * A queue is a set of tasks, one bit each; ring.pml has the ring's own steps. Leaves out
 * batches, overflow, a change of procCount, and the wait for a proc after Block. The
 * demand for searchers is always one, which is its minimum. A thief takes one task, so its
 * own ring stays empty and it always clears hasLocalTasks.
 *
 * Broken variants, each with one pair of steps swapped
 *   BROKEN_LOAD_BEFORE_PUBLISH   announceLocalTasks reads its flags before the publish
 *   BROKEN_SCAN_BEFORE_CLEAR     a thief clears hasLocalTasks after its scan
 *   BROKEN_FLUSH_BEFORE_RETAKE   retake flushes the ring before it sets stateProcless
 *   BROKEN_LOAD_BEFORE_BLOCK     enterBlock reads wakeOnBlock before it sets stateBlocked
 *   BROKEN_SCAN_BEFORE_ARM       armWakeOnBlock reads the state before it sets the flag
 */

#define LOWEST(set) ((set) & (256 - (set)))

/* Atomic words. */
byte ring;
bool isBlocked, isProcless, hasLocalTasks, wakeOnBlock;

/* Guarded by mu. hasTasks is what lane.update last computed. */
bool mu, hasTasks, isStandbyOn, ownerHasProc = true;
byte queue, searchingCount, idleProcs = PROCS - 1;
bool isAwake[2];

/* For the checks only. */
byte submitted, completed;

inline lock() { atomic { !mu -> mu = true } }
inline updateLane() { hasTasks = (queue != 0 || hasLocalTasks) }
inline flushRing() { d_step { assert(!(queue & ring)); queue = queue | ring; ring = 0 } }
inline runTask(t) { assert(t != 0 && !(completed & t)); completed = completed | t }
inline runOldest(set) { runTask(LOWEST(set)); set = set - LOWEST(set) }

inline unlockAndWake() {
	if
	:: atomic { !hasTasks || searchingCount > 0 -> flag = false }
	:: atomic { hasTasks && searchingCount == 0 && (idleProcs > 0 || isStandbyOn) -> flag = true }
	:: atomic { hasTasks && searchingCount == 0 && idleProcs == 0 && !isStandbyOn -> flag = wakeOnBlock }
		if /* armWakeOnBlock */
		:: flag -> flag = false
		:: else ->
#ifdef BROKEN_SCAN_BEFORE_ARM
			flag = ownerHasProc && isBlocked;
			wakeOnBlock = true;
#else
			wakeOnBlock = true;
			flag = ownerHasProc && isBlocked;
#endif
			wakeOnBlock = !flag
		fi
	fi;
	atomic {
		if
		:: flag && !isAwake[0] -> isAwake[0] = true; searchingCount++
		:: flag && isAwake[0] && !isAwake[1] -> isAwake[1] = true; searchingCount++
		:: else /* With both awake, one comes to the slow path anyway. */
		fi;
		flag = false;
		mu = false
	}
}

inline retake(expectedBlocked) {
#ifdef BROKEN_FLUSH_BEFORE_RETAKE
	flushRing();
	updateLane();
#endif
	if
	:: atomic { isBlocked == expectedBlocked -> isProcless = true; ownerHasProc = false; idleProcs++ }
#ifndef BROKEN_FLUSH_BEFORE_RETAKE
		if
		:: ring != 0 -> flushRing(); updateLane()
		:: else
		fi
#endif
	:: else
	fi
}

inline pushLocal(t) {
	if
	:: !isProcless ->
#ifdef BROKEN_LOAD_BEFORE_PUBLISH
		flag = !isProcless && hasLocalTasks;
		ring = ring | t;
#else
		ring = ring | t;
		flag = !isProcless;
		flag = flag && hasLocalTasks;
#endif
		if
		:: flag -> flag = false
		:: else ->
			lock();
			if
			:: ownerHasProc -> hasLocalTasks = true
			:: else -> flushRing()
			fi;
			updateLane();
			unlockAndWake()
		fi
	:: else ->
		lock();
		atomic {
			if
			:: idleProcs > 0 && !isBlocked -> idleProcs--; ownerHasProc = true; isProcless = false
			:: else
			fi;
			queue = queue | t;
			updateLane()
		}
		unlockAndWake()
	fi
}

inline enterBlock() {
#ifdef BROKEN_LOAD_BEFORE_BLOCK
	flag = wakeOnBlock;
	atomic { isBlocked = true; flag = flag || isProcless }
#else
	atomic { isBlocked = true; flag = isProcless }
	flag = flag || wakeOnBlock;
#endif
	if
	:: flag -> lock(); atomic { isStandbyOn = true; wakeOnBlock = false }; unlockAndWake()
	:: else
	fi
}

active proctype owner() {
	bool flag;
	byte task = 1; /* Bit 0 is the external task. */
	do
	:: atomic { task < 1 << TASKS -> task = task * 2; submitted = submitted | task }; pushLocal(task)
	:: atomic { !isBlocked && (ring & task) -> ring = ring - task; runTask(task) } /* A wait runs it. */
	:: !isBlocked -> enterBlock()
	:: atomic { isBlocked && !isProcless -> isBlocked = false } /* exitBlock */
	:: break
	od
}

inline stealOnce() {
	atomic {
		if
		:: ring != 0 -> runOldest(ring); hasTask = true
		:: skip /* The ring is empty or not visible, or beginSteal fails. */
		fi
	}
}

/* The ring of an owner without a proc is visible only until the proc is reassigned. */
inline scanVictims() {
	atomic {
		if
		:: ring != 0 -> sawTasks = true
		:: ring == 0 || !ownerHasProc
		fi
	}
}

inline stealWithoutLock() {
	atomic { searchingCount = searchingCount + !isSearching; isSearching = true; updateLane() }
	unlockAndWake();
	stealOnce();
#ifdef BROKEN_SCAN_BEFORE_CLEAR
	scanVictims();
	hasLocalTasks = false;
#else
	hasLocalTasks = false;
	scanVictims();
#endif
	lock();
	atomic { hasLocalTasks = hasLocalTasks || sawTasks; sawTasks = false }
}

inline stopSearching() { searchingCount = searchingCount - isSearching; isSearching = false }

proctype worker(byte id) {
	bool flag, isSearching, hasProc, hasTask, sawTasks;
end:
	atomic { isAwake[id] && !mu -> mu = true; isSearching = true }
	if /* searchForProc */
	:: hasTasks && idleProcs == 0 && ownerHasProc && isBlocked ->
		retake(true);
		isStandbyOn = isStandbyOn || idleProcs > 0
	:: else
	fi;
	atomic {
		if
		:: hasTasks && idleProcs > 0 -> idleProcs--; hasProc = true
		:: hasTasks && idleProcs == 0 -> isStandbyOn = false; wakeOnBlock = false
		:: else
		fi
	}
	do /* lockAndFindTask */
	:: hasProc && hasTasks ->
		if
		:: atomic { queue != 0 -> runOldest(queue); hasTask = true }
		:: queue == 0 && hasLocalTasks -> stealWithoutLock()
		:: else
		fi;
		updateLane();
		if
		:: atomic { hasTask -> hasTask = false; stopSearching(); if :: isStandbyOn = false :: skip fi }
			unlockAndWake();
			lock()
		:: else
		fi
	:: else -> break
	od;
	/* unlockAndPark. Waking this worker again stands for spawning another. */
	atomic { stopSearching(); idleProcs = idleProcs + hasProc; hasProc = false; isAwake[id] = false }
	unlockAndWake();
	goto end
}

/* An external submission, and a retake outside Block, in either order or not at all. */
active proctype external() {
	bool flag, hasRetaken;
	do
	:: atomic { !mu && !(submitted & 1) -> mu = true; submitted++; queue++; updateLane() }; unlockAndWake()
	:: atomic { !mu && !hasRetaken && ownerHasProc -> mu = true; hasRetaken = true }; retake(false); unlockAndWake()
	:: break
	od
}

init {
	atomic { run worker(0); run worker(1) }
	atomic {
		timeout;
		assert(completed + ring + queue == submitted && (completed | ring | queue) == submitted);
		assert(completed == submitted || idleProcs == 0 && !(ownerHasProc && isBlocked))
	}
}
