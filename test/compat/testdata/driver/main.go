// Command driver is the server that test/compat builds twice: against the release,
// and against this tree. It may use only what the release exports.
//
// It prints its address, and then answers each line of input, a command in JSON,
// with one line of JSON.
package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"log"
	"log/slog"
	"net"
	"os"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
)

type config struct {
	Name        string
	Descriptors []byte
	Namespace   string
	Cluster     bool
	Proxies     map[string]string // by Redis node
	Postgres    string            // a URL, in place of Redis
}

type command struct {
	Verb   string
	Target admin.Target
	Change admin.Change
	Record admin.RecordKey
}

func main() {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	logging.Disable()
	var c config
	check(json.Unmarshal([]byte(os.Getenv("PROTOGUARD_TEST_CHILD")), &c))
	var set descriptorpb.FileDescriptorSet
	check(proto.Unmarshal(c.Descriptors, &set))
	files := must(protodesc.NewFiles(&set))
	guard := must(interceptor.New(store(c), interceptor.WithFiles(files), interceptor.WithNamespace(c.Namespace), interceptor.WithTrustedProxies(),
		interceptor.WithStoreTimeout(time.Minute), interceptor.WithUser(func(ctx context.Context) string { return header(ctx, "user") })))

	s := &service{name: c.Name, release: make(chan struct{})}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(recovery, guard.UnaryServerInterceptor()))
	server.RegisterService(s.describe(must(files.FindFileByPath("test.proto")).Services().Get(0)), nil)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { check(server.Serve(listener)) }()
	fmt.Println(listener.Addr())

	for commands := json.NewDecoder(os.Stdin); commands.More(); {
		var cmd command
		check(commands.Decode(&cmd))
		if cmd.Verb == "release" {
			s.release <- struct{}{}
			continue
		}
		var reply struct {
			Value any
			Error string
		}
		var err error
		if reply.Value, err = operate(guard.Admin(), cmd); err != nil {
			reply.Error = err.Error()
		}
		check(json.NewEncoder(os.Stdout).Encode(reply))
	}
}

func store(c config) interceptor.Option {
	if c.Postgres != "" {
		table := must(idempotency.NewPostgresStore(must(sql.Open("pgx", c.Postgres)), idempotency.PostgresOptions{Timeout: time.Minute}))
		check(table.Migrate(context.Background()))
		return interceptor.WithIdempotencyStore("sql", table)
	}
	opts := &redis.UniversalOptions{IsClusterMode: c.Cluster}
	for node := range c.Proxies {
		opts.Addrs = append(opts.Addrs, node)
	}
	opts.Dialer = func(ctx context.Context, network, node string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, c.Proxies[node])
	}
	return interceptor.WithRedis(redis.NewUniversalClient(opts))
}

func operate(a *admin.Admin, cmd command) (any, error) {
	ctx := context.Background()
	switch cmd.Verb {
	case "usage":
		return a.Usage(ctx, cmd.Target)
	case "reset":
		return a.Reset(ctx, cmd.Target)
	case "lock":
		return a.Lock(ctx, cmd.Target)
	case "record":
		r, err := a.Record(ctx, cmd.Record)
		return admin.Record{State: r.State, Attempt: r.Attempt, LeaseLeft: r.LeaseLeft}, err // the rest is not JSON
	case "resolve record":
		return nil, a.ResolveRecord(ctx, cmd.Record, admin.Answer{Status: status.New(codes.AlreadyExists, "resolved")})
	case "delete record":
		return nil, a.DeleteRecord(ctx, cmd.Record)
	case "set override":
		set, _, err := a.SetOverride(ctx, cmd.Target, cmd.Change)
		return set, err
	case "clear override":
		return a.ClearOverride(ctx, cmd.Target)
	case "overrides":
		return a.Overrides(ctx)
	}
	return nil, fmt.Errorf("unknown verb %q", cmd.Verb)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
