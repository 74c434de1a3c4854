package redislink_test

import (
	"errors"
	"testing"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestOpenNamesWhatIsWrong(t *testing.T) {
	ring, client := redis.NewRing(&redis.RingOptions{}), redistest.Shared(t, "miniredis").Client(t)
	defer ring.Close()
	for text, c := range map[string]struct {
		client redis.UniversalClient
		opts   redislink.Options
	}{
		"redis.Ring": {client: ring},
		"nil":        {},
		"is nil":     {client: (*redis.Client)(nil)},
		"timeout":    {client, redislink.Options{Timeout: -1}},
		"replicas":   {client, redislink.Options{Replicas: -1}},
	} {
		_, err := redislink.Open(c.client, c.opts)
		wantError(t, err, text)
	}
}

func TestNamesCannotPassForOthersOrChooseASlot(t *testing.T) {
	link, err := redislink.Open(redistest.Shared(t, "miniredis").Client(t), redislink.Options{Namespace: " {a}:b "})
	expect.NoError(t, err)
	defer link.Close()
	if got, want := link.Prefix("r1", "{c}:d"), "%7Ba%7D%3Ab:r1:%7Bc%7D%3Ad:"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestCloseEndsTheLinkButNotTheClient(t *testing.T) {
	client := redistest.Shared(t, "miniredis").Client(t)
	c := open(t, client, redislink.Options{})
	c.wantCount(t, 1)
	expect.NoError(t, errors.Join(c.Close(), c.Close()))
	if _, err := c.add(t.Context(), c.key); !errors.Is(err, redislink.ErrNotSent) {
		t.Errorf("after Close: %v", err)
	}
	expect.NoError(t, client.Ping(t.Context()).Err())
}

func TestListenersShareASubscriptionThatSurvivesACut(t *testing.T) {
	eachProxied(t, func(t *testing.T, c *counter, proxy *redistest.Proxy) {
		notify := func(topic, payload string) {
			_, err := c.Run(t.Context(), c.call("notify", topic, payload))
			expect.NoError(t, err)
		}
		want := func(wake <-chan string, payload string) {
			t.Helper()
			if got := receive(t, wake); got != payload {
				t.Fatalf("woken with %q, want %q", got, payload)
			}
		}
		first, stopFirst := c.Listen("a")
		want(first, "")
		subscriptions := proxy.Commands("subscribe")
		second, stopSecond := c.Listen("a")
		defer stopSecond()
		notify("b", "for nobody")
		notify("a", "two words")
		want(first, "two words")
		want(second, "two words")
		if n := proxy.Commands("subscribe") - subscriptions; n > 0 {
			t.Errorf("%d more subscriptions", n)
		}

		stopFirst()
		proxy.Cut()
		want(second, "")
		notify("a", "again")
		want(second, "again")
		if len(first) > 0 {
			t.Error("a stopped listener was woken")
		}
	})
}

func TestCloseLeavesNoGoroutine(t *testing.T) {
	for name, broken := range map[string]bool{"healthy": false, "down": true} {
		t.Run(name, func(t *testing.T) {
			server := redistest.Start(t)
			client := server.Client(t)
			before := goleak.IgnoreCurrent()
			c := open(t, client, redislink.Options{})
			wake, _ := c.Listen("topic")
			receive(t, wake)
			c.wantCount(t, 1)
			if broken {
				server.Stop(t)
				_, err := c.add(t.Context(), c.key)
				wantError(t, err, "refused")
			}
			expect.NoError(t, c.Close())
			if broken { // go-redis keeps redialling
				expect.NoError(t, client.Close())
			}
			expect.Await(t, "the goroutines ended", func() bool { return goleak.Find(before) == nil })
		})
	}
}
