package redistest

import (
	"context"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
)

// A Proxy relays plain RESP to Redis and injects faults. It is safe for
// concurrent use.
type Proxy struct {
	Addr string

	t          testing.TB
	goroutines sync.WaitGroup

	mu       sync.Mutex
	changed  sync.Cond // of holding and of each relay's cut
	routes   map[string]*route
	relays   map[*relay]struct{}
	releases []func()

	refusing, silent, holding bool
	loseAt                    int // the value of scripts whose reply is lost
	lossRate                  float64
	dice                      *rand.Rand
	bytesPerSecond            int
	up, down                  direction

	ignored       []byte
	commands      map[string]int
	batches       map[string]struct{}
	scripts, lost int
}

// RoutingTrial is in the keys with which a link first finds out how scripts are
// routed. A Proxy leaves those commands out of its counts.
const RoutingTrial = ":trial"

// PartitionsRecord is in the key that a link reads before its first call, and that a
// server polls. A Proxy ignores those commands too.
const PartitionsRecord = ":o1:partitions:"

// A direction is one way through the Proxy, for all connections.
type direction struct {
	delay  time.Duration
	bytes  int
	freeAt time.Time
}

// A route is the listener for one server.
type route struct {
	addr     string
	listener net.Listener // nil while refusing
}

// NewProxy starts a proxy to addr that ends with the test.
func NewProxy(t testing.TB, addr string) *Proxy {
	t.Helper()
	p := &Proxy{t: t, routes: map[string]*route{}, relays: map[*relay]struct{}{}, commands: map[string]int{}, batches: map[string]struct{}{}}
	p.changed.L = &p.mu
	t.Cleanup(func() {
		p.Refuse()
		p.goroutines.Wait()
		p.set(func() {
			for _, release := range p.releases {
				release()
			}
		})
	})
	var err error
	p.Addr, err = p.route(addr)
	expect.NoError(t, err)
	return p
}

// Client returns a client of Addr on default options, closed with the test.
func (p *Proxy) Client(t testing.TB) redis.UniversalClient {
	t.Helper()
	return Endpoint{Addrs: []string{p.Addr}}.Client(t)
}

// Through returns a new Proxy, and a client that reaches every node of a
// deployment through it, be that a Cluster or Sentinels.
func Through(t testing.TB, e Endpoint, changes ...func(*redis.UniversalOptions)) (*Proxy, redis.UniversalClient) {
	t.Helper()
	p := NewProxy(t, e.Addrs[0])
	dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
		addr, err := p.route(addr)
		if err != nil {
			return nil, err
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	return p, e.Client(t, slices.Insert(changes, 0, func(opts *redis.UniversalOptions) { opts.Dialer = dial })...)
}

// LoseReply lets Redis run the nth script from now, counting from 1, and cuts
// its connection in place of the reply, so that go-redis sends it again.
func (p *Proxy) LoseReply(n int) { p.set(func() { p.loseAt = p.scripts + n }) }

// LoseReplies does the same to each script with the given probability.
func (p *Proxy) LoseReplies(probability float64, seed uint64) {
	p.set(func() { p.lossRate, p.dice = probability, rand.New(rand.NewPCG(seed, 0)) })
}

// Cut closes every open connection. New ones are accepted.
func (p *Proxy) Cut() { p.set(p.cutAll) }

// Refuse closes every connection and stops listening, until Restore.
func (p *Proxy) Refuse() {
	p.set(func() {
		p.refusing = true
		for _, r := range p.routes {
			if r.listener != nil {
				_ = r.listener.Close()
				r.listener = nil
			}
		}
		p.cutAll()
	})
}

// Silence accepts connections but drops all that is sent, until Restore.
func (p *Proxy) Silence() { p.set(func() { p.silent = true }) }

// HoldReplies lets Redis run commands but keeps the replies back, until Restore.
func (p *Proxy) HoldReplies() { p.set(func() { p.holding = true }) }

// Delay adds latency to each direction without limiting throughput. An idle Go
// process sleeps in whole milliseconds, so use (0, 1ms) for a 1ms round trip.
func (p *Proxy) Delay(toRedis, fromRedis time.Duration) {
	p.set(func() { p.up.delay, p.down.delay = toRedis, fromRedis })
}

// Throttle limits each direction, over all connections.
func (p *Proxy) Throttle(bytesPerSecond int) { p.set(func() { p.bytesPerSecond = bytesPerSecond }) }

// Bytes returns how much has been passed to Redis, and back.
func (p *Proxy) Bytes() (toRedis, fromRedis int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.up.bytes, p.down.bytes
}

// Restore ends every fault. Connections that lost data to Silence are cut.
func (p *Proxy) Restore() {
	p.set(func() {
		p.refusing, p.silent, p.holding = false, false, false
		p.up.delay, p.down.delay, p.loseAt, p.lossRate, p.bytesPerSecond = 0, 0, 0, 0, 0
		for r := range p.relays {
			if r.damaged {
				r.cutLocked()
			}
		}
		for target, r := range p.routes {
			if err := p.listen(target, r); err != nil {
				p.t.Errorf("redistest: %v", err)
			}
		}
	})
}

// Ignore leaves commands that contain text out of all counts, and spares their
// replies. It is for polls, which come at any time.
func (p *Proxy) Ignore(text string) { p.set(func() { p.ignored = []byte(text) }) }

// Commands returns how many commands of the given names were passed to Redis.
// With no name it counts all, the connections' handshakes included.
func (p *Proxy) Commands(names ...string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	total := 0
	for name, n := range p.commands {
		if len(names) == 0 || slices.ContainsFunc(names, func(wanted string) bool { return strings.EqualFold(wanted, name) }) {
			total += n
		}
	}
	return total
}

// Scripts returns how many scripts Redis has run, whatever became of the
// replies. NOSCRIPT and redirections do not count.
func (p *Proxy) Scripts() int { return locked(&p.mu, &p.scripts) }

// Batches returns how many scripts links have sent for calls. A slow reply sets off
// a second copy and a probe; unlike Scripts, it counts neither, so it can be exact.
func (p *Proxy) Batches() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.batches)
}

// Lost returns how many replies LoseReply and LoseReplies have lost.
func (p *Proxy) Lost() int { return locked(&p.mu, &p.lost) }

func (p *Proxy) set(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.changed.Broadcast()
}

func (p *Proxy) cutAll() {
	for r := range p.relays {
		r.cutLocked()
	}
}

// route returns the address that leads to target.
func (p *Proxy) route(target string) (string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.routes[target] == nil {
		port, err := proctest.ReservePort(func(release func()) { p.releases = append(p.releases, release) })
		if err != nil {
			return "", err
		}
		p.routes[target] = &route{addr: proctest.Address(port)}
	}
	return p.routes[target].addr, p.listen(target, p.routes[target])
}

func (p *Proxy) listen(target string, r *route) error {
	if p.refusing || r.listener != nil {
		return nil
	}
	// A child that is starting may still hold the listener that Refuse closed.
	if err := expect.Retry("the proxy's port", func(context.Context) (err error) {
		r.listener, err = net.Listen("tcp", r.addr)
		return err
	}); err != nil {
		return err
	}
	accept(r.listener, &p.goroutines, func(client net.Conn) { p.serve(client, target) })
	return nil
}

// accept serves each connection in a goroutine of the group, until the listener closes.
func accept(listener net.Listener, group *sync.WaitGroup, serve func(net.Conn)) {
	group.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			group.Go(func() { serve(client) })
		}
	})
}
