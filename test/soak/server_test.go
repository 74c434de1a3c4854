//go:build unix

// Package soak_test sends mixed traffic to three server processes while things
// break. Their handlers write what they do to one file, and an audit of that file
// alone says whether a promise was broken.
package soak_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/lock"
)

// Headers that the traffic sends.
const (
	sentHeader = "sent" // Unix microseconds
	workHeader = "work" // how long the handler takes
	sizeHeader = "size" // how many bytes it adds to its answer
	hogsHeader = "hogs" // for how long it leaves 500 goroutines computing
)

type config struct {
	Descriptors  []byte
	Ledger       string // a file
	Postgres     string // the URL of the guard's own ledger, if it has one
	Redis        redistest.Endpoint
	Proxies      map[string]string // by node
	StoreTimeout time.Duration
	ReplicaAcks  int
	Partitions   int
	OnStoreError string // default: refuse
	// With a RoundTrip the process is no server, but the way to a distant Redis.
	RoundTrip time.Duration
}

func TestMain(m *testing.M) {
	proctest.RunChild(func(c config) {
		if c.RoundTrip > 0 {
			relay(c)
		} else {
			serve(c)
		}
	})
	redistest.Main(m)
}

// serve starts a server and prints its address.
func serve(c config) {
	logging.Disable()
	ledger, err := os.OpenFile(c.Ledger, os.O_WRONLY|os.O_APPEND, 0)
	proctest.Check(err)
	opts, err := c.Redis.Options()
	proctest.Check(err)
	if len(c.Proxies) > 0 {
		opts.Dialer = func(ctx context.Context, network, node string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, c.Proxies[node])
		}
	}
	w := &witness{ledger: ledger}
	options := []interceptor.Option{
		interceptor.WithRedis(redis.NewUniversalClient(opts)), interceptor.WithLogger(slog.New(slog.NewTextHandler(w, nil))),
		interceptor.WithStoreTimeout(c.StoreTimeout), interceptor.WithReplicaAcks(c.ReplicaAcks), interceptor.WithPartitions(c.Partitions),
		interceptor.WithUsageHook(w.billed), interceptor.WithMeterProvider(incidents{witness: w}),
	}
	if c.Postgres != "" {
		book, err := openLedger(c.Postgres)
		proctest.Check(err)
		options = append(options, interceptor.WithLedger(book))
	}
	server, err := rig.Serve(c.Descriptors, w.handle, nil, options...)
	proctest.Check(err)
	fmt.Println(server.Addr)
}

// A witness is the handler of every method. Each event is one append, so the
// ledger has the true order across processes, and outlives a kill.
type witness struct {
	ledger io.Writer
	runs   atomic.Int64
}

func (w *witness) write(e event) { proctest.Check(json.NewEncoder(w.ledger).Encode(e)) }

// Write takes the guard's log.
func (w *witness) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("Redis is unavailable")) {
		w.write(event{Kind: outage, Run: string(line)})
	}
	return len(line), nil
}

func (w *witness) handle(ctx context.Context, req *rig.Request) (*rig.Response, error) {
	method, _ := grpc.Method(ctx)
	switch path.Base(method) {
	case meteredMethod:
		return nil, w.generate(ctx, req)
	case soldMethod:
		return nil, sell(ctx, req)
	}
	e := event{
		Kind: began, Run: fmt.Sprint(os.Getpid(), "/", w.runs.Add(1)), Method: path.Base(method), At: time.Now().UnixMicro(),
		ID: req.GetId(), Phone: req.GetPhone(), User: rig.Header(ctx, "user"), Failed: req.GetN() != 0, Tokens: map[string]int64{},
	}
	e.Sent, _ = strconv.ParseInt(rig.Header(ctx, sentHeader), 10, 64)
	for _, account := range req.GetList() {
		e.Tokens[account], _ = lock.TokenFor(ctx, "account", account)
	}
	w.write(e)

	if starve, err := time.ParseDuration(rig.Header(ctx, hogsHeader)); err == nil {
		for end, i := time.Now().Add(starve), 0; i < 500; i++ {
			go func() {
				for time.Now().Before(end) {
					rig.Compute(time.Millisecond)
				}
			}()
		}
	}
	work, _ := time.ParseDuration(rig.Header(ctx, workHeader))
	for ; work > 0 && ctx.Err() == nil; work -= heartbeat {
		w.write(event{Kind: working, Run: e.Run})
		time.Sleep(min(work, heartbeat))
	}
	if cause := context.Cause(ctx); cause == nil || errors.Is(cause, context.Canceled) || errors.Is(cause, context.DeadlineExceeded) {
		w.write(event{Kind: ended, Run: e.Run})
	} else {
		w.write(event{Kind: lostLease, Run: e.Run})
	}
	size, _ := strconv.Atoi(rig.Header(ctx, sizeHeader))
	return &rig.Response{Text: e.Run + strings.Repeat(" ", size)}, status.Error(codes.Code(req.GetN()), "on request")
}
