package gmp

import (
	"context"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"time"
)

// maxNesting is how many waited-for tasks a goroutine runs inside one another before the
// next continues on a new goroutine, so that no chain of waits can overflow a stack.
const maxNesting = 256

// A frame is the state of the task that a worker is running. A task that runs inside
// another's wait has its own. A funcTask has the zero frame.
type frame struct {
	id           uint64
	labels       any             // The profiler labels of its context.
	traceContext context.Context // Its context, while an execution trace is being recorded.
	lane         *lane
	pc           uintptr // Set, with lane, only if the lane has a slow task handler.
	isReported   bool    // That handler has been called for it.
}

// A taskID identifies a running task. It is zero for an external caller.
type taskID struct {
	worker                  *worker
	completedCount, frameID uint64
}

func (w *worker) getTaskID() taskID {
	if w == nil {
		return taskID{}
	}
	return taskID{w, w.counts[countCompleted].Load(), w.frame.id}
}

// runTask runs or drops a claimed task of w's active lane.
func (w *worker) runTask(t headerTask, isNested bool) {
	h := t.getHeader()
	l, ctx := h.lane, h.ctx
	h.ctx = nil
	finisher := w
	if isNested {
		finisher = nil
	}
	var reason error
	if !h.isUncounted && l.getPhase() >= phaseAborted {
		reason = ErrClosed
	} else if h.skipsCanceled && (h.watch == nil || isClosed(h.watch.done)) {
		reason = ctx.Err()
	}
	if reason != nil {
		l.dropClaimed(t, reason)
		return
	}
	h.stopWatch()
	call := taskCall{ctx: ctx, isNested: isNested, isUncounted: h.isUncounted}
	if call.sampleWeight = h.sampleWeight.Load(); call.sampleWeight > 0 {
		call.acceptedAt = time.Duration(h.acceptedAt.Load())
	}
	if l.slowTaskHandler != nil {
		call.pc = t.getPC()
	}
	if h.limiter != nil {
		h.limiter.startTask()
	}
	w.runInFrame(&call, func() error { return t.run(ctx, w) }, func(err error) { t.finish(finisher, err) })
}

// runNested is runTask for a task that w's current task waits for.
func (w *worker) runNested(t headerTask) {
	if w.nestingDepth++; w.nestingDepth%maxNesting != 0 {
		defer func() { w.nestingDepth-- }()
		w.runTask(t, true)
		return
	}
	original, returned := w.local, make(chan bool)
	workers := original.workers.load()
	go func() {
		local, hasReturned := getLocal(), false
		w.bindGoroutine(local, workers)
		defer func() {
			local.workers.store(nil)
			local.current.store(nil)
			returned <- hasReturned
		}()
		w.runTask(t, true)
		hasReturned = true
	}()
	hasReturned := <-returned
	w.bindGoroutine(original, workers)
	w.nestingDepth--
	if !hasReturned {
		runtime.Goexit()
	}
}

// bindGoroutine makes w the current worker of the calling goroutine, whose state local is.
func (w *worker) bindGoroutine(local *goroutineLocal, workers *worker) {
	local.workers.store(workers)
	local.current.store(w)
	for ; workers != nil; workers = workers.outer {
		workers.sched.mu.Lock()
		workers.local = local
		workers.sched.mu.Unlock()
	}
}

// A taskCall has the parameters of runInFrame.
type taskCall struct {
	ctx context.Context // If it is nil, the goroutine keeps its labels.
	sample
	pc                    uintptr
	isNested, isUncounted bool
}

