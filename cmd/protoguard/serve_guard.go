package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/transport/proxy"
	"github.com/protoguard/protoguard/ledger"
)

// guardFlags stand for the options of package interceptor that the other commands do not share.
type guardFlags struct {
	ClientIPHeader  string        `help:"The header in which trusted proxies report the caller's address. Default: x-forwarded-for." name:"client-ip-header" placeholder:"NAME" env:"PROTOGUARD_CLIENT_IP_HEADER"`
	QuotaTrailers   bool          `help:"Send ratelimit-remaining and its like with admitted calls too." env:"PROTOGUARD_QUOTA_TRAILERS"`
	StoreTimeout    time.Duration `help:"How long Redis may be silent before it counts as unavailable." default:"250ms" env:"PROTOGUARD_STORE_TIMEOUT"`
	ReplicaAcks     int           `help:"How many of Redis's replicas must have each claim and lock." placeholder:"N" env:"PROTOGUARD_REPLICA_ACKS"`
	Partitions      int           `help:"The partitions of a new namespace. One that is in use keeps its own." placeholder:"N" env:"PROTOGUARD_PARTITIONS"`
	EvictionAllowed bool          `help:"Accept a Redis that evicts keys, and so may forget records, locks and quotas." env:"PROTOGUARD_EVICTION_ALLOWED"`
	StartTimeout    time.Duration `help:"How long to wait for the upstream, if the rules come from its reflection." default:"1m" env:"PROTOGUARD_START_TIMEOUT"`

	ThresholdWebhook string `help:"POST here, in JSON, when a key's usage reaches a share in notify_at." placeholder:"URL" env:"PROTOGUARD_THRESHOLD_WEBHOOK"`
}

// inFlags turns the library's advice into the command's.
var inFlags = strings.NewReplacer(
	"interceptor.WithUser", "--identify or --user-header",
	"is registered with interceptor.WithVar", "can be had without --identify",
	"interceptor.WithTrustedProxies with your proxies' networks, or with none", "--trusted-proxy with your proxies' networks, or with 'none'",
	"interceptor.WithEvictionAllowed", "--eviction-allowed", "WithEvictionAllowed", "--eviction-allowed",
	"WithUser finds no user", "no user is named", "that authentication runs before the guard", "--identify or --user-header",
	"WithTrustedProxies", "--trusted-proxy", "WithClientIPHeader", "--client-ip-header", "WithIPv6Prefix", "--ipv6-prefix",
	"WithPartitions", "--partitions", "WithReplicaAcks", "--replica-acks", "WithRedis", "--redis", "WithLedger", "--ledger",
)

// logInFlags does the same for the messages of the library's log.
func logInFlags(groups []string, a slog.Attr) slog.Attr {
	if len(groups) == 0 && a.Key == slog.MessageKey {
		a.Value = slog.StringValue(inFlags.Replace(a.Value.String()))
	}
	return a
}

// A flagError is an error of the library's, in the command's words.
type flagError struct{ error }

func (e flagError) Error() string {
	text := inFlags.Replace(e.error.Error())
	if strings.Contains(text, " is registered") {
		text += "\nthe proxy has no on_reject handlers, and only the stores memory and, with --redis, redis: a --policy-file can replace the rule"
	}
	return text
}

func (e flagError) Unwrap() error { return e.error }

// openGuard leaves its clients open until the process ends.
func (c *serveCommand) openGuard(ctx context.Context, s *session, config proxy.Config, thresholds *notifier) (*interceptor.Guard, error) {
	files, services, err := c.readRules(ctx, s, config)
	if err != nil {
		return nil, err
	}
	// This first reading tells which vars the rules need.
	set, err := policy.Compile(files, policy.Config{Services: services, PolicyFiles: s.policies, Offline: true})
	if err != nil {
		return nil, err
	}
	if err := checkServable(set); err != nil {
		return nil, err
	}
	opts := append(c.callerOptions(config, set),
		interceptor.WithFiles(files), interceptor.WithServices(services...),
		interceptor.WithLogger(config.Logger), interceptor.WithMeterProvider(config.Meters), interceptor.WithIPv6Prefix(s.IPv6Prefix),
		interceptor.WithMaxResultSize(config.MaxMessageSize+128<<10), // with room for its metadata
		interceptor.WithThresholdHook(thresholds.notify),
	)
	for _, file := range s.policies {
		opts = append(opts, interceptor.WithPolicyFile(file.Name))
	}
	if c.QuotaTrailers {
		opts = append(opts, interceptor.WithQuotaTrailers())
	}
	if strings.TrimSpace(s.LedgerURL) != "" {
		book, err := migratedLedger(ctx, s, config.Logger)
		if err != nil {
			return nil, err
		}
		opts = append(opts, interceptor.WithLedger(book))
	}
	stores, err := c.storeOptions(ctx, s, config)
	if err != nil {
		return nil, err
	}
	guard, err := interceptor.New(append(opts, stores...)...)
	if err != nil {
		return nil, flagError{err}
	}
	return guard, nil
}

