package faults_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func metered(budget int, rest string) rig.Methods {
	return rig.Methods{"Stream": fmt.Sprintf(`rate_limit: {name: "tokens" metered: true cost: "10" limit: {count: %d, calendar: CALENDAR_YEAR} %s}`,
		budget, rest) + hourly("calls", 1_000_000, rest)}
}

// An account adds up what handlers have spent, and what usage events have billed.
type account struct {
	spent atomic.Int64
	// A stream with the header "pause" sends its context here, and waits for resume.
	paused chan context.Context
	resume chan struct{}

	mu      sync.Mutex
	billed  map[string]int64 // by rule
	ids     map[string]bool
	periods map[int64]bool // of tokens
}

func newAccount() *account {
	return &account{
		paused: make(chan context.Context), resume: make(chan struct{}),
		billed: map[string]int64{}, ids: map[string]bool{}, periods: map[int64]bool{},
	}
}

func (a *account) hook() interceptor.Option {
	return interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) {
		a.mu.Lock()
		defer a.mu.Unlock()
		if !a.ids[e.ID] {
			a.ids[e.ID] = true
			a.billed[e.Rule] += e.Units
		}
		if e.Rule == "tokens" {
			a.periods[e.PeriodEnd.UnixMicro()] = true
		}
	})
}

func (a *account) spend(ctx context.Context, units int64) error {
	err := interceptor.Spend(ctx, "tokens", units)
	if err == nil {
		a.spent.Add(units)
	}
	return err
}

func reasonOf(err error) interceptor.Reason {
	if r, ok := errors.AsType[*interceptor.Refusal](err); ok {
		return r.Reason
	}
	return ""
}

// generate spends a unit on each of N messages.
func (a *account) generate(ctx context.Context, req *rig.Request) (*rig.Response, error) {
	for range req.GetN() {
		if err := a.spend(ctx, 1); err != nil {
			return nil, err
		}
		if err := rig.Send(ctx); err != nil {
			return nil, err
		}
	}
	if rig.Header(ctx, "pause") != "" {
		a.paused <- ctx
		<-a.resume
	}
	return nil, nil
}

// pause starts a stream that has spent n units, and returns its handler's context.
func (a *account) pause(t *testing.T, r rig.Replica, n int64) (_ context.Context, end func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.Stream(t.Context(), "Stream", &rig.Request{N: n}, -1, "pause", "yes")
	}()
	select {
	case ctx := <-a.paused:
		return ctx, func() { a.resume <- struct{}{}; <-done }
	case <-done:
		t.Fatal("the stream ended before its pause")
		return nil, nil
	}
}

// awaitBalance waits until each rule's events add up to its counter, and those of
// tokens to what was spent but for the units that went uncounted.
func (a *account) awaitBalance(t *testing.T, r rig.Replica, uncounted int64) {
	t.Helper()
	expect.NoError(t, expect.Retry("the account to balance", func(ctx context.Context) error {
		for _, rule := range []string{"tokens", "calls"} {
			usage, err := r.Guard.Admin().Usage(ctx, admin.Target{Rule: rule})
			if err != nil {
				return err
			}
			a.mu.Lock()
			billed, periods := a.billed[rule], len(a.periods)
			a.mu.Unlock()
			used, spent := usage[0].Limits[0].Used, a.spent.Load()-uncounted
			if billed != used || rule == "tokens" && billed != spent || periods != 1 {
				return fmt.Errorf("%s: %d billed and %d counted; %d tokens spent, in %d periods", rule, billed, used, spent, periods)
			}
		}
		return nil
	}))
}

func TestUsageAddsUpWhenRepliesAreLostAndClientsLeave(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, e redistest.Endpoint) {
		const budget = 1500
		a, namespace := newAccount(), ownNamespace(t)
		var replicas [2]rig.Replica
		var proxies [2]*redistest.Proxy
		for i := range replicas {
			proxy, client := rig.Through(t, e)
			replicas[i], proxies[i] = start(t, client, metered(budget, refusing), a.generate, a.hook(), namespace), proxy
		}
		var serial, left atomic.Int64
		rig.Flood(4, func(caller int) (r rig.Result) {
			for a.spent.Load() < budget && !t.Failed() {
				n := serial.Add(1)
				if proxy := proxies[caller%2]; caller < 2 && n%3 == 0 {
					proxy.Cut()
				} else if caller < 2 {
					proxy.LoseReply(1 + int(n%4))
				}
				r, _ = replicas[caller%2].Stream(t.Context(), "Stream", &rig.Request{N: 37}, 1+int(n*7%60))
				switch r.Outcome {
				case "Canceled":
					left.Add(1)
				case rig.OK, rig.Limited:
				default:
					t.Errorf("a stream ended with %s", r.Outcome)
				}
			}
			return r
		})
		a.awaitBalance(t, replicas[0], 0)
		expect.Equal(t, "spent", a.spent.Load(), budget)
		if lost := proxies[0].Lost() + proxies[1].Lost(); lost < 3 || left.Load() < 3 {
			t.Errorf("only %d replies were lost, and %d clients left", lost, left.Load())
		}
	})
}

