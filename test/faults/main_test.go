// Package faults_test breaks Redis, or the way to it, under a real gRPC server
// whose go-redis client has default options.
package faults_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestMain(m *testing.M) { redistest.Main(m) }

const (
	once     = `idempotency: {key: "request.id", wait: "1m", lease: "1m"} `
	locked   = `lock: {name: "account", wait: "1m", lease: "1m"} `
	refusing = `on_store_error: ON_STORE_ERROR_REFUSE `
	local    = `on_store_error: ON_STORE_ERROR_LOCAL `
	failures = `count_if: "status.code != OK" `
)

func hourly(name string, count int, rest string) string {
	return fmt.Sprintf(`rate_limit: {name: %q, limit: {count: %d, per: "1h"} %s} `, name, count, rest)
}

func id(value any) *rig.Request { return &rig.Request{Id: fmt.Sprint(value)} }

func start(t *testing.T, client redis.UniversalClient, methods rig.Methods, handle rig.Handler, opts ...interceptor.Option) rig.Replica {
	t.Helper()
	return rig.Start(t, methods, handle, append(opts, interceptor.WithRedis(client))...)
}

// A journal keeps the messages that a guard logs.
type journal struct {
	mu       sync.Mutex
	messages []string
}

func (j *journal) option() interceptor.Option { return interceptor.WithLogger(slog.New(j)) }

func (j *journal) lines() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.messages)
}

func (j *journal) Handle(_ context.Context, r slog.Record) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.messages = append(j.messages, r.Message)
	return nil
}

func (j *journal) Enabled(context.Context, slog.Level) bool { return true }
func (j *journal) WithAttrs([]slog.Attr) slog.Handler       { return j }
func (j *journal) WithGroup(string) slog.Handler            { return j }

func ownNamespace(t *testing.T) interceptor.Option {
	return interceptor.WithNamespace(redistest.Namespace(t))
}
