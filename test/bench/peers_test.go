package bench

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redis/redis_rate/v10"
	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/ulule/limiter/v3"
	ulule "github.com/ulule/limiter/v3/drivers/store/redis"
	"github.com/valkey-io/valkey-go"
)

const (
	stock     = "stock"
	pipelined = "auto-pipelined"
	// script is the class of the fastest known way to count in Redis.
	script = "script"
)

var anyPeer = []string{stock, pipelined, script}

var errRefused = errors.New("refused")

// A check asks a peer for one unit of one limit.
type check func(ctx context.Context, key string) error

func ululeCheck(b *testing.B, client redis.UniversalClient, per time.Duration) check {
	b.Helper()
	store, err := ulule.NewStore(client)
	must(b, err)
	l := limiter.New(store, limiter.Rate{Period: per, Limit: highLimit})
	return func(ctx context.Context, key string) error {
		result, err := l.Get(ctx, key)
		if err == nil && result.Reached {
			return errRefused
		}
		return err
	}
}

func redisRateCheck(_ *testing.B, client redis.UniversalClient, per time.Duration) check {
	l, limit := redis_rate.NewLimiter(client), redis_rate.Limit{Rate: highLimit, Burst: highLimit, Period: per}
	return func(ctx context.Context, key string) error {
		result, err := l.Allow(ctx, key, limit)
		if err == nil && result.Allowed == 0 {
			return errRefused
		}
		return err
	}
}

// valkeyCheck is a fixed window as one would write it by hand, on a client that pipelines by itself.
func (s setting) valkeyCheck(b *testing.B, per time.Duration) check {
	b.Helper()
	client, err := valkey.NewClient(valkey.ClientOption{InitAddress: s.addrs, DisableCache: true})
	must(b, err)
	b.Cleanup(client.Close)
	args, window := []string{strconv.FormatInt(per.Milliseconds(), 10)}, valkey.NewLuaScript(`
		local used = redis.call('INCR', KEYS[1])
		if used == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
		return {used, redis.call('PTTL', KEYS[1])}`)
	return func(ctx context.Context, key string) error {
		reply, err := window.Exec(ctx, client, []string{key}, args).AsIntSlice()
		if err == nil && reply[0] > highLimit {
			return errRefused
		}
		return err
	}
}

// limiters returns each peer as it comes and on auto-pipelining, called directly.
// Neither has a way to check several limits but one after another.
func (s setting) limiters(b *testing.B, reqs []*message, periods ...time.Duration) []contender {
	b.Helper()
	keys := make([][]string, len(periods))
	for i := range keys {
		for _, req := range reqs {
			keys[i] = append(keys[i], strconv.Itoa(i)+":"+req.GetService())
		}
	}
	inTurn := func(newCheck func(per time.Duration) check) work {
		var checks []check
		for _, per := range periods {
			checks = append(checks, newCheck(per))
		}
		return func(ctx context.Context, _, n int) error {
			for i, check := range checks {
				if err := check(ctx, keys[i][n%len(reqs)]); err != nil {
					return err
				}
			}
			return nil
		}
	}
	var peers []contender
	for _, class := range []string{stock, pipelined} {
		for _, peer := range []struct {
			name  string
			check func(*testing.B, redis.UniversalClient, time.Duration) check
		}{{"ulule", ululeCheck}, {"redis_rate", redisRateCheck}} {
			client := s.connect(b)
			if class == pipelined {
				var err error
				client, err = client.AutoPipeline()
				must(b, err)
				peer.name += "+ap"
			}
			peers = append(peers, contender{peer.name, class, inTurn(func(per time.Duration) check { return peer.check(b, client, per) })})
		}
	}
	return append(peers, contender{"valkey-go script", script, inTurn(func(per time.Duration) check { return s.valkeyCheck(b, per) })})
}

// commands returns a fixed window in one command, as it comes and on auto-pipelining, and
// then a pipelined INCR, which limits nothing: no command for each call can cost less.
func (s setting) commands(b *testing.B, reqs []*message) []contender {
	b.Helper()
	piped, err := s.connect(b).AutoPipeline()
	must(b, err)
	increx := func(client redis.UniversalClient) work {
		return func(ctx context.Context, _, n int) error {
			reply := redis.NewIntSliceCmd(ctx, "increx", reqs[n%len(reqs)].GetService(), "ubound", highLimit, "ex", 3600, "enx")
			if err := client.Process(ctx, reply); err != nil || reply.Val()[1] == 0 {
				return errors.Join(errRefused, err)
			}
			return nil
		}
	}
	return []contender{
		{"INCREX", "command", increx(s.connect(b))},
		{"INCREX+ap", "pipelined command", increx(piped)},
		{"INCR+ap", "ceiling", func(ctx context.Context, _, n int) error {
			return piped.Incr(ctx, reqs[n%len(reqs)].GetService()).Err()
		}},
	}
}

// lockers returns the peers on two replicas, each running held under one lock.
// They retry as by default, or as their own examples do, but never give up.
func (s setting) lockers(b *testing.B, held func()) []contender {
	b.Helper()
	var syncs [2]*redsync.Redsync
	var locks [2]*redislock.Client
	for i := range syncs {
		syncs[i], locks[i] = redsync.New(goredis.NewPool(s.connect(b))), redislock.New(s.connect(b))
	}
	return []contender{
		{"redsync", stock, func(ctx context.Context, caller, _ int) error {
			m := syncs[caller%2].NewMutex("lock", redsync.WithTries(10_000))
			if err := m.LockContext(ctx); err != nil {
				return err
			}
			held()
			_, err := m.UnlockContext(ctx)
			return err
		}},
		{"redislock", stock, func(ctx context.Context, caller, _ int) error {
			l, err := locks[caller%2].Obtain(ctx, "lock", time.Minute, &redislock.Options{RetryStrategy: redislock.LinearBackoff(100 * time.Millisecond)})
			if err != nil {
				return err
			}
			held()
			return l.Release(ctx)
		}},
	}
}

// setNX is idempotency at its plainest: claim the key, then store the result.
func (s setting) setNX(b *testing.B) contender {
	b.Helper()
	client := s.connect(b)
	return contender{"SET NX, SET", stock, func(ctx context.Context, _, n int) error {
		key := strconv.Itoa(n)
		if claimed, err := client.SetNX(ctx, key, "", 10*time.Second).Result(); err != nil || !claimed {
			return errors.Join(errRefused, err)
		}
		return client.Set(ctx, key, response.GetService(), 24*time.Hour).Err()
	}}
}
