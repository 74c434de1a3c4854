package redislink_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// go-redis holds one of the user's connections for each probe, until its read timeout.
func TestProbesOfASilentServerAreBounded(t *testing.T) {
	t.Parallel()
	var probes atomic.Int64
	client := redistest.Shared(t, "miniredis").Client(t)
	client.AddHook(preceding(func(cmd redis.Cmder) {
		if cmd.Name() == "eval" && len(cmd.Args()) == 5 { // a receipt, a serial and nothing else
			probes.Add(1)
		}
		if strings.HasPrefix(cmd.Name(), "eval") {
			<-t.Context().Done()
		}
	}))
	c := open(t, client, redislink.Options{Timeout: 10 * time.Millisecond})
	expect.Await(t, "three probes were sent", func() bool {
		_, _ = c.add(t.Context(), c.key)
		return probes.Load() >= 3
	})
	time.Sleep(500 * time.Millisecond) // time for four more
	if n := probes.Load(); n != 3 {
		t.Errorf("%d probes are in flight", n)
	}
}

// Senders that are stuck in go-redis must not use up the lane.
func TestCallsGoOnWhileOldSendersAreStuck(t *testing.T) {
	t.Parallel()
	var stalling atomic.Bool
	client := redistest.Shared(t, "redis").Client(t)
	client.AddHook(preceding(func(redis.Cmder) {
		if stalling.Load() {
			<-t.Context().Done()
		}
	}))
	c := open(t, client, redislink.Options{Timeout: tolerance})
	stalling.Store(true)
	var results []<-chan outcome
	for range 40 {
		results = append(results, c.begin(t.Context(), c.call()))
		time.Sleep(3 * time.Millisecond) // long enough to call one more sender
	}
	stalling.Store(false)
	for _, result := range results {
		receive(t, result)
	}
	expect.Await(t, "a call went through", func() bool { return receive(t, c.begin(t.Context(), c.call())).err == nil })
}