func (c *serveCommand) callerOptions(config proxy.Config, set *policy.Set) (opts []interceptor.Option) {
	if len(c.TrustedProxy) > 0 {
		opts = append(opts, interceptor.WithTrustedProxies(config.TrustedProxies...))
	}
	if c.ClientIPHeader != "" {
		opts = append(opts, interceptor.WithClientIPHeader(c.ClientIPHeader))
	}
	if config.Identity.Target != "" || config.UserHeader != "" {
		opts = append(opts, interceptor.WithUser(proxy.User))
	}
	if config.Identity.Target != "" {
		var names []string
		for _, plan := range set.Plans() {
			names = append(names, plan.Vars...)
		}
		for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
			opts = append(opts, interceptor.WithVar(name, proxy.Var(name)))
		}
	}
	return opts
}

func (c *serveCommand) storeOptions(ctx context.Context, s *session, config proxy.Config) (opts []interceptor.Option, _ error) {
	if s.Redis == "" {
		config.Logger.Warn("without --redis, state is in this process: no replica shares it, and a restart forgets it")
		return nil, nil
	}
	client, err := s.openRedis()
	if err != nil {
		return nil, err
	}
	// A Redis that is away may return, but one that has refused these settings will do so again.
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	if err := client.Ping(ctx).Err(); redis.IsAuthError(err) || redis.HasErrorPrefix(err, "DB index") {
		return nil, fmt.Errorf("--redis: check the user, the password and the database's number: %w", err)
	}
	if c.EvictionAllowed {
		opts = append(opts, interceptor.WithEvictionAllowed())
	}
	return append(opts, interceptor.WithRedis(client), interceptor.WithNamespace(s.Namespace), interceptor.WithStoreTimeout(c.StoreTimeout),
		interceptor.WithReplicaAcks(c.ReplicaAcks), interceptor.WithPartitions(c.Partitions), interceptor.WithRecordedPartitions()), nil
}

// migratedLedger creates the tables that are missing, since no program in Go may be there to do so.
func migratedLedger(ctx context.Context, s *session, logger *slog.Logger) (*ledger.Postgres, error) {
	db, err := openDatabase("--ledger", s.LedgerURL, s.Timeout)
	if err != nil {
		return nil, err
	}
	book, err := ledger.NewPostgres(db, ledger.Options{Timeout: s.Timeout, Logger: logger})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	return book, book.Migrate(ctx)
}

// readRules falls back on the upstream's reflection, and waits for it: a sidecar may start first.
func (c *serveCommand) readRules(ctx context.Context, s *session, config proxy.Config) (*protoregistry.Files, []string, error) {
	s.forProxy = true
	if s.given() {
		return s.read(ctx, s.Timeout)
	}
	conn, err := config.Upstream.Dial()
	if err != nil {
		return nil, nil, fmt.Errorf("--upstream: %w", err)
	}
	defer conn.Close()
	config.Logger.Info("reading the rules from the upstream's reflection")
	waiting, cancel := context.WithTimeout(ctx, c.StartTimeout)
	defer cancel()
	conn.Connect()
	for state := conn.GetState(); state != connectivity.Ready && conn.WaitForStateChange(waiting, state); state = conn.GetState() {
		conn.Connect()
	}
	s.Server, s.transport, s.Plaintext = config.Upstream.Target, config.Upstream.TLS, config.Upstream.TLS == nil
	return s.read(ctx, s.Timeout) // which tells why, if it is still away
}

// checkServable finds the rules that need code in Go.
func checkServable(set *policy.Set) error {
	if len(set.Plans()) == 0 {
		return errors.New("no method has a rule, so the proxy would guard nothing\n" +
			"some servers' reflection leaves out options: " + useImage)
	}
	var mistakes []error
	for _, plan := range set.Plans() {
		for _, l := range plan.RateLimits {
			if l.Metered && !l.Spends() {
				mistakes = append(mistakes, fmt.Errorf(`%s: rule %q is metered, and the upstream cannot call Spend: add spend, such as spend: "response.tokens"`, plan.FullMethod, l.Name))
			}
		}
	}
	return errors.Join(mistakes...)
}
