package override_test

import (
	"encoding/json"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/testservice"
)

func TestMain(m *testing.M) { redistest.Main(m) }

const send = testservice.SmsService_Send_FullMethodName

// seeded returns a store that holds the fixture, which every later version must read.
func seeded(t *testing.T) (store *override.Store, client redis.UniversalClient, key string, fields map[string]string) {
	t.Helper()
	var fixture struct {
		Key    string
		Fields map[string]string
	}
	text, err := os.ReadFile("testdata/format-o1.json")
	expect.NoError(t, err)
	expect.NoError(t, json.Unmarshal(text, &fixture))
	client = redistest.Start(t).Client(t)
	expect.NoError(t, client.HSet(t.Context(), fixture.Key, fixture.Fields).Err())
	link, err := redislink.Open(client, redislink.Options{Timeout: 20 * time.Second, Logger: slog.New(slog.DiscardHandler)})
	expect.NoError(t, err)
	t.Cleanup(func() { _ = link.Close() })
	return override.NewStore(link), client, fixture.Key, fixture.Fields
}

func TestFixtureIsRead(t *testing.T) {
	store, _, _, _ := seeded(t)
	set, err := policy.Compile(protoregistry.GlobalFiles, policy.Config{})
	expect.NoError(t, err)
	phone, err := set.Plan(send).RateLimits[0].KeyFromText("+15550100")
	expect.NoError(t, err)
	watcher := override.Watch(store)
	defer watcher.Close()
	table := watcher.Table(t.Context())

	for _, tc := range []struct{ method, rule, key, want string }{
		{send, "per-phone", phone, "50 per 1d"},
		{send, "per-phone", "another", "0 per 1m, shadow"},
		{"/other", "per-phone", "another", ""},
		{send, "per-ip", "", "off"},
		{send, "ended", "", ""},
	} {
		got := ""
		if o := table.For(tc.method, tc.rule).For(tc.rule, tc.key); o != nil {
			got = o.Effect()
		}
		if got != tc.want {
			t.Errorf("%+v: got %q", tc, got)
		}
	}
}

func TestFixtureIsWhatIsWritten(t *testing.T) {
	store, client, key, fields := seeded(t)
	listing, err := store.List(t.Context())
	expect.NoError(t, err)
	for _, o := range listing.Overrides {
		_, err := store.Set(t.Context(), *o, 0)
		expect.NoError(t, err)
		stored := client.HGet(t.Context(), key, o.ID).Val()
		if _, body, _ := strings.Cut(fields[o.ID], "{"); !strings.HasSuffix(stored, " 0 {"+body) {
			t.Errorf("wrote %s for %s", stored, fields[o.ID])
		}
	}
	if n := client.HLen(t.Context(), key).Val(); n != 4 {
		t.Errorf("%d fields, want the version and three overrides that have not ended", n)
	}
	_, err = store.Clear(t.Context(), override.All)
	expect.NoError(t, err)
	if client.Exists(t.Context(), key).Val() != 0 {
		t.Error("the key outlives its last override")
	}
}

func TestACountForANamedPeriod(t *testing.T) {
	store, client, key, _ := seeded(t)
	target := override.Target{Rule: "a"}
	listing, err := store.Set(t.Context(), override.Override{Target: target, Counts: []override.Count{
		override.NewCount(24*time.Hour, "", 1), override.NewCount(0, "day", 2), override.NewCount(0, "billing", 3),
	}}, 0)
	expect.NoError(t, err)
	_, stored, _ := strings.Cut(client.HGet(t.Context(), key, target.ID()).Val(), " 0 ")
	expect.Equal(t, "stored", stored, `{"rule":"a","counts":[{"per_ms":86400000,"count":1},`+
		`{"count":2,"period":"day"},{"count":3,"period":"billing"}]}`)
	o := listing.Overrides[0]
	expect.Equal(t, "effect", o.Effect(), "1 per 1d, 2 per day, 3 per billing period")
	for period, want := range map[string]int64{"day": 2, "billing": 3, "month": 0} {
		count, _ := o.CountFor(0, period)
		expect.Equal(t, period, count, want)
	}
}

func TestDamagedValuesHarmNoOther(t *testing.T) {
	store, client, key, _ := seeded(t)
	id := override.Target{Rule: "a"}.ID()
	for _, value := range []string{
		"", "rubbish", `1 x {"rule":"a","off":true}`, `1 0 {"rule":"b","off":true}`, `1 0 {"rule":"a"}`,
		`1 0 {"rule":"a","counts":[{"per_ms":1,"count":-1}]}`,
	} {
		expect.NoError(t, client.HSet(t.Context(), key, id, value).Err())
		listing, err := store.List(t.Context())
		expect.NoError(t, err)
		table := override.NewTable(listing.Overrides)
		if !listing.Overrides[0].Unreadable || table.For(send, "a").For("a", "") != nil || table.For(send, "per-ip").For("per-ip", "") == nil {
			t.Errorf("%q was read as %+v", value, listing.Overrides[0])
		}
		if cleared, err := store.Clear(t.Context(), id); err != nil || len(cleared.Overrides) != 1 {
			t.Errorf("clearing %q: %+v, %v", value, cleared, err)
		}
	}
}
