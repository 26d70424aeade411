package gmp

import (
	"context"

	"github.com/puzpuzpuz/xsync/v4"
)

// A Keyed runs the tasks of one key one at a time, in the order accepted, and
// those of different keys in parallel. A busy key delays no task of another, unless
// its backlog fills the executor's queue, which [WithKeyQueueSize] prevents. An idle
// key costs no memory. A panic or [runtime.Goexit] in a task does not stop its key.
//
// Its tasks are the executor's: wait for them with [Executor.Wait] or [Executor.Close].
// To retry one after a delay, submit it again from a task given to [Executor.GoAfter].
type Keyed[K comparable] struct {
	executor *Executor
	keyedConfig
	keys *xsync.Map[K, *keyState[K]] // The keys that have a task.
}

type keyedConfig struct{ limit, queueSize int }

// A keyState is a key's limiter, which removes it from the map when the key becomes idle.
type keyState[K comparable] struct {
	limiter
	keyed        *Keyed[K]
	key          K
	lastReleased [1]headerTask // A key has at most one task that is queued.
}

func (k *keyState[K]) removeLimiter() { k.keyed.keys.Delete(k.key) }

// A KeyedOption configures [NewKeyed]. The zero KeyedOption changes nothing.
type KeyedOption struct{ apply func(*keyedConfig) }

// WithKeyLimit lets up to n tasks of one key be in flight at once. They still start
// in the order accepted. The default is 1.
func WithKeyLimit(n int) KeyedOption {
	checkLimit("WithKeyLimit", "n", n)
	return KeyedOption{func(c *keyedConfig) { c.limit = n }}
}

// WithKeyQueueSize bounds the tasks that wait behind one key. Past it [Keyed.Go]
// waits, in arrival order, and [Keyed.TryGo] rejects, for that key alone. By default
// only the executor's queue size bounds them.
func WithKeyQueueSize(n int) KeyedOption {
	checkAtLeast("WithKeyQueueSize", "n", n, 0)
	return KeyedOption{func(c *keyedConfig) { c.queueSize = n }}
}

// NewKeyed returns a Keyed whose tasks run on e.
func NewKeyed[K comparable](e *Executor, opts ...KeyedOption) *Keyed[K] {
	e.checkInitialized()
	k := &Keyed[K]{executor: e, limit: 1, queueSize: Unbounded, keys: xsync.NewMap[K, *keyState[K]]()}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&k.keyedConfig)
		}
	}
	return k
}

// Go submits a task for key, as [Executor.Go] does. Tasks that wait for their key
// count toward the executor's queue size, but a task whose key is idle is accepted
// whenever it could start.
func (k *Keyed[K]) Go(key K, task func()) error {
	l := k.checkArgs(context.Background(), key, task == nil, "Keyed.Go")
	return k.submit(context.Background(), key, addHeader(l, funcTask(task)), 0)
}

// TryGo is like [Keyed.Go], but returns [ErrFull] where that would wait.
func (k *Keyed[K]) TryGo(key K, task func()) error {
	l := k.checkArgs(context.Background(), key, task == nil, "Keyed.TryGo")
	return k.submit(context.Background(), key, addHeader(l, funcTask(task)), modeTry)
}

// GoContext is like [Keyed.Go], with a context as for [Executor.GoContext].
func (k *Keyed[K]) GoContext(ctx context.Context, key K, task func(context.Context)) error {
	t := &contextTask{fn: task}
	t.init(ctx, k.checkArgs(ctx, key, task == nil, "Keyed.GoContext"), t)
	return k.submit(ctx, key, t, 0)
}

// SubmitKeyed is [Submit] for a task of key. The future always completes, so a consumer
// can ack or nack every event. A task that waits for it may run the key's earlier tasks.
func SubmitKeyed[K comparable, T any](ctx context.Context, k *Keyed[K], key K, task func(context.Context) (T, error)) *Future[T] {
	f := newFuture(ctx, k.checkArgs(ctx, key, task == nil, "SubmitKeyed"), task)
	_ = k.submit(ctx, key, f, 0) // The future has the error.
	return f
}

// checkArgs returns the executor's lane.
func (k *Keyed[K]) checkArgs(ctx context.Context, key K, isFuncNil bool, caller string) *lane {
	if k == nil || k.executor == nil {
		panic("gmp: nil or zero Keyed; make one with NewKeyed")
	}
	k.executor.checkArgs(ctx, isFuncNil, caller)
	if key != key { // This is true of NaN. It also panics now, with no lock held, if key is not comparable.
		panic("gmp: " + caller + ": the key is not equal to itself")
	}
	return &k.executor.lane
}

// submit finishes t if it is rejected.
func (k *Keyed[K]) submit(ctx context.Context, key K, t headerTask, mode submitMode) error {
	l := &k.executor.lane
	err := ctx.Err()
	if err != nil {
		err = l.reject(t, err)
	} else {
		canceled := l.prepareToSubmit(ctx, mode)
		err = k.lockKey(key).unlockAndSubmit(ctx, canceled, t, mode)
	}
	if err != nil {
		t.finish(nil, err)
	} else {
		t.getHeader().startWatch()
	}
	return err
}

// lockKey returns key's limiter, locked.
func (k *Keyed[K]) lockKey(key K) *limiter {
	for {
		state, isFound := k.keys.Load(key)
		if !isFound {
			state = &keyState[K]{keyed: k, key: key, lane: &k.executor.lane, limit: k.limit, queueSize: k.queueSize, isOrdered: k.limit > 1}
			state.owner, state.released.items = state, state.lastReleased[:]
			state, _ = k.keys.LoadOrStore(key, state)
		}
		state.mu.Lock()
		if !state.isRemoved {
			return &state.limiter
		}
		state.mu.Unlock()
	}
}
