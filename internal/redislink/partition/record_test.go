package partition_test

import (
	"cmp"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/redislink/partition"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }

// tolerance is a store timeout that a loaded machine meets.
const tolerance = time.Second

func open(t *testing.T, client redis.UniversalClient, opts redislink.Options) *redislink.Link {
	t.Helper()
	opts.Namespace, opts.Timeout, opts.Logger = redistest.Namespace(t), cmp.Or(opts.Timeout, expect.Timeout), slog.New(slog.DiscardHandler)
	link, err := redislink.Open(client, opts)
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, link.Close()) })
	return link
}

func partitioning(t *testing.T, c *redislink.Link) *partition.Partitioning {
	t.Helper()
	p, err := c.Partitioning(t.Context())
	expect.NoError(t, err)
	return p
}

func TestAStoreByItselfLearnsOfPartitions(t *testing.T) {
	t.Parallel()
	client := redistest.Shared(t, "redis").Client(t)
	plain, follower := open(t, client, redislink.Options{}), open(t, client, redislink.Options{RecordedPartitions: true})
	for _, c := range []*redislink.Link{plain, follower} {
		expect.Equal(t, "before", partitioning(t, c).Partitions, 0)
		expect.NoError(t, client.Set(t.Context(), c.RecordKey(), "1 6", 0).Err())
		c.AgeReading()
	}
	expect.Equal(t, "the follower's", partitioning(t, follower).Partitions, 6)
	if _, err := plain.Partitioning(t.Context()); !errors.Is(err, redislink.ErrUnsupported) {
		t.Errorf("without partitions: got %v, want a mismatch", err)
	}
}

func TestOnlyALinkWithoutPartitionsGoesOnWithoutTheRecord(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t)
	client := cluster.Client(t)
	fresh, old := open(t, client, redislink.Options{Timeout: tolerance}), open(t, client, redislink.Options{Timeout: tolerance})
	follower := open(t, client, redislink.Options{Timeout: tolerance, RecordedPartitions: true})
	for _, c := range []*redislink.Link{old, follower} {
		expect.Await(t, "a reading", func() bool {
			_, err := c.Partitioning(t.Context())
			return err == nil && c.HasReading()
		})
		c.AgeReading()
	}
	for shard := range 3 { // each link has a namespace of its own
		cluster.Master(shard).Stop(t)
	}

	for _, c := range []*redislink.Link{fresh, old} {
		var p *partition.Partitioning
		expect.Await(t, "the link to go on", func() bool {
			p, _ = c.Partitioning(t.Context())
			return p != nil
		})
		// A store keeps a script and a queue for each one that it is given.
		if again, err := c.Partitioning(t.Context()); err == nil && again != p {
			t.Error("each call gets a Partitioning of its own")
		}
	}
	if _, err := follower.Partitioning(t.Context()); !errors.Is(err, redislink.ErrNotSent) {
		t.Errorf("a follower: got %v, want it to stop", err)
	}
}

// A slow process, or a failover, brings back a frozen key that another has moved already.
func TestAKeyIsInstalledOnce(t *testing.T) {
	t.Parallel()
	client, ctx := redistest.Shared(t, "redis").Client(t), t.Context()
	c, m := open(t, client, redislink.Options{}), &partition.Move{Began: time.Now()}
	move := func(name string) (present string) {
		previous := c.Prefix("r1", "rule") + name
		expect.NoError(t, client.Set(ctx, previous, "moved 0 s old", time.Hour).Err())
		expect.NoError(t, c.MoveKey(ctx, m, previous, previous+"{tag}", false))
		return previous + "{tag}"
	}
	expect.Equal(t, "moved", client.GetDel(ctx, move("deleted")).Val(), "old")
	expect.Equal(t, "a key that was deleted since", client.Exists(ctx, move("deleted")).Val(), 0)

	expect.NoError(t, client.Set(ctx, c.Prefix("r1", "rule")+"changed{tag}", "new", time.Hour).Err())
	expect.Equal(t, "a key that has changed since", client.Get(ctx, move("changed")).Val(), "new")
}

func TestTheMarkSaysWhetherEveryServerWouldFollow(t *testing.T) {
	t.Parallel()
	server, ctx := redistest.Start(t), t.Context()
	client := server.Client(t)
	expect.NoError(t, client.Do(ctx, "acl", "setuser", "old", "on", ">secret", "~*", "+@all", "-pttl").Err())
	withoutPTTL := server.Client(t, func(o *redis.UniversalOptions) { o.Username, o.Password = "old", "secret" })
	for name, test := range map[string]struct {
		client       redis.UniversalClient
		before, want string
	}{"among followers": {client, "2", "2"}, "beside another server": {client, "1", "1"}, "without PTTL": {withoutPTTL, "2", "1"}} {
		c := open(t, test.client, redislink.Options{RecordedPartitions: true})
		mark := strings.Replace(c.RecordKey(), redistest.PartitionsRecord, ":o1:seen:", 1)
		expect.NoError(t, client.Set(ctx, mark, test.before, time.Hour).Err())
		expect.NoError(t, c.Join())
		_, err := c.ReadPartitioning(ctx)
		expect.NoError(t, err)
		expect.Equal(t, name, client.Get(ctx, mark).Val(), test.want)
	}
}
