package redislink

import (
	"context"
	_ "embed"
	"errors"
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
)

//go:embed doubt.lua
var doubtLua string

// A Fate is what became of an operation whose caller got an error.
type Fate uint8

const (
	// Unknown is final: the receipt has expired, or the link has closed.
	Unknown Fate = iota
	// Ran means that the operation has been given its reply.
	Ran
	// NeverRan means that no copy of the operation has run, and none will.
	NeverRan
)

const (
	// A receipt outlasts any second copy of its command.
	receiptLife = time.Minute
	// One that is asked about outlasts an outage too.
	longReceiptLife = 15 * time.Minute
)

// tell reports the fate of a job whose caller got an error.
func (l *Link) tell(j *job, fate Fate) {
	if fate == Ran || j.program.resolve {
		l.goroutines.Go(func() { j.program.late(j, fate) })
	}
}

// resolve reads the receipt of a command that may have run, for as long as it takes
// Redis to answer, and tells the program what became of each job.
func (l *Link) resolve(c *command) {
	fate, began := Unknown, c.jobs[0].queued
	tell := func(context.Context, bool) {
		for _, j := range c.jobs {
			l.tell(j, fate)
		}
	}
	task := retry.Task{For: longReceiptLife, MaxPause: probeInterval, End: tell, Try: func(ctx context.Context) bool {
		reply, err := l.askReceipt(ctx, c)
		switch {
		case err != nil:
			return errors.Is(err, ErrClosed)
		case reply != "" && c.decode(reply) == nil:
			fate = Ran
		case reply == "" && sinceEpoch()-began < longReceiptLife:
			fate = NeverRan
		}
		return true
	}}
	if !l.retries.Go(maxRetries, task) {
		tell(l.life, false)
	}
}

func (l *Link) askReceipt(ctx context.Context, c *command) (string, error) {
	if err := l.lanes[l.slotNodes[c.slot].Load()].refusal(); err != nil {
		return "", err
	}
	type answer struct {
		reply string
		err   error
	}
	answered := make(chan answer, 1) // go-redis's reads ignore ctx, and Close must not wait for them
	go func() {
		reply, err := l.redis.Client.Eval(ctx, doubtLua, []string{c.receipt}, string(c.number[:]), longReceiptLife.Milliseconds()).Text()
		answered <- answer{reply, err}
	}()
	select {
	case a := <-answered:
		return a.reply, a.err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}
