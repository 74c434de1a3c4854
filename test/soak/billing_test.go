//go:build unix

package soak_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/ledger"
)

const (
	soldMethod = "StreamSold"
	// A customer has a plan's count, and a wallet with one top-up. Every message is spent from both.
	planCount, topUp = 2000, 400
	buyers           = 6
	largestMessage   = 2
	// ledgerMaxWait is short, so that an outage goes past it.
	ledgerMaxWait = time.Second
)

var soldRules = []string{"plan", "wallet"}

func soldPolicy() (policy string) {
	for i, count := range []int{planCount, 0} {
		policy += fmt.Sprintf(`rate_limit: {name: %q key: "request.phone" metered: true cost: "%d" wait: "100ms" spend: "response.used"
			labels: {key: "stream" value: "request.id"} limit: {count: %d resets_at: "'%d-01-01T00:00:00Z'"}} `,
			soldRules[i], reservation, count, time.Now().Year()+2)
	}
	return policy
}

func openLedger(url string) (*ledger.Postgres, error) {
	db, err := sql.Open(pgtest.Driver, url)
	if err != nil {
		return nil, err
	}
	return ledger.NewPostgres(db, ledger.Options{Timeout: expect.Timeout, MaxWait: ledgerMaxWait, Logger: slog.New(slog.DiscardHandler)})
}

// sell sends N messages of one or two units, with a pause after each.
func sell(ctx context.Context, req *rig.Request) error {
	between, _ := time.ParseDuration(rig.Header(ctx, workHeader))
	for i := range req.GetN() {
		if err := rig.SendResponse(ctx, &rig.Response{Used: 1 + i%largestMessage}); err != nil {
			return err
		}
		time.Sleep(between)
	}
	return nil
}

// TestSoakLedger kills replicas, empties Redis and stops PostgreSQL, and audits the ledger against what clients received.
func TestSoakLedger(t *testing.T) {
	t.Parallel()
	duration := soakDuration(t)
	t.Run("redis", func(t *testing.T) {
		t.Parallel()
		server := redistest.Start(t)
		soakLedger(t, server.Endpoint, duration, func() {
			server.Stop(t)
			server.Restart(t)
		})
	})
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		cluster := redistest.StartCluster(t)
		soakLedger(t, cluster.Endpoint, duration, func() {
			for shard := range 3 {
				expect.NoError(t, cluster.Master(shard).Client(t).FlushAll(t.Context()).Err())
			}
		})
	})
}

// A market is the fleet with a ledger, its customers and their faults.
type market struct {
	*fleet
	postgres   *pgtest.Server
	db         *sql.DB
	ops        *admin.Admin
	emptyRedis func()

	lives   [serverCount]atomic.Pointer[life]
	serial  atomic.Int64
	running sync.WaitGroup

	mu        sync.Mutex
	sales     []*sale
	customers []string
	losses    []time.Time // when Redis or a replica lost what it knew
}

func soakLedger(t *testing.T, redis redistest.Endpoint, duration time.Duration, emptyRedis func()) {
	m := openMarket(t, redis, emptyRedis)
	m.enrol("spent")
	expect.Await(t, "a wallet to run out", func() bool { return m.buy(0, "spent", 1000, 0).outcome == rig.Limited })
	m.enrol("paid")

	stop := m.startBuyers()
	rounds := 0
	for begin := time.Now(); time.Since(begin) < duration; rounds++ {
		m.round(rounds)
	}
	stop()

	a := m.audit()
	t.Logf("in %d rounds: %+v", rounds, a)
	if a.Killed == 0 || a.Exact < 20 || a.RanOut == 0 {
		t.Error("the soak proves nothing: it lacks a killed stream, finished ones, or a wallet that ran out")
	}
	m.awaitCounters(false)
	m.empty()
	m.awaitCounters(true)
}

func openMarket(t *testing.T, redis redistest.Endpoint, emptyRedis func()) *market {
	m := &market{postgres: pgtest.Start(t), emptyRedis: emptyRedis}
	url := m.postgres.NewDatabase(t)
	m.db = pgtest.Open(t, url)
	book, err := ledger.NewPostgres(m.db, ledger.Options{Timeout: expect.Timeout, Logger: slog.New(slog.DiscardHandler)})
	expect.NoError(t, err)
	expect.NoError(t, book.Migrate(t.Context()))

	methods := rig.Methods{soldMethod: soldPolicy()}
	m.fleet = newFleet(t, config{Redis: redis, Postgres: url, StoreTimeout: redislink.DefaultTimeout}, shortLease)
	m.config.Descriptors = methods.Compile(t)
	m.behindProxies().start()
	for i := range m.lives {
		m.lives[i].Store(&life{client: m.client(i)})
	}
	m.ops = rig.Start(t, methods, nil, interceptor.WithRedis(redis.Client(t)), interceptor.WithLedger(book)).Guard.Admin()
	return m
}

// deliver repeats a customer's one top-up until it is accepted, as a payment provider would.
func (m *market) deliver(customer string) (done admin.Adjusted, err error) {
	err = expect.Retry("a top-up", func(ctx context.Context) (err error) {
		done, err = m.ops.Grant(ctx, admin.Target{Rule: "wallet", Key: []string{customer}}, admin.Adjustment{ID: "payment", Units: topUp, UntilUsed: true})
		return err
	})
	return done, err
}

