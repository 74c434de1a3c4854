// Package retry repeats, in the background, the writes that a store failed to take.
package retry

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/ground/drain"
)

const firstPause = 10 * time.Millisecond

// A Task is one write to repeat.
type Task struct {
	// Try reports whether the task is done. Its context ends when the Pool gives up.
	Try func(ctx context.Context) bool
	// For is how long to keep trying, and MaxPause the longest pause between two tries.
	For, MaxPause time.Duration
	// End, if set, follows the last try. Close waits for it.
	End func(ctx context.Context, done bool)
}

// A Pool runs tasks, each in a goroutine of its own.
type Pool struct {
	life  context.Context
	stop  context.CancelFunc
	mu    sync.Mutex // keeps the limit exact
	tasks drain.Group
}

// NewPool returns a Pool without tasks.
func NewPool() *Pool {
	p := &Pool{}
	p.life, p.stop = context.WithCancel(context.Background())
	return p
}

// Go starts t, unless the Pool is closed or already runs limit tasks.
func (p *Pool) Go(limit int, t Task) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.tasks.Len() < limit && p.tasks.Go(func() {
		if done := p.run(t); t.End != nil {
			t.End(p.life, done)
		}
	})
}

// Len returns how many tasks are running.
func (p *Pool) Len() int { return p.tasks.Len() }

// run doubles its pauses, and jitters them so that replicas do not all return to a store at once.
func (p *Pool) run(t Task) bool {
	start := time.Now()
	for pause := firstPause; !t.Try(p.life); pause *= 2 {
		if time.Since(start) >= t.For {
			return false
		}
		pause = max(min(pause, t.MaxPause), time.Millisecond)
		if !Sleep(p.life, pause/2+rand.N(pause/2)) {
			return false
		}
	}
	return true
}

// Sleep pauses between two tries. It reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Close refuses new tasks, and lets the others go on until grace ends. It returns when none is running.
func (p *Pool) Close(grace context.Context) {
	p.tasks.Wait(grace)
	p.stop()
	p.tasks.Wait(context.Background())
}
