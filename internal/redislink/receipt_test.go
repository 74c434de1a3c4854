package redislink_test

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// firstBatch runs a script that counts its runs and replies with size bytes. It
// returns the command, and the key of its receipt.
func firstBatch(t *testing.T, size int) (c *counter, command []any, receipt string) {
	t.Helper()
	client, sent := redistest.Shared(t, "redis").Client(t), make(chan []any, 1)
	client.AddHook(preceding(func(cmd redis.Cmder) {
		if cmd.Name() == "evalsha" && len(sent) == 0 {
			sent <- slices.Clone(cmd.Args())
		}
	}))
	c = open(t, client, redislink.Options{})
	batcher := redislink.NewBatcher(c.Link, redislink.Program[int]{
		Lua: "local function run() redis.call('INCR', KEYS[2]) return string.rep('x', ARGV[2]) end",
		Encode: func(_ []int, keys []string, args []any) ([]string, []any) {
			return append(keys, c.key), append(args, size)
		},
		Decode: func([]int, string) error { return nil },
	})
	expect.NoError(t, c.Await(t.Context()))
	expect.NoError(t, batcher.Do(t.Context(), 0, redislink.Route{}))
	command = receive(t, sent)
	return c, command, *command[3].(*string)
}

// A copy that the network held back may arrive after its sender has moved on.
func TestACopyThatALaterBatchOvertookChangesNothing(t *testing.T) {
	t.Parallel()
	c, first, _ := firstBatch(t, 1)
	second := slices.Clone(first)
	second[5] = "1000000000002"
	expect.NoError(t, c.client.Do(t.Context(), second...).Err())
	wantError(t, c.client.Do(t.Context(), first...).Err(), "STALE")
	c.wantCount(t, 3)
}

func TestFormatVersion1(t *testing.T) {
	t.Parallel()
	var fixture struct{ Receipt, Wake1 string }
	text, err := os.ReadFile("testdata/format-t1.json")
	expect.NoError(t, err)
	expect.NoError(t, json.Unmarshal(text, &fixture))

	c, command, receipt := firstBatch(t, 1)
	namespace, sender, _ := strings.Cut(receipt, ":t1:")
	if written := c.client.Get(t.Context(), receipt).Val(); written != "1000000000001=x" || len(sender) != 20 {
		t.Errorf("%s holds %q", receipt, written)
	}
	expect.NoError(t, c.client.Set(t.Context(), receipt, fixture.Receipt, expect.Timeout).Err())
	if reply, err := c.client.Do(t.Context(), command...).Text(); reply != "answered before" {
		t.Errorf("the receipt was read as %q, %v", reply, err)
	}

	wake, stop := c.Listen("pg:l1:account:abc")
	defer stop()
	receive(t, wake) // subscribed
	expect.NoError(t, c.client.Publish(t.Context(), namespace+":wake1", fixture.Wake1).Err())
	if payload := receive(t, wake); payload != "two words" {
		t.Errorf("the message was read as %q", payload)
	}
}
