package redislink

import (
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
)

var (
	//go:embed prelude.lua
	preludeLua string
	//go:embed procedure.lua
	procedureLua string

	errMalformed = errors.New("malformed reply from Redis")
	errAgain     = errors.New("the call is to be sent again")
)

var (
	// ErrScript marks a call whose apply raised an error. What it wrote before stands.
	ErrScript = errors.New("script failed")
	// ErrCrossSlot comes with [ErrNotSent] where a call's keys lie in different slots.
	ErrCrossSlot = errors.New("the keys do not share a slot")
)

// Lua unpacks no more than 8000 values, and miniredis about 5000. More would
// fail the whole batch, halfway through.
const maxCallWidth = 4096

// A Procedure is a script written for one call, and run for many at once.
type Procedure struct {
	link    *Link
	batcher *Batcher[*invocation]
	lua     string
	pairs   sync.Map // for followedBy

	partitioned bool
}

// A Call is one use of a Procedure.
type Call struct {
	// Keys, at least one, all lie in one [Link.Slot].
	Keys []string
	Args []string
	// Durable asks for acknowledgement by the configured number of replicas.
	Durable bool
	// Urgent is as in [Route].
	Urgent bool
	// Late, if set, gets the reply of a call that ran although Run returned an
	// error, in a goroutine of its own.
	Late func(reply []string)
	// Then, if set, runs in the same script where it can.
	Then *Sequel

	thenKeys []string // the sequel's, in their partitions
}

func (c *Call) width() int { return max(len(c.Keys), len(c.Args)) }

func (c *Call) size() (bytes int) {
	for _, arg := range c.Args {
		bytes += len(arg)
	}
	return bytes
}

type invocation struct {
	Call
	large bool // it travels with the large values, so its reply may be one

	reply []string
	err   error
	size  int // with errAgain: of the reply that had no room
}

// NewProcedure takes Lua that defines apply(keys, args, now), which returns an
// array of strings; now is Redis's time in microseconds. It may use what
// prelude.lua defines, and return true as well for [Sequel.IfGranted].
func (l *Link) NewProcedure(lua string) *Procedure {
	channel := l.redis.Namespace.Channel()
	return &Procedure{link: l, lua: lua, batcher: NewBatcher(l, Program[*invocation]{
		Lua: "local MOVED = '" + Moved + "'\n" + preludeLua + "\n" + lua + "\n" + procedureLua,
		Encode: func(calls []*invocation, keys []string, args []any) ([]string, []any) {
			shape := make([]byte, 0, 5*len(calls))
			for _, c := range calls {
				shape = binary.BigEndian.AppendUint16(shape, uint16(len(c.Keys)))
				shape = binary.BigEndian.AppendUint16(shape, uint16(len(c.Args)))
				if shape = append(shape, 0); c.large {
					shape[len(shape)-1] = 1
				}
			}
			args = append(args, &channel, shape)
			for _, c := range calls {
				keys = append(keys, c.Keys...)
				for i := range c.Args {
					args = append(args, &c.Args[i])
				}
			}
			return keys, args
		},
		Decode: decodeReplies,
		Late: func(c *invocation, _ Fate) {
			if c.Late != nil && c.err == nil {
				c.Late(c.reply)
			}
		},
	})}
}

// Run returns what apply returned. The strings share memory with the whole
// batch's reply, so clone one that is kept for long. After an error, the call's
// Keys and Args may still be read.
func (p *Procedure) Run(ctx context.Context, call Call) ([]string, error) {
	if call.Then != nil {
		call.thenKeys = call.Then.call.Keys
	}
	if p.partitioned {
		return p.runInPartition(ctx, call)
	}
	return p.run(ctx, call)
}

func (p *Procedure) run(ctx context.Context, call Call) ([]string, error) {
	if len(call.Keys) == 0 || call.width() > maxCallWidth {
		return nil, fmt.Errorf("%w: %d keys and %d arguments", ErrNotSent, len(call.Keys), len(call.Args))
	}
	if err := p.link.Await(ctx); err != nil {
		return nil, err
	}
	if !p.link.allIn(p.link.Slot(call.Keys[0]), call.Keys[1:]) {
		return nil, notSent(ErrCrossSlot)
	}
	if p.carries(call) {
		return p.runWithSequel(ctx, call)
	}
	return p.send(ctx, call)
}

func (l *Link) allIn(slot int, keys []string) bool {
	return !slices.ContainsFunc(keys, func(key string) bool { return l.Slot(key) != slot })
}

func (p *Procedure) send(ctx context.Context, call Call) ([]string, error) {
	route := Route{Slot: p.link.Slot(call.Keys[0]), Weight: len(call.Keys), Bytes: call.size(), Durable: call.Durable, Urgent: call.Urgent}
	for large := false; ; {
		c := &invocation{Call: call, large: large}
		if err := p.batcher.Do(ctx, c, route); err != nil {
			return nil, err
		}
		if !errors.Is(c.err, errAgain) {
			return c.reply, c.err
		}
		if c.size > 0 {
			large, route.Bytes = true, max(route.Bytes, c.size, largeValue)
		}
	}
}

// decodeReplies reads the framing that procedure.lua writes.
func decodeReplies(calls []*invocation, reply string) error {
	number := func() (int, bool) {
		if len(reply) < 4 {
			return 0, false
		}
		n := int(reply[0])<<24 | int(reply[1])<<16 | int(reply[2])<<8 | int(reply[3])
		reply = reply[4:]
		return n, n >= 0 && n <= len(reply)+1
	}
	fields := make([]string, 0, 2*len(calls))
	for _, c := range calls {
		count, ok := number()
		if !ok {
			return errMalformed
		}
		// The count is one more than the fields; zero announces an error's text.
		failed, first := count == 0, len(fields)
		if failed {
			count = 2
		}
		for range count - 1 {
			n, ok := number()
			if !ok || n > len(reply) {
				return errMalformed
			}
			fields, reply = append(fields, reply[:n]), reply[n:]
		}
		if !failed {
			c.reply = fields[first:len(fields):len(fields)]
		} else if size, again := strings.CutPrefix(fields[first], "AGAIN "); again {
			c.err = errAgain
			c.size, _ = strconv.Atoi(size) // without one, the call is merely repeated
		} else {
			c.err = fmt.Errorf("%w: %s", ErrScript, fields[first])
		}
	}
	return nil
}
