package override_test

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func open(t *testing.T, client redis.UniversalClient, log io.Writer, opts redislink.Options) *redislink.Link {
	t.Helper()
	opts.Logger = slog.New(slog.NewTextHandler(log, nil))
	link, err := redislink.Open(client, opts)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = link.Close() })
	return link
}

func TestOnlyFailuresBesidesAnOutageAreLogged(t *testing.T) {
	client := redistest.Start(t).Client(t)
	warnings := func(outage bool) int {
		var log bytes.Buffer
		link := open(t, client, &log, redislink.Options{Timeout: 20 * time.Second})
		store := override.NewStore(link)
		// The link learns of a full Redis by a probe, which these hasty polls could overtake.
		for deadline := time.Now().Add(20 * time.Second); outage && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			_, err := store.List(t.Context())
			outage = !errors.Is(err, redislink.ErrNotSent)
		}
		watcher := override.Watch(store)
		for range 10 {
			watcher.Poll(t.Context())
		}
		expect.NoError(t, watcher.Close())
		expect.NoError(t, link.Close())
		return strings.Count(log.String(), "overrides cannot be read")
	}
	expect.NoError(t, client.Do(t.Context(), "ACL", "SETUSER", "default", "-hget").Err())
	if n := warnings(false); n != 1 {
		t.Errorf("%d warnings under the ACL, want 1", n)
	}
	expect.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	if n := warnings(true); n != 0 {
		t.Errorf("%d warnings in an outage, which the link logs", n)
	}
}

func TestAPollWritesNoKeyOfItsOwn(t *testing.T) {
	store, client, overrides, _ := seeded(t)
	watcher := override.Watch(store)
	watcher.Table(t.Context())
	expect.NoError(t, watcher.Close())
	expect.Equal(t, "keys", client.Keys(t.Context(), "*:o1:*").Val(), []string{overrides})
}

func TestAChangeWaitsForReplicas(t *testing.T) {
	store := override.NewStore(open(t, redistest.Start(t).Client(t), io.Discard, redislink.Options{Timeout: 500 * time.Millisecond, Replicas: 1}))
	if _, err := store.Set(t.Context(), override.Override{Target: override.Target{Rule: "a"}, Off: true}, 0); err == nil {
		t.Error("a change that no replica has was confirmed")
	}
}
