//go:build unix

// Package once_test checks idempotency across real server processes, which are
// this test binary run again.
package once_test

import (
	"bufio"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// Headers that direct the server. They are no part of the fingerprint.
const (
	runHeader   = "run"      // names the call, and comes back in the response
	pauseHeader = "pause-at" // the point at which to say "paused" and wait for a line of input
	endHeader   = "end"      // how the handler ends: see transfer
)

type config struct {
	Descriptors []byte
	Redis       redistest.Endpoint
	Namespace   string
	Postgres    string // a URL, in place of Redis
}

func TestMain(m *testing.M) {
	proctest.RunChild(serve)
	redistest.Main(m)
}

var resume = make(chan struct{})

// serve prints its address and serves until its input ends.
func serve(c config) {
	var opts []interceptor.Option
	if c.Postgres == "" {
		client, err := c.Redis.Connect()
		proctest.Check(err)
		opts = append(opts, interceptor.WithRedis(client), interceptor.WithNamespace(c.Namespace))
	} else {
		db, err := sql.Open(pgtest.Driver, c.Postgres)
		proctest.Check(err)
		db.SetMaxOpenConns(4)
		db.SetMaxIdleConns(4)
		store, err := idempotency.NewPostgresStore(db, idempotency.PostgresOptions{Timeout: expect.Timeout})
		proctest.Check(err)
		proctest.Check(store.Migrate(context.Background()))
		opts = append(opts, interceptor.WithIdempotencyStore("ledger", pausingStore{store}))
	}
	server, err := rig.Serve(c.Descriptors, transfer, []grpc.UnaryServerInterceptor{outermost}, opts...)
	proctest.Check(err)
	fmt.Println(server.Addr)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		resume <- struct{}{}
	}
}

// reach pauses the call if it is to pause at this point.
func reach(ctx context.Context, point string) {
	if rig.Header(ctx, pauseHeader) == point {
		fmt.Println("paused")
		<-resume
	}
}

func outermost(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (response any, err error) {
	defer func() {
		if recover() != nil {
			err = status.Error(codes.Internal, "recovered")
		}
	}()
	reach(ctx, "received")
	response, err = next(ctx, req)
	reach(ctx, "replying")
	return response, err
}

// transfer answers "<run> <attempt>", and says so if it lost its claim.
func transfer(ctx context.Context, req *rig.Request) (*rig.Response, error) {
	reach(ctx, "claimed")
	if tx := idempotency.Tx(ctx); tx != nil {
		if err := book(ctx, tx, req.GetN()); err != nil {
			return nil, err
		}
	}
	switch rig.Header(ctx, endHeader) {
	case "panic":
		panic("on request")
	case "unavailable":
		return nil, interceptor.NoEffect(status.Error(codes.Unavailable, "no effect"))
	case "internal":
		return nil, status.Error(codes.Internal, "failed")
	case "once the claim is lost":
		if <-ctx.Done(); !errors.Is(context.Cause(ctx), idempotency.ErrClaimLost) {
			return nil, context.Cause(ctx)
		}
	}
	time.Sleep(time.Millisecond) // lets duplicates overlap
	return &rig.Response{Text: fmt.Sprint(rig.Header(ctx, runHeader), " ", idempotency.Attempt(ctx))}, nil
}

func book(ctx context.Context, tx *sql.Tx, cents int64) error {
	if _, err := tx.ExecContext(ctx, `UPDATE accounts SET cents = cents - $1 WHERE owner = 'payer'`, cents); err != nil {
		return err
	}
	reach(ctx, "debited")
	if _, err := tx.ExecContext(ctx, `UPDATE accounts SET cents = cents + $1 WHERE owner = 'payee'`, cents); err != nil {
		return err
	}
	reach(ctx, "credited")
	_, err := tx.ExecContext(ctx, `INSERT INTO ledger VALUES ($1, $2, $3)`, idempotency.Key(ctx), rig.Header(ctx, runHeader), cents)
	reach(ctx, "booked")
	return err
}

// A pausingStore adds the points on either side of the commit.
type pausingStore struct{ *idempotency.PostgresStore }

func (s pausingStore) Finish(ctx context.Context, t idempotency.Ticket, end idempotency.Ending) (bool, error) {
	reach(ctx, "handled")
	defer reach(ctx, "committed")
	return s.PostgresStore.Finish(ctx, t, end)
}
