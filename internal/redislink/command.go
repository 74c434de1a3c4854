package redislink

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
)

// A request is one run of a script, for the jobs of one program in one slot.
type request struct {
	program *program
	jobs    []*job
	decode  func(reply string) error // into the jobs' operations
	slot    int
	durable bool
	argv    []any
	receipt string // its key
	number  serialText
	inDoubt bool // an earlier copy may have run
}

// A command is one copy of a request, and what came of it.
type command struct {
	request
	serial serial
	response

	// Room for argv. Most commands of a lone caller, and on Cluster, have one key beside the receipt.
	fewKeys [2]string
	fewArgs [argKeys + 5]any
}

// A response is Redis's answer to a command.
type response struct {
	reply          string
	err            error
	unacknowledged error // it ran, but too few replicas are known to have it
}

// The places in a command's argv.
const (
	argName = iota
	argScript
	argKeyCount
	argKeys
)

func (c *command) build(f *flight, keys []string, args []any) {
	// go-redis writes a *string like a string, and a pointer needs no box.
	keys = append(c.fewKeys[:0], keys...)
	c.argv = append(slices.Grow(c.fewArgs[:0], argKeys+len(keys)+1+len(args)), "evalsha", &c.program.sha, len(keys))
	for i := range keys {
		c.argv = append(c.argv, &keys[i])
	}
	c.argv = append(append(c.argv, nil), args...)
	c.setSerial(f)
	if f.class == large { // NOSCRIPT would cost a second copy of the value
		c.sendSource()
	}
}

func (c *command) setSerial(f *flight) {
	c.serial = serial{text: c.number, flight: f}
	c.argv[argKeys+c.argv[argKeyCount].(int)] = &c.serial // build put an int there
}

func (c *command) sendSource() { c.argv[argName], c.argv[argScript] = "eval", &c.program.source }

// once is a command that go-redis does not send again. The sender does that, since
// go-redis would hold up a pipeline's other slots while it backs off.
type once struct{ *redis.StringCmd }

func (once) NoRetry() bool { return true }

func (c *command) cmd(ctx context.Context) once {
	cmd := redis.NewStringCmd(ctx, c.argv...)
	cmd.SetFirstKeyPos(argKeys)
	return once{cmd}
}

// send runs the flight's commands, in one round trip for each node.
func (l *Link) send(f *flight) {
	switch d := l.redis; {
	case f.class == large && d.Single != nil && !d.Wrapped: // the client's timeouts ignore size
		l.exchange(l.sending, d.Single.WithTimeout(l.allowance(f)), f.commands)
	case !slices.ContainsFunc(f.commands, func(c *command) bool { return c.durable }) || !d.RoutesByKey():
		l.exchange(l.sending, d.Client, f.commands)
	case d.Cluster != nil:
		l.sendToMasters(f)
	default:
		l.sendToHiddenMaster(f)
	}
}

// sendToHiddenMaster is sendToMasters for a hidden client. A lane's commands share a
// master, unless slots have just moved. Redis then redirects some, and their callers ask again.
func (l *Link) sendToHiddenMaster(f *flight) {
	err := l.redis.OnMaster(l.sending, f.commands[0].slot, func(master deployment.Conn) error {
		l.exchange(l.sending, master, f.commands)
		return nil
	})
	for _, c := range f.commands {
		c.err = cmp.Or(c.err, err)
	}
}

// sendToMasters picks each command's master, since the WAIT behind it has no key to be routed by.
func (l *Link) sendToMasters(f *flight) {
	byMaster := map[*redis.Client][]*command{}
	for _, c := range f.commands {
		var master *redis.Client
		if master, c.err = l.redis.Node(l.sending, c.slot); c.err == nil {
			byMaster[master] = append(byMaster[master], c)
		}
	}
	for master, commands := range byMaster {
		l.exchange(l.sending, master, commands)
	}
}

func (l *Link) exchange(ctx context.Context, client deployment.Conn, commands []*command) {
	if c := commands[0]; len(commands) == 1 && !c.durable {
		cmd := c.cmd(ctx)
		if c.err = client.Process(ctx, cmd); c.err == nil {
			c.reply, c.err = cmd.Result() // an asynchronous pipeliner reports only here
		}
		return
	}
	pipe, cmds, durable := client.Pipeline(), make([]once, len(commands)), false
	for i, c := range commands {
		cmds[i], durable = c.cmd(ctx), durable || c.durable
		_ = pipe.Process(ctx, cmds[i]) // only queues
	}
	var wait *redis.Cmd
	if durable {
		wait = pipe.Do(ctx, "wait", l.opts.Replicas, l.replicaWait().Milliseconds())
	}
	_, firstErr := pipe.Exec(ctx)

	var unacknowledged error
	if wait != nil {
		if n, err := wait.Int(); err != nil {
			unacknowledged = fmt.Errorf("waiting for replicas: %w", err)
		} else if n < l.opts.Replicas {
			unacknowledged = fmt.Errorf("%d of %d replicas acknowledged the write", n, l.opts.Replicas)
		}
	}
	for i, c := range commands {
		c.reply, c.err = cmds[i].Result()
		if c.err == nil && c.reply == "" { // never sent: no batch has an empty reply
			c.err = firstErr
		}
		c.unacknowledged = unacknowledged
	}
}

// replicaWait is how long Redis waits for its replicas.
func (l *Link) replicaWait() time.Duration { return max(l.opts.Timeout*3/4, time.Millisecond) }
