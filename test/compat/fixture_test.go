package compat_test

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

// A fixture is what a release has stored, and what its own Admin then said of that.
type fixture struct {
	Time     time.Time // Redis's, when the keys were read
	Keys     []storedKey
	Postgres storedTable

	Usage     map[string]admin.Usage // by method
	Lock      admin.Lock
	Overrides []admin.Override
	Top       admin.Top `json:",omitzero"`
}

// A storedKey has one of the last four fields.
type storedKey struct {
	Key       string
	TTLMillis int64 `json:",omitempty"`

	Text    string            `json:",omitempty"`
	Bytes   []byte            `json:",omitempty"` // a string that is not printable
	Fields  map[string]string `json:",omitempty"`
	Members []string          `json:",omitempty"` // of a sorted set, whose scores are all 0
}

type storedTable struct {
	Time   time.Time // PostgreSQL's, when the rows were read
	Schema string
	Rows   json.RawMessage
}

func (r release) fixturePath() string { return "testdata/" + string(r) + ".json" }

func readFixture(t *testing.T, r release) (f fixture) {
	t.Helper()
	text, err := os.ReadFile(r.fixturePath())
	expect.NoError(t, err)
	expect.NoError(t, json.Unmarshal(text, &f))
	return f
}

func (f *fixture) load(t *testing.T, client redis.UniversalClient) {
	t.Helper()
	ctx, pipe := t.Context(), client.Pipeline()
	for _, k := range f.Keys {
		switch {
		case k.Fields != nil:
			pipe.HSet(ctx, k.Key, k.Fields)
		case k.Members != nil:
			for _, member := range k.Members {
				pipe.ZAdd(ctx, k.Key, redis.Z{Member: member})
			}
		default:
			pipe.Set(ctx, k.Key, k.Text+string(k.Bytes), 0)
		}
		if k.TTLMillis > 0 {
			pipe.PExpire(ctx, k.Key, time.Duration(k.TTLMillis)*time.Millisecond)
		}
	}
	_, err := pipe.Exec(ctx)
	expect.NoError(t, err)
}

// dump reads all keys but the receipts, which only their own process reads.
func dump(t *testing.T, client redis.UniversalClient) (keys []storedKey) {
	t.Helper()
	ctx := t.Context()
	names, err := client.Keys(ctx, "*").Result()
	expect.NoError(t, err)
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.Contains(name, ":t1:") {
			continue
		}
		k := storedKey{Key: name, TTLMillis: client.PTTL(ctx, name).Val().Milliseconds()}
		switch client.Type(ctx, name).Val() {
		case "hash":
			k.Fields, err = client.HGetAll(ctx, name).Result()
		case "zset":
			k.Members, err = client.ZRange(ctx, name, 0, -1).Result()
		default:
			k.Text, err = client.Get(ctx, name).Result()
			if strings.ContainsFunc(k.Text, func(r rune) bool { return r != '\n' && (r < ' ' || r > '~') }) {
				k.Text, k.Bytes = "", []byte(k.Text)
			}
		}
		expect.NoError(t, err)
		keys = append(keys, k)
	}
	return keys
}