func (m *market) enrol(customer string) {
	if _, err := m.deliver(customer); err != nil {
		m.t.Error(err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.customers = append(m.customers, customer)
}

// buy reads a stream to its end.
func (m *market) buy(server int, customer string, messages int, between time.Duration) *sale {
	s := &sale{name: fmt.Sprint(m.serial.Add(1)), customer: customer, life: m.lives[server].Load(), began: time.Now()}
	s.life.streams.Add(1)
	defer s.life.streams.Add(-1)
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(m.t.Context(), workHeader, between.String()), 2*expect.Timeout)
	defer cancel()
	stream, err := s.life.client.Conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, rig.FullMethod(soldMethod))
	if err == nil {
		_ = stream.SendMsg(&rig.Request{Id: s.name, Phone: customer, N: int64(messages)}) // a failure shows in RecvMsg
	}
	for err == nil {
		var response rig.Response
		if err = stream.RecvMsg(&response); err == nil {
			s.received = append(s.received, receipt{time.Now(), response.GetUsed()})
		}
	}
	switch reason := guardtest.RefusalOf(err).Reason; {
	case errors.Is(err, io.EOF):
		s.outcome = rig.OK
	case reason == interceptor.ReasonCostExceedsLimit: // an empty wallet
		s.outcome = rig.Limited
	case reason != "":
		s.outcome = string(reason)
	default:
		s.outcome, s.cut = status.Code(err).String(), true
	}
	s.ended = time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sales = append(m.sales, s)
	return s
}

// startBuyers has pairs of callers use up one customer's wallet after another.
func (m *market) startBuyers() (stop func()) {
	ctx, cancel := context.WithCancel(m.t.Context())
	for pair := range buyers / 2 {
		m.running.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				customer := fmt.Sprint(pair, "-", n)
				m.enrol(customer)
				var both sync.WaitGroup
				for range 2 {
					both.Go(func() {
						for ctx.Err() == nil && m.buy(rand.IntN(serverCount), customer, 1+rand.IntN(40), pause).outcome != rig.Limited {
							time.Sleep(5 * pause)
						}
					})
				}
				both.Wait()
			}
		})
	}
	stop = func() { cancel(); m.running.Wait() }
	m.t.Cleanup(stop)
	return stop
}

func (m *market) round(n int) {
	victim := n % serverCount
	m.atProxies(func(p *redistest.Proxy) { p.LoseReplies(lossRate, rand.Uint64()) })
	for _, p := range m.servers[victim].proxies {
		p.Silence()
	}
	time.Sleep(2 * redislink.DefaultTimeout)
	m.atProxies((*redistest.Proxy).Restore)
	m.awaitServing()

	// The stream runs for longer than the audit lets a crash lose.
	long := fmt.Sprint("long-", n)
	m.enrol(long)
	m.running.Go(func() { m.buy(victim, long, topUp, 50*time.Millisecond) })
	time.Sleep(crashLoss + slack + time.Second)
	m.kill(victim, time.Time{})

	m.empty()
	m.awaitServing()

	steady := fmt.Sprint("steady-", n)
	m.enrol(steady)
	stopped := time.Now()
	m.postgres.Stop()
	expect.Await(m.t, "calls to be refused without the ledger", func() bool {
		return m.buy((victim+1)%serverCount, steady, 1, 50*time.Millisecond).outcome == rig.Unavailable
	})
	time.Sleep(time.Until(stopped.Add(ledgerMaxWait)))
	m.kill((victim+2)%serverCount, stopped)
	m.postgres.Restart(m.t)
	m.awaitServing()
}

func (m *market) atProxies(fault func(*redistest.Proxy)) {
	for i := range m.servers {
		for _, p := range m.servers[i].proxies {
			fault(p)
		}
	}
}

func (m *market) lose() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.losses = append(m.losses, time.Now())
}

func (m *market) empty() {
	m.lose()
	m.emptyRedis()
	m.lose()
}

// kill takes the time since which PostgreSQL has been down, or zero.
func (m *market) kill(server int, outage time.Time) {
	l := m.lives[server].Load()
	m.mu.Lock()
	l.killed, l.outage = time.Now(), outage
	m.mu.Unlock()
	m.lose()
	m.servers[server].process.Kill()
	expect.Await(m.t, "clients to read what was sent", func() bool { return l.streams.Load() == 0 })
	l.client.Close()
	m.servers[server].process = nil
	m.restart(server)
	m.lives[server].Store(&life{client: m.client(server)})
}

// awaitServing waits until each server serves a paid-up customer and has no rows left from before.
// Whatever has happened, a spent customer stays refused, and their top-up is a duplicate.
func (m *market) awaitServing() {
	paid := fmt.Sprint("paid-", m.serial.Add(1))
	m.enrol(paid)
	for server := range serverCount {
		var served *sale
		expect.Await(m.t, "a paid-up customer to be served", func() bool {
			if served = m.buy(server, paid, 1, 0); served.outcome == rig.Limited {
				m.t.Error("a paid-up customer was refused")
			}
			return served.outcome == rig.OK
		})
		expect.NoError(m.t, expect.Retry("the call's rows", func(ctx context.Context) error {
			return m.db.QueryRowContext(ctx, `SELECT 1 FROM protoguard_usage WHERE labels ->> 'stream' = $1`, served.name).Scan(new(int))
		}))
		if s := m.buy(server, "spent", 2, 0); s.outcome == rig.OK {
			m.t.Error("a spent customer was served")
		}
		if s := m.buy(server, "paid", 0, 0); s.outcome == rig.Limited {
			m.t.Error("a wallet lost its top-up")
		}
	}
	if done, err := m.deliver("spent"); err != nil || !done.Duplicate {
		m.t.Errorf("a top-up that was delivered again: %+v, %v", done, err)
	}
}
