package redislink_test

import (
	"cmp"
	"context"
	_ "embed"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }

//go:embed testdata/count.lua
var countLua string

// A counter is a link with the counting procedure, and what it has logged.
type counter struct {
	*redislink.Link
	*redislink.Procedure
	client redis.UniversalClient
	key    string // unique, and a hash tag

	mu  sync.Mutex
	log strings.Builder
}

func open(t *testing.T, client redis.UniversalClient, opts redislink.Options) *counter {
	t.Helper()
	opts.Namespace = redistest.Namespace(t)
	c := &counter{client: client, key: "{" + opts.Namespace + "}"}
	opts.Timeout, opts.Logger = cmp.Or(opts.Timeout, expect.Timeout), slog.New(slog.NewTextHandler(c, nil))
	var err error
	c.Link, err = redislink.Open(client, opts)
	expect.NoError(t, err)
	t.Cleanup(func() { expect.NoError(t, c.Close()) })
	c.Procedure = c.NewProcedure(countLua)
	return c
}

func (c *counter) Write(list []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.log.Write(list)
}

func (c *counter) logged(text string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return strings.Count(c.log.String(), text)
}

// warmUp connects and loads the script, which on a loaded machine can outlast a
// short timeout, and forgets what that logged.
func (c *counter) warmUp(t *testing.T) {
	t.Helper()
	expect.Await(t, "a call went through", func() bool {
		_, err := c.add(t.Context(), c.key+"warm")
		return err == nil && c.logged(down) == c.logged(up)
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.log.Reset()
}

func (c *counter) call(args ...string) redislink.Call {
	return redislink.Call{Keys: []string{c.key}, Args: args}
}

func (c *counter) add(ctx context.Context, key string) (int, error) {
	reply, err := c.Run(ctx, redislink.Call{Keys: []string{key}})
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(reply[0])
}

func (c *counter) wantCount(t *testing.T, want int) {
	t.Helper()
	if got, err := c.add(t.Context(), c.key); got != want {
		t.Fatalf("counted %d, %v; want %d", got, err, want)
	}
}

type outcome struct {
	reply []string
	err   error
}

// begin returns once the call is queued, which is when Run first asks for Done.
func (c *counter) begin(ctx context.Context, call redislink.Call) <-chan outcome {
	queued, result := make(chan struct{}), make(chan outcome, 1)
	signal := sync.OnceFunc(func() { close(queued) })
	go func() {
		defer signal()
		reply, err := c.Run(doneSpy{ctx, signal}, call)
		result <- outcome{reply, err}
	}()
	<-queued
	return result
}

// jam holds the replies and occupies every sender, so that the next calls queue.
func (c *counter) jam(t *testing.T, proxy *redistest.Proxy) {
	expect.NoError(t, c.Await(t.Context()))
	proxy.HoldReplies()
	for range 20 {
		c.begin(t.Context(), redislink.Call{Keys: []string{c.key + "jam"}})
		time.Sleep(redislink.SenderGap + time.Millisecond) // long enough to call one more sender
	}
}

type doneSpy struct {
	context.Context
	asked func()
}

func (s doneSpy) Done() <-chan struct{} {
	s.asked()
	return s.Context.Done()
}

// preceding is a hook that sees each single command before it is sent.
type preceding func(redis.Cmder)

func (preceding) DialHook(next redis.DialHook) redis.DialHook { return next }

func (preceding) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (p preceding) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		p(cmd)
		return next(ctx, cmd)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error about %q", err, text)
	}
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(expect.Timeout):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// eachProxied is redistest.Each, with a proxy between the link and Redis.
func eachProxied(t *testing.T, test func(*testing.T, *counter, *redistest.Proxy)) {
	t.Parallel()
	redistest.Each(t, func(t *testing.T, direct redis.UniversalClient) {
		proxy, client := redistest.Through(t, redistest.EndpointOf(t, direct))
		c := open(t, client, redislink.Options{})
		t.Cleanup(proxy.Restore)
		_, err := c.add(t.Context(), c.key+"warm") // connects, and loads the script
		expect.NoError(t, err)
		test(t, c, proxy)
	})
}