// runInFrame runs a task of w's active lane with its labels, timing and statistics.
// It calls finish whether run returns, panics or calls Goexit.
func (w *worker) runInFrame(call *taskCall, run func() error, finish func(error)) {
	l := w.activeLane
	if call.isNested {
		w.endStretch()
	}
	outer := w.frame
	w.frameCount++
	w.frame = frame{id: w.frameCount, labels: outer.labels}
	if l.slowTaskHandler != nil {
		w.frame.lane, w.frame.pc = l, call.pc
	}
	var startedAt time.Duration
	if call.sampleWeight > 0 {
		startedAt = w.sched.now()
		l.recordSample(queueTimes, startedAt-call.acceptedAt, call.sampleWeight)
	}
	var traceTask *trace.Task
	runGuarded(l, func() error {
		if call.ctx != nil {
			w.frame.labels = call.ctx.Value(labelsKey)
			w.setLabels(w.frame.labels)
			if trace.IsEnabled() {
				traceTask = w.beginTrace(call.ctx, call.isNested || w.isCaller)
			}
		}
		w.beginStretch(call.isNested)
		return run()
	}, func(err error) {
		w.endStretch()
		if startedAt != 0 {
			l.recordRunTime(w.sched.now()-startedAt, call.sampleWeight)
		}
		if traceTask != nil {
			traceTask.End()
		}
		if call.ctx != nil && (call.isNested || !w.isCaller) {
			w.setLabels(outer.labels)
		} else if call.ctx != nil {
			w.setLabels(w.frame.labels)
		}
		w.frame = outer
		if call.isNested {
			w.beginStretch(true)
		}
		if !call.isUncounted {
			w.countCompletion(call.isNested, err)
		}
		finish(err)
	})
}

func (w *worker) countCompletion(isNested bool, err error) {
	if isNested {
		w.counts[countNested].Add(1)
	} else {
		w.counts[countCompleted].Add(1)
	}
	if err != nil && err != ErrGoexit { //nolint:errorlint // runGuarded passes this value itself.
		w.counts[countFailed].Add(1)
	}
}

// beginTrace shows the task in the execution trace. Ending a region is unsafe: if the task
// has left one of its own open, the trace cannot be parsed. So a worker ends its region by
// moving to a new goroutine. A task on its caller's goroutine gets a trace task instead,
// which has no nesting rule, and which the caller must end.
func (w *worker) beginTrace(ctx context.Context, isInline bool) (t *trace.Task) {
	w.frame.traceContext = ctx
	if isInline {
		_, t = trace.NewTask(ctx, "gmp.task")
		return t
	}
	trace.StartRegion(ctx, "gmp.task")
	w.hasOpenRegion, w.countdown = true, 0
	return nil
}

// A labelContext holds only profiler labels. A worker keeps those, and not the task's
// context, which would hide a task that is blocked on it from the goroutineleak profile.
type labelContext struct {
	context.Context
	labels any
}

func (c *labelContext) Value(key any) any {
	if key == labelsKey {
		return c.labels
	}
	return nil
}

// labelsKey is the context key under which runtime/pprof stores labels.
var labelsKey = func() any {
	recorder := keyRecorder{Context: context.Background()}
	pprof.Label(&recorder, "")
	return recorder.key
}()

type keyRecorder struct {
	context.Context
	key any
}

func (r *keyRecorder) Value(key any) any {
	r.key = key
	return nil
}

// setLabels gives the goroutine the labels that a context has under labelsKey.
func (w *worker) setLabels(labels any) {
	if labels != nil || w.local.g.mayHaveLabels() {
		w.storeLabels(labels)
	}
}

func (w *worker) storeLabels(labels any) {
	w.labelContext.labels = labels
	pprof.SetGoroutineLabels(&w.labelContext)
	w.labelContext.labels = nil
}

// adoptLabels follows a nested task. The goroutine gets the labels of ctx, the wait's
// context, or keeps those of its task if ctx has none.
func (w *worker) adoptLabels(ctx context.Context) {
	if labels := ctx.Value(labelsKey); labels != nil {
		w.setLabels(labels)
	}
}

// getInheritedContext returns a context with the current task's labels, for work that it forks.
func (w *worker) getInheritedContext() context.Context {
	switch {
	case w.frame.traceContext != nil:
		return w.frame.traceContext
	case w.frame.labels != nil:
		return &labelContext{context.Background(), w.frame.labels}
	}
	return context.Background()
}
