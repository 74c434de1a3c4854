package compat_test

import (
	"context"
	"time"

	"github.com/protoguard/protoguard/adapter/connectv1"
	"github.com/protoguard/protoguard/adapter/connectv2"
	"github.com/protoguard/protoguard/adapter/gateway"
	"github.com/protoguard/protoguard/adapter/nethttp"
	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/client"
	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/idempotency/idempotencytest"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/lock"
	"github.com/protoguard/protoguard/lock/locktest"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/ratelimit/ratelimittest"
	"github.com/protoguard/protoguard/rules"
)

// This file only has to compile. It uses the Go names that the user docs of a release show.
// At a release, add the new ones.

var _ = []any{
	connectv1.NewInterceptor,

	connectv2.NewInterceptor,

	gateway.ErrorHandler, gateway.Options,

	nethttp.Error, nethttp.Middleware, nethttp.WithMaxBodySize, new(nethttp.Option),

	new(admin.Adjustment).ID, new(admin.Adjustment).Units, new(admin.Adjustment).UntilUsed, new(admin.Count).Count,
	new(admin.Count).Per, new(admin.Count).Period, new(admin.Lock).Name, new(admin.Options).Namespace, new(admin.Options).PolicyFiles,
	new(admin.Partitions).Count, new(admin.Record).Method, new(admin.Target).Key, new(admin.Target).Method, new(admin.Target).Rule,
	new(admin.Usage).Limits, new(admin.Usage).RetryAfter, new(admin.Usage).Rule, admin.New, new(admin.Admin).Close,
	new(admin.Admin).FinishPartitionMove, new(admin.Admin).Grant, new(admin.Admin).Lock, new(admin.Admin).MovePartitions,
	new(admin.Admin).Partitions, new(admin.Admin).Record, new(admin.Admin).Usage, new(admin.Adjustment), new(admin.Admin),
	new(admin.Count), new(admin.Lock), new(admin.Options), new(admin.Partitions), new(admin.Record), new(admin.Target),
	new(admin.Usage), admin.ErrUnavailable, new(admin.LimitUsage).Used, new(admin.LimitUsage).Remaining, new(admin.LimitUsage).Granted,
	new(admin.LimitUsage).Period, new(admin.LimitUsage).PeriodEnd,

	client.UnaryClientInterceptor, client.WithMaxAttempts, new(client.Option),

	new(guardtest.Refusal).Reason, new(guardtest.Refusal).RetryAfter, new(guardtest.Refusal).Rule, guardtest.FromIP, guardtest.New,
	guardtest.NewAt, guardtest.RefusalOf, new(guardtest.Guard).Advance, new(guardtest.Guard).Now, new(guardtest.Guard).Serve,
	new(guardtest.Guard), new(guardtest.Refusal),

	new(idempotency.ID).Name, new(idempotency.MemoryOptions).Now, new(idempotency.PostgresOptions).Namespace,
	new(idempotency.Record).Fingerprint, new(idempotency.Record).FingerprintVersion, new(idempotency.RedisOptions).Namespace,
	new(idempotency.RedisOptions).Partitions, new(idempotency.RedisOptions).RecordedPartitions, new(idempotency.Request).Fingerprint,
	new(idempotency.Request).FingerprintVersion, new(idempotency.Request).Key, new(idempotency.Request).Name,
	new(idempotency.Request).Scope, new(idempotency.Request).Wait, new(idempotency.Ticket).Fingerprint,
	new(idempotency.Ticket).FingerprintVersion, new(idempotency.Ticket).ID, new(idempotency.Ticket).Token, idempotency.Key,
	idempotency.New, idempotency.NewMemoryStore, idempotency.NewPostgresStore, idempotency.NewRedisStore, idempotency.PostgresSchema,
	idempotency.Tx, new(idempotency.Claim).Context, new(idempotency.MemoryStore).Delete, new(idempotency.PostgresStore).Close,
	new(idempotency.PostgresStore).Delete, new(idempotency.PostgresStore).Migrate, new(idempotency.PostgresStore).Tx,
	new(idempotency.RedisStore).Close, new(idempotency.RedisStore).Delete, new(idempotency.Runner).Close,
	new(idempotency.Runner).Delete, new(idempotency.Runner).Do, new(idempotency.Runner).Resolve, new(idempotency.State).String,
	new(idempotency.ID), new(idempotency.MemoryOptions), new(idempotency.Options), new(idempotency.PostgresOptions),
	new(idempotency.Record), new(idempotency.RedisOptions), new(idempotency.Request), new(idempotency.Store), new(idempotency.Ticket),
	idempotency.ErrClaimLost, idempotency.ErrNoEffect, idempotency.ErrOverloaded, idempotency.ErrUnavailable,
	new(idempotency.InProgressError).RetryAfter,

	idempotencytest.TestStore,

	new(interceptor.Caller).Addr, new(interceptor.Caller).Header, new(interceptor.Caller).IdempotencyKey,
	new(interceptor.Decision).Err, new(interceptor.Decision).Method, new(interceptor.Decision).Reason, new(interceptor.Decision).Rule,
	new(interceptor.Quota).Count, new(interceptor.Quota).Granted, new(interceptor.Quota).Per, new(interceptor.Quota).Period,
	new(interceptor.Quota).PeriodEnd, new(interceptor.Quota).Remaining, new(interceptor.Quota).Rule, new(interceptor.Quota).Used,
	new(interceptor.Refusal).Message, new(interceptor.Refusal).Method, new(interceptor.Refusal).Reason,
	new(interceptor.Refusal).RetryAfter, new(interceptor.Refusal).Rule, new(interceptor.Rejection).Err,
	new(interceptor.Rejection).Method, new(interceptor.Rejection).Refusal, new(interceptor.Rejection).Request,
	new(interceptor.Rejection).Response, new(interceptor.Rejection).Rule, new(interceptor.UsageEvent).ID,
	new(interceptor.UsageEvent).Key, new(interceptor.UsageEvent).Method, new(interceptor.UsageEvent).PeriodEnd,
	new(interceptor.UsageEvent).Rule, new(interceptor.UsageEvent).Time, new(interceptor.UsageEvent).Units,
	interceptor.ContextWithCaller, interceptor.New, interceptor.Quotas, interceptor.Spend, interceptor.WithCloseTimeout,
	interceptor.WithDecisionHook, interceptor.WithIPv6Prefix, interceptor.WithIdempotencyStore, interceptor.WithLockStore,
	interceptor.WithLogger, interceptor.WithMaxResultSize, interceptor.WithMaxWaiters, interceptor.WithMemoryLimits,
	interceptor.WithMeterProvider, interceptor.WithNamespace, interceptor.WithPartitions, interceptor.WithPolicyFS,
	interceptor.WithPolicyFile, interceptor.WithQuotaTrailers, interceptor.WithRateLimitStore, interceptor.WithRecordedPartitions,
	interceptor.WithRedis, interceptor.WithRejectHandler, interceptor.WithReplicaAcks, interceptor.WithServices,
	interceptor.WithStoreTimeout, interceptor.WithTrustedProxies, interceptor.WithUsageHook, interceptor.WithUser, interceptor.WithVar,
	new(interceptor.Guard).Admin, new(interceptor.Guard).Close, new(interceptor.Guard).Do, new(interceptor.Guard).Peek,
	new(interceptor.Guard).StreamServerInterceptor, new(interceptor.Guard).UnaryServerInterceptor, new(interceptor.Caller),
	new(interceptor.Decision), new(interceptor.Guard), new(interceptor.Option), new(interceptor.Quota), new(interceptor.Reason),
	new(interceptor.Refusal), new(interceptor.Rejection), new(interceptor.UsageEvent), interceptor.ReasonBanned,
	interceptor.ReasonRateLimited, interceptor.ReasonStoreOverloaded,

	new(lock.ID).Name, new(lock.MemoryOptions).Now, new(lock.RedisOptions).Namespace, new(lock.RedisOptions).Partitions,
	new(lock.RedisOptions).RecordedPartitions, new(lock.Request).Keys, new(lock.Request).Name, new(lock.Request).Wait, lock.New,
	lock.NewMemoryStore, lock.NewRedisStore, lock.Token, lock.TokenFor, new(lock.Lease).Context, new(lock.Locker).Acquire,
	new(lock.Locker).Close, new(lock.Locker).Do, new(lock.Locker).StopWaiting, new(lock.MemoryStore).Acquire,
	new(lock.RedisStore).Acquire, new(lock.RedisStore).Close, new(lock.ID), new(lock.Locker), new(lock.MemoryOptions),
	new(lock.Options), new(lock.RedisOptions), new(lock.Request), new(lock.Store), lock.ErrLost, lock.ErrOverloaded,
	lock.ErrUnavailable, new(lock.BusyError).RetryAfter,

	locktest.TestStore,

	new(ratelimit.Check).Key, new(ratelimit.Check).Rule, new(ratelimit.Decision).Allowed, new(ratelimit.Decision).RetryAfter,
	new(ratelimit.Limit).Count, new(ratelimit.Limit).Per, new(ratelimit.MemoryOptions).Now, new(ratelimit.Options).Now,
	new(ratelimit.RedisOptions).Namespace, new(ratelimit.RedisOptions).Partitions, new(ratelimit.RedisOptions).RecordedPartitions,
	new(ratelimit.Rule).Limits, new(ratelimit.Rule).Name, new(ratelimit.Rule).Scope, new(ratelimit.Rule).Wait, ratelimit.New,
	ratelimit.NewMemoryStore, ratelimit.NewRedisStore, new(ratelimit.Limiter).Allow, new(ratelimit.Limiter).Close,
	new(ratelimit.Limiter).Reserve, new(ratelimit.Limiter).StopWaiting, new(ratelimit.Limiter).Take, new(ratelimit.Limiter).Wait,
	new(ratelimit.RedisStore).Close, new(ratelimit.Transaction).Keys, new(ratelimit.Check), new(ratelimit.Decision),
	new(ratelimit.Limit), new(ratelimit.Limiter), new(ratelimit.MemoryOptions), new(ratelimit.Options), new(ratelimit.RedisOptions),
	new(ratelimit.Rule), new(ratelimit.Store), ratelimit.ErrOverloaded, ratelimit.ErrUnavailable,

	ratelimittest.TestStore,

	rules.ReadPolicyFile, new(rules.PolicyFile),
}

