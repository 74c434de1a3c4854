package redislink

import (
	"bufio"
	"context"
	"math/rand/v2"
	"net"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/retry"
)

// A ping asks the node whether it is there while the client has no connection to
// ask on. It dials one of its own and skips the handshake, since a slow credentials
// provider or a pool that is in use look just like silence from outside. Redis
// answers a stranger too, if only with NOAUTH. The lane's mutex guards the fields.
type ping struct {
	stop                context.CancelFunc
	heard               time.Duration // the latest sign of life, or the start
	connected, answered bool
	err                 error
}

// The caller of startPing, stopPing and pingAnswered holds l.mu.

func (l *lane) startPing() {
	ctx, stop := context.WithCancel(l.link.life)
	p := &ping{stop: stop, heard: l.clock}
	l.ping = p
	if l.link.redis.Single == nil && l.link.redis.Cluster == nil {
		return // a wrapper hides the address, so the ping stays unanswered
	}
	l.link.goroutines.Go(func() {
		for {
			err := l.keepPinging(ctx, p)
			l.mu.Lock()
			p.answered, p.err = false, err
			l.mu.Unlock()
			if !retry.Sleep(ctx, l.link.opts.Timeout/4) {
				return
			}
		}
	})
}

func (l *lane) stopPing() {
	if l.ping != nil {
		l.ping.stop()
		l.ping = nil
	}
}

func (l *lane) pingAnswered() bool { return l.ping != nil && l.ping.answered }

func (l *lane) keepPinging(ctx context.Context, p *ping) error {
	conn, err := l.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	l.mu.Lock()
	if !p.connected { // it restarts the clock once: a frozen server's kernel accepts too
		p.connected, p.heard = true, l.clock
	}
	l.mu.Unlock()

	for replies := bufio.NewReader(conn); ; {
		if _, err := conn.Write([]byte("*1\r\n$4\r\nPING\r\n")); err != nil {
			return err
		}
		if _, err := replies.ReadSlice('\n'); err != nil {
			return err
		}
		l.mu.Lock()
		p.answered, p.heard, p.err = true, l.clock, nil
		l.mu.Unlock()
		if !retry.Sleep(ctx, l.link.opts.Timeout/8) {
			return ctx.Err()
		}
	}
}

// dial connects to the lane's node as the client would.
func (l *lane) dial(ctx context.Context) (net.Conn, error) {
	if cluster := l.link.redis.Cluster; cluster != nil && l.index == 0 { // the client may not know the masters yet
		if opts := cluster.Options(); len(opts.Addrs) > 0 {
			dial := opts.Dialer
			if dial == nil {
				dial = redis.NewDialer(&redis.Options{TLSConfig: opts.TLSConfig, DialTimeout: opts.DialTimeout})
			}
			return dial(ctx, "tcp", opts.Addrs[rand.N(len(opts.Addrs))])
		}
	}
	node, err := l.link.redis.Node(ctx, l.anySlot())
	if err != nil {
		return nil, err
	}
	opts := node.Options()
	return opts.Dialer(ctx, opts.Network, opts.Addr)
}
