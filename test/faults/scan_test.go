package faults_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// wantNoStart expects New to fail with all the texts.
func wantNoStart(t *testing.T, client redis.UniversalClient, methods rig.Methods, opts []interceptor.Option, texts ...string) {
	t.Helper()
	server, err := rig.Serve(methods.Compile(t), done, nil, append(opts, interceptor.WithRedis(client))...)
	if err == nil {
		server.GRPC.Stop()
		t.Fatalf("the server started, want an error with %q (Close: %v)", texts, server.Guard.Close())
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("got %q, want it to say %q", err, text)
		}
	}
}

// A scanHook answers SCAN in Redis's place, for as long as its function says so.
type scanHook func(*redis.ScanCmd) (answered bool)

func (scanHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (scanHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (h scanHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if scan, ok := cmd.(*redis.ScanCmd); ok && h(scan) {
			return scan.Err()
		}
		return next(ctx, cmd)
	}
}

type busyError struct{ error }

func (busyError) RedisError() {}

func TestAUsedNamespaceNeverPassesForANewOne(t *testing.T) {
	t.Parallel()
	methods, six := rig.Methods{"Send": hourly("a", 1, refusing)}, []interceptor.Option{interceptor.WithPartitions(6)}
	// used returns a Redis with a spent limit, whose server last ran more than a day ago.
	used := func(t *testing.T, opts ...redistest.Option) *redistest.Server {
		server := redistest.Start(t, opts...)
		r := start(t, server.Client(t), methods, done)
		r.Call("Send", id("")).Is(rig.OK)
		expect.NoError(t, r.Guard.Close())
		expect.NoError(t, server.Client(t).Del(t.Context(), "pg:o1:seen:{pg:o1:overrides}").Err())
		return server
	}

	t.Run("an ACL denies SCAN", func(t *testing.T) {
		server := used(t)
		expect.NoError(t, server.Client(t).Do(t.Context(), "acl", "setuser", "default", "-scan").Err())
		wantNoStart(t, server.Client(t), methods, six, "+scan")
		start(t, server.Client(t), methods, done).Call("Send", id("")).Is(rig.Limited)
	})
	t.Run("SCAN is renamed", func(t *testing.T) {
		wantNoStart(t, used(t, redistest.WithArgs("--rename-command", "SCAN", "")).Client(t), methods, six, "rename-command")
	})
	t.Run("the keys are far down the scan", func(t *testing.T) {
		client := used(t).Client(t)
		var pages atomic.Int32
		client.AddHook(scanHook(func(scan *redis.ScanCmd) bool {
			if pages.Add(1) > 100 {
				scan.Args()[1] = 0 // the real scan begins here
				return false
			}
			scan.SetVal(nil, 1)
			return true
		}))
		wantNoStart(t, client, methods, six, "it has 0, and this process is set to 6")
	})
	t.Run("the scan breaks off", func(t *testing.T) {
		client := used(t).Client(t)
		client.AddHook(scanHook(func(scan *redis.ScanCmd) bool {
			scan.SetErr(busyError{errors.New("BUSY Redis is busy running a script")})
			return true
		}))
		start(t, client, methods, done, six...).Call("Send", id("")).Is(rig.Unavailable)
		expect.Equal(t, "records", client.Keys(t.Context(), "*"+redistest.PartitionsRecord+"*").Val(), []string{})
	})
	t.Run("a wrapper hides the masters", func(t *testing.T) {
		client := redistest.Shared(t, "cluster").Client(t)
		for range 6 { // each namespace has one key, on any master
			namespace := redistest.Namespace(t)
			expect.NoError(t, client.Set(t.Context(), namespace+":r1:a:hash", "", time.Hour).Err())
			wantNoStart(t, wrappers["hidden"](t, client), methods, append(six, interceptor.WithNamespace(namespace)), "it has 0, and this process is set to 6")
		}
	})
}