// The docs also invite users to write stores. These are their methods, as a release has them.
type (
	limitStore interface {
		Apply(context.Context, *ratelimit.Transaction) error
	}
	recordStore interface {
		Claim(context.Context, idempotency.Ticket) (idempotency.Record, bool, error)
		Renew(context.Context, idempotency.Ticket) (bool, error)
		Finish(context.Context, idempotency.Ticket, idempotency.Ending) (bool, error)
		Watch(idempotency.ID) (<-chan string, func())
		Get(context.Context, idempotency.ID) (idempotency.Record, error)
		Delete(context.Context, idempotency.ID) (bool, error)
	}
	lockStore interface {
		Acquire(context.Context, lock.Claim) (lock.Place, error)
		Renew(context.Context, lock.Claim) (lock.Place, error)
		Release(context.Context, lock.Claim) (bool, error)
		Inspect(context.Context, lock.ID) (lock.State, error)
		Watch(string) (<-chan string, func())
	}
)

var (
	_ ratelimit.Store   = limitStore(nil)
	_ idempotency.Store = recordStore(nil)
	_ lock.Store        = lockStore(nil)

	_ func(time.Time, []string) ([]ratelimit.Write, error) = new(ratelimit.Transaction).Run
)

// What a store reads and returns.
var _ = []any{
	ratelimit.Write{Key: "", Value: "", TTL: 0},

	idempotency.Ticket{ID: idempotency.ID{Hash: [16]byte{}}, TTL: 0, Lease: 0, Timeout: 0, RerunAbandoned: false, Watching: false},
	idempotency.Ending{State: 0, Attempt: 0, Result: nil}, idempotency.Record{State: 0, Attempt: 0, Result: nil, LeaseLeft: 0},
	idempotency.Absent, idempotency.Running, idempotency.Abandoned, idempotency.Completed, idempotency.ResultDropped, idempotency.Unreadable,
	new(idempotency.TxStore),

	lock.Claim{ID: lock.ID{Hash: ""}, Owner: "", Permits: 0, Lease: 0, QueueLease: 0, MaxQueue: 0}, lock.Absent, lock.Queued, lock.Held,
	lock.Place{Status: 0, Token: 0, Ahead: 0, Age: 0}, lock.State{Holders: nil, Queue: nil},
	lock.Entry{Owner: "", Token: 0, Permits: 0, Age: 0, ExpiresIn: 0},
}
