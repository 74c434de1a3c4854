package redislink_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestRepliesKeepTheirBytesAndRedisTime(t *testing.T) {
	t.Parallel()
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		c := open(t, client, redislink.Options{})
		args := []string{"", "\x00\xff\r\n", strings.Repeat("x", 70_000)}
		before := client.Time(t.Context()).Val().UnixMicro()
		reply, err := c.Run(t.Context(), c.call(args...))
		expect.NoError(t, err)
		now, err := strconv.ParseInt(reply[1], 10, 64)
		if err != nil || now < before || now > client.Time(t.Context()).Val().UnixMicro() || !slices.Equal(reply[2:], args) {
			t.Errorf("got %.40q after %d", reply, before)
		}
	})
}

func TestWaitingCallsShareScriptsOfBoundedLength(t *testing.T) {
	eachProxied(t, func(t *testing.T, c *counter, proxy *redistest.Proxy) {
		c.jam(t, proxy)
		results := make([]<-chan outcome, 600)
		for i := range results {
			results[i] = c.begin(t.Context(), c.call(strconv.Itoa(i)))
		}
		proxy.Restore()
		batches := map[string]int{}
		for i, result := range results {
			got := receive(t, result)
			if expect.NoError(t, got.err); got.reply[2] != strconv.Itoa(i) {
				t.Fatalf("call %d got the reply %q", i, got.reply)
			}
			batches[got.reply[1]]++
		}
		if sizes := slices.Collect(maps.Values(batches)); len(sizes) > 20 || slices.Max(sizes) > 256 {
			t.Errorf("the batches had %v calls", sizes)
		}
		c.wantCount(t, len(results)+1)
	})
}

func TestACallerTouchesNoOtherInItsBatch(t *testing.T) {
	eachProxied(t, func(t *testing.T, c *counter, proxy *redistest.Proxy) {
		expect.NoError(t, c.client.LPush(t.Context(), c.key+"list", "x").Err())
		c.jam(t, proxy)
		ctx, cancel := context.WithCancel(t.Context())
		first := c.begin(t.Context(), c.call())
		cancelled := c.begin(ctx, c.call())
		failing := c.begin(t.Context(), c.call("fail"))
		wrongType := c.begin(t.Context(), redislink.Call{Keys: []string{c.key + "list"}})
		tooWide := c.begin(t.Context(), c.call(make([]string, 9000)...)) // more than Lua can unpack
		last := c.begin(t.Context(), c.call())
		cancel()
		wantError(t, receive(t, cancelled).err, "canceled")
		proxy.Restore()

		expect.NoError(t, receive(t, first).err)
		expect.NoError(t, receive(t, last).err)
		wantError(t, receive(t, failing).err, "as asked")
		wantError(t, receive(t, wrongType).err, "WRONGTYPE")
		wantError(t, receive(t, tooWide).err, "9000 arguments")
		c.wantCount(t, 3)
		if _, err := c.Run(ctx, c.call()); !errors.Is(err, redislink.ErrNotSent) || !errors.Is(err, context.Canceled) {
			t.Errorf("with a context that has ended: %v", err)
		}
	})
}

func TestAReplyThatNobodyWaitsForGoesToLate(t *testing.T) {
	eachProxied(t, func(t *testing.T, c *counter, proxy *redistest.Proxy) {
		// The second call pins a connection, whose short timeout ends before the reply comes.
		for i, prepare := range []func() bool{func() bool { return true }, c.PreparePin} {
			expect.Await(t, "the link is ready", prepare)
			late, call, before := make(chan []string, 1), c.call(), proxy.Scripts()
			call.Late = func(reply []string) { late <- reply }
			ctx, cancel := context.WithCancel(t.Context())
			proxy.Delay(0, slowness/4)
			result := c.begin(ctx, call)
			expect.Await(t, "the script ran", func() bool { return proxy.Scripts() > before })
			proxy.HoldReplies()
			cancel()
			if err := receive(t, result).err; err == nil || errors.Is(err, redislink.ErrNotSent) {
				t.Fatalf("a call that ran returned %v", err)
			}
			proxy.Restore()
			expect.Equal(t, "what Late got", receive(t, late)[0], strconv.Itoa(i+1))
		}
	})
}

func TestABatchSentTwiceTakesEffectOnce(t *testing.T) {
	eachProxied(t, func(t *testing.T, c *counter, proxy *redistest.Proxy) {
		proxy.LoseReply(1)
		c.wantCount(t, 1)
		c.wantCount(t, 2)
		if proxy.Lost() != 1 {
			t.Fatalf("%d replies were lost", proxy.Lost())
		}

		var callers sync.WaitGroup
		for caller := range 16 {
			callers.Go(func() {
				for want := 1; want <= 10; want++ {
					if caller == 0 && want%4 == 1 { // few enough for go-redis's three retries
						proxy.LoseReply(2)
					}
					if got, err := c.add(t.Context(), c.Prefix("test", strconv.Itoa(caller))); got != want {
						t.Errorf("caller %d counted %d, %v; want %d", caller, got, err, want)
						return
					}
				}
			})
		}
		callers.Wait()
		if proxy.Lost() < 2 || c.logged("level=") > 0 {
			t.Errorf("%d replies were lost, %d lines logged", proxy.Lost(), c.logged("level="))
		}
	})
}

func TestReceiptsExpire(t *testing.T) {
	t.Parallel()
	client := redistest.Start(t).Client(t)
	c := open(t, client, redislink.Options{})
	c.wantCount(t, 1)
	expect.NoError(t, client.Del(t.Context(), c.key).Err())
	receipts := client.Keys(t.Context(), "*").Val()
	if len(receipts) != 1 || client.PTTL(t.Context(), receipts[0]).Val() <= 0 {
		t.Errorf("want one key that expires, got %q", receipts)
	}
}

func TestScriptFlushAndRestartGoUnnoticed(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	c := open(t, server.Client(t), redislink.Options{})
	c.wantCount(t, 1)
	expect.NoError(t, c.client.ScriptFlush(t.Context()).Err())
	c.wantCount(t, 2)
	server.Restart(t)
	c.wantCount(t, 1)
	if n := c.logged("level="); n > 0 {
		t.Errorf("%d lines were logged", n)
	}
}