func TestMeteringInAnOutage(t *testing.T) {
	t.Parallel()
	for policy, want := range map[string]struct{ spent, uncounted int64 }{
		"LOCAL":  {96, 0}, // the room that the replica last saw
		"ALLOW":  {200, 194},
		"REFUSE": {6, 0}, // the rest of the reservation
	} {
		for _, deployment := range []string{"redis", "cluster"} {
			t.Run(policy+" on "+deployment, func(t *testing.T) {
				t.Parallel()
				proxy, client := rig.Through(t, redistest.Shared(t, deployment))
				a, logged := newAccount(), &journal{}
				r := start(t, client, metered(100, "on_store_error: ON_STORE_ERROR_"+policy), a.generate,
					a.hook(), ownNamespace(t), logged.option(), interceptor.WithStoreTimeout(storeTimeout))
				ctx, end := a.pause(t, r, 4)
				proxy.Refuse()
				// A write that finds the outage would be in doubt, so let a read find it.
				expect.Await(t, "the outage", func() bool {
					_, _ = r.Guard.Admin().Usage(ctx, admin.Target{Rule: "tokens"})
					return len(logged.lines()) > 0
				})
				var err error
				for i := 0; i < 200 && err == nil; i++ {
					err = a.spend(ctx, 1)
				}
				expect.Equal(t, "spent in the outage", a.spent.Load()-4, want.spent)
				if policy == "REFUSE" {
					expect.Equal(t, "the reason", reasonOf(err), interceptor.ReasonStoreUnavailable)
				}
				end()
				proxy.Restore()
				a.awaitBalance(t, r, want.uncounted)
			})
		}
	}
}

func TestAReservationOutlastsTheOutageThatGaveIt(t *testing.T) {
	t.Parallel()
	proxy, client := rig.Through(t, redistest.Shared(t, "redis"))
	a, logged := newAccount(), &journal{}
	r := start(t, client, metered(100, local), a.generate, a.hook(), ownNamespace(t), logged.option(), interceptor.WithStoreTimeout(storeTimeout))
	refunded, endRefunded := a.pause(t, r, 3)
	proxy.Refuse()
	expect.Await(t, "the outage", func() bool {
		_, _ = r.Guard.Admin().Usage(refunded, admin.Target{Rule: "tokens"})
		return len(logged.lines()) > 0
	})
	endRefunded()
	ctx, end := a.pause(t, r, 14)
	proxy.Restore()
	expect.Await(t, "Redis", func() bool {
		_, err := r.Guard.Admin().Usage(ctx, admin.Target{Rule: "tokens"})
		return err == nil
	})
	for range 25 {
		expect.NoError(t, a.spend(ctx, 1))
	}
	end()
	a.awaitBalance(t, r, 0)
}

func TestOverloadRefusesASpendThatNeedsRedis(t *testing.T) {
	t.Parallel()
	var hanging atomic.Bool
	release := make(chan struct{})
	proxy, client := redistest.Through(t, redistest.Start(t).Endpoint, func(o *redis.UniversalOptions) {
		o.CredentialsProvider = func() (string, string) {
			if hanging.Load() {
				<-release
			}
			return "", ""
		}
	})
	a := newAccount()
	r := start(t, client, metered(100, local), a.generate, a.hook(), defaults)
	ctx, end := a.pause(t, r, 4)
	hanging.Store(true)
	proxy.Cut()
	expect.Await(t, "a client without connections", func() bool { // so that no write is in doubt
		_, err := r.Guard.Admin().Usage(ctx, admin.Target{Rule: "tokens"})
		return err != nil
	})
	expect.NoError(t, a.spend(ctx, 5))
	expect.Equal(t, "the reason", reasonOf(a.spend(ctx, 5)), interceptor.ReasonStoreOverloaded)
	close(release)
	expect.Await(t, "a Spend to pass", func() bool { return a.spend(ctx, 5) == nil })
	end()
	a.awaitBalance(t, r, 0)
}

func TestCloseChargesRunningStreamsWhatTheySpent(t *testing.T) {
	t.Parallel()
	rig.EachTopology(t, func(t *testing.T, e redistest.Endpoint) {
		a, namespace := newAccount(), ownNamespace(t)
		leaving := start(t, e.Client(t), metered(100, ""), a.generate, a.hook(), namespace, interceptor.WithCloseTimeout(50*time.Millisecond))
		staying := start(t, e.Client(t), metered(100, ""), a.generate, a.hook(), namespace)
		ctx, end := a.pause(t, leaving, 13)
		if leaving.Guard.Close() == nil {
			t.Error("Close did not report the running stream")
		}
		a.awaitBalance(t, staying, 0)
		expect.Equal(t, "a later Spend", reasonOf(a.spend(ctx, 1)), interceptor.ReasonStoreUnavailable)
		end()
		a.awaitBalance(t, staying, 0)
		expect.Equal(t, "spent", a.spent.Load(), 13)
	})
}
