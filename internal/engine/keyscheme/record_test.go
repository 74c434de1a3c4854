package keyscheme

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }

func newLink(t *testing.T, client redis.UniversalClient) *redislink.Link {
	t.Helper()
	link, err := redislink.Open(client, redislink.Options{Namespace: redistest.Namespace(t), Timeout: expect.Timeout})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = link.Close() })
	return link
}

func open(t *testing.T, link *redislink.Link, entries ...*Entry) *Record {
	t.Helper()
	r := NewRecord(link)
	expect.NoError(t, r.Serve(t.Context(), entries))
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func samples() []*Entry {
	return []*Entry{
		{Method: "/shop.v1.Orders/Pay", Rule: &policy.Rule{Name: "idempotency"}, Scheme: Scheme{
			Key: []expr.KeyPart{{Expression: "request.id", Type: "number"}}, Scope: []expr.KeyPart{{Expression: "user", Type: "string"}}, Store: "postgres",
		}},
		{Method: "/shop.v1.Orders/List", Rule: &policy.Rule{Name: "free plan", KeyVersion: 2}, Scheme: Scheme{
			Key: []expr.KeyPart{{Expression: "client_ip", Type: "string", IPv6Prefix: 64}}, Shared: true, Store: "redis",
		}},
	}
}

func TestTheFormat(t *testing.T) {
	t.Parallel()
	text, err := os.ReadFile("testdata/keys1.json")
	expect.NoError(t, err)
	var fixture map[string]string
	expect.NoError(t, json.Unmarshal(text, &fixture))
	client := redistest.Shared(t, "redis").Client(t)
	link := newLink(t, client)
	key := fmt.Sprintf("%[1]s:o1:keys1:{%[1]s:o1:overrides}", link.Namespace())

	r := open(t, link, samples()...)
	expect.Equal(t, "written", client.HGetAll(t.Context(), key).Val(), fixture)
	expect.Equal(t, "days to live", client.TTL(t.Context(), key).Val().Round(24*time.Hour), 4100*24*time.Hour)
	open(t, link, samples()...)

	expect.NoError(t, client.Del(t.Context(), key).Err())
	expect.NoError(t, r.await(t.Context())) // as every renewal does
	expect.Equal(t, "after Redis has lost it", client.HGetAll(t.Context(), key).Val(), fixture)

	expect.NoError(t, client.HSet(t.Context(), key, "/shop.v1.Orders/Pay 0 idempotency", "damaged").Err())
	if err := NewRecord(link).Serve(t.Context(), samples()); !errors.Is(err, ErrChanged) {
		t.Errorf("a damaged entry: got %v, want a refusal", err)
	}
}

func TestThousandsOfRules(t *testing.T) {
	t.Parallel()
	link := newLink(t, redistest.Shared(t, "redis").Client(t))
	many := func() (entries []*Entry) {
		for i := range 3000 {
			entries = append(entries, &Entry{Method: fmt.Sprint("/s.S/M", i), Rule: &policy.Rule{Name: "plan"}, Scheme: Scheme{Store: "redis"}})
		}
		return entries
	}
	open(t, link, many()...)
	changed := many()
	changed[len(changed)-1].Scheme.Shared = true
	if err := NewRecord(link).Serve(t.Context(), changed); !errors.Is(err, ErrChanged) {
		t.Errorf("got %v, want a refusal", err)
	}
}
