// Package gmp is a worker pool built like Go's own scheduler. Idle workers steal
// tasks from busy ones, and a task that waits leaves its core to another.
//
// # Running tasks
//
// A task is an ordinary function, and an [Executor] runs it. [NewPool] makes a classic
// pool, which runs a fixed number at once. [New] makes an executor that sizes itself:
// it runs a task for each core, and more while some of them wait.
//
//   - [Executor.Go] starts a task without waiting for it, and [Executor.GoAfter] does so later.
//   - [Do] runs a request's work under the executor's limit, and returns its result.
//   - [Submit] returns a future, and a [Group] is an errgroup.
//   - [Future.Then] and [SubmitWithDeps] run a task after others have succeeded.
//   - [Race] and [Hedge] return the first success of several attempts.
//   - [For], [ForRange], [Map] and [Reduce] are parallel loops, and [Join] forks a recursion.
//   - [Stream], [Stream2] and [StreamChan] process a sequence in bounded memory.
//   - [Executor.NewLane] gives a tenant or a resource its own limit and share of an executor.
//   - [Keyed] keeps the order of the tasks that share a key, or limits each key, such as a host.
//   - [Executor.Close] and [Executor.Shutdown] stop an executor.
//
// # Slots and procs
//
// A task is in flight from its start to its end, and holds a slot for that time. The
// limit is the number of slots. A limit that you set, such as a pool's size, is a hard
// bound; for the default, see [WithLimit].
//
// To compute, a task of [New] also needs a proc, of which there is one for each core.
// When a task waits, the executor notices within about a millisecond and retakes its proc
// for another task. Wrapping the wait in [Block] hands the proc over at once. Omitting
// Block only delays a burst of tasks by milliseconds, except around a wait in C code,
// which a busy process may never notice.
//
// To notice waits, the package reads goroutine status from the runtime's memory, after a
// self-test has confirmed the layout. The build tag gmp_nopeek turns that off, and
// waits are then inferred from [runtime/metrics].
//
// # Internal and external callers
//
// A caller is internal to an executor if it is one of its tasks. Every other caller is
// external, including a goroutine that a task started and an iterator under [iter.Pull].
// External callers wait when the queue is full. Internal callers never wait for queue
// capacity, and run the work that they wait for if it cannot start otherwise. So futures,
// groups, races, joins, loops, streams and Do nest to any depth, at any limit, without
// deadlock. Between lanes, waits must go in one direction; see [Executor.NewLane].
//
// # Observing
//
// [Executor.Stats], [WithSlowTaskHandler] and [WithSchedTrace] show what an executor is
// doing. Tasks run under their context's [runtime/pprof] labels, and appear as gmp.task
// in a [runtime/trace].
//
// # Threads and tests
//
// Tasks run on workers, which are reused goroutines. So a task that calls
// [runtime.LockOSThread] must unlock the thread before it returns, or end with
// [runtime.Goexit].
//
// Under [testing/synctest], create an executor in the bubble that uses it. Using one both
// inside and outside a bubble panics.
package gmp
