package redislink_test

import (
	"context"
	"encoding"
	"errors"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// A doubter has a program that counts its runs, on a connection that can lose that program's commands.
type doubter struct {
	*counter
	batcher *redislink.Batcher[*string]
	fates   chan redislink.Fate
	direct  redis.UniversalClient

	losing, arrives atomic.Bool // the commands get no reply; they do reach Redis
	lost            chan []any
	asks            atomic.Int64 // for a receipt
	asksFail        atomic.Bool
}

func newDoubter(t *testing.T, deployment string) *doubter {
	t.Helper()
	server := redistest.Shared(t, deployment)
	d := &doubter{fates: make(chan redislink.Fate, 2), lost: make(chan []any, 1), direct: server.Client(t)}
	client := server.Client(t)
	client.AddHook(d)
	d.counter = open(t, client, redislink.Options{Timeout: tolerance}) // Close waits that long for a fate
	d.batcher = redislink.NewBatcher(d.Link, redislink.Program[*string]{
		Lua:     "local function run() return 'run ' .. redis.call('INCR', KEYS[2]) end",
		Encode:  func(_ []*string, keys []string, args []any) ([]string, []any) { return append(keys, d.key), args },
		Decode:  func(ops []*string, reply string) error { *ops[0] = reply; return nil },
		Late:    func(_ *string, fate redislink.Fate) { d.fates <- fate },
		Resolve: true,
	})
	expect.NoError(t, d.Await(t.Context()))
	d.wantRun(t, "run 1") // loads the script
	return d
}

func (*doubter) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*doubter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (d *doubter) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		args := slices.Clone(cmd.Args())
		switch {
		case cmd.Name() == "eval" && strings.Contains(cmd.String(), "Finds out whether"):
			if d.asks.Add(1); d.asksFail.Load() {
				cmd.SetErr(io.EOF)
				return io.EOF
			}
		case cmd.Name() == "evalsha" && d.losing.Load():
			args[5], _ = args[5].(encoding.BinaryMarshaler).MarshalBinary() // as when it is written
			if d.arrives.Load() {
				_ = next(ctx, cmd)
			}
			select {
			case d.lost <- args:
			default:
			}
			return io.EOF
		}
		return next(ctx, cmd)
	}
}

func (d *doubter) wantRun(t *testing.T, want string) {
	t.Helper()
	var reply string
	expect.NoError(t, d.batcher.Do(t.Context(), &reply, redislink.Route{Slot: d.Slot(d.key)}))
	expect.Equal(t, "the reply", reply, want)
}

// giveUp makes a call that gets no reply, and leaves. It returns the call's operation and its command.
func (d *doubter) giveUp(t *testing.T, arrives bool) (op *string, command []any) {
	t.Helper()
	d.arrives.Store(arrives)
	d.losing.Store(true)
	ctx, leave := context.WithCancel(t.Context())
	op, failed := new(string), make(chan error, 1)
	go func() { failed <- d.batcher.Do(ctx, op, redislink.Route{Slot: d.Slot(d.key)}) }()
	command = receive(t, d.lost)
	leave()
	if err := receive(t, failed); err == nil || errors.Is(err, redislink.ErrNotSent) {
		t.Fatalf("got %v, want an error that leaves the call in doubt", err)
	}
	return op, command
}

func TestABatchWhoseReplyWasLostIsFoundToHaveRun(t *testing.T) {
	t.Parallel()
	for _, deployment := range []string{"redis", "cluster"} {
		d := newDoubter(t, deployment)
		d.asksFail.Store(true)
		op, _ := d.giveUp(t, true)
		expect.Await(t, "the link to ask again", func() bool { return d.asks.Load() >= 2 })

		// A later batch must not overwrite the receipt that is asked for.
		d.losing.Store(false)
		d.wantRun(t, "run 3")
		d.asksFail.Store(false)
		expect.Equal(t, "the fate", receive(t, d.fates), redislink.Ran)
		expect.Equal(t, "the late reply", *op, "run 2")
		expect.Equal(t, "further fates", len(d.fates), 0)
	}
}

func TestABatchThatIsFoundNotToHaveRunNeverWill(t *testing.T) {
	t.Parallel()
	d := newDoubter(t, "redis")
	op, command := d.giveUp(t, false)
	expect.Equal(t, "the fate", receive(t, d.fates), redislink.NeverRan)
	expect.Equal(t, "the reply", *op, "")

	wantError(t, d.direct.Do(t.Context(), command...).Err(), "STALE") // the network delivers it after all
	d.losing.Store(false)
	d.wantRun(t, "run 2")
}

func TestAFateStaysUnknownIfTheLinkClosesFirst(t *testing.T) {
	t.Parallel()
	d := newDoubter(t, "redis")
	d.asksFail.Store(true)
	d.giveUp(t, true)
	expect.Await(t, "the link to ask", func() bool { return d.asks.Load() > 0 })
	expect.NoError(t, d.Close())
	expect.Equal(t, "the fate", receive(t, d.fates), redislink.Unknown)
}
