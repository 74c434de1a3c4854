// Command driver is the server that TestCapture builds against a release. It may use
// only what every release exports; partitions.go is left out for the first one.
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
	"reflect"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/test/compat/redisclock"
)

type config struct {
	Descriptors     []byte
	Namespace       string
	Redis, Postgres string
	ClockAhead      time.Duration
	Partitions      int
}

// A command names a method of admin.Admin, and its arguments after the context.
type command struct {
	Method string
	Args   []json.RawMessage
}

var partitions = func(int) []interceptor.Option { return nil }

func main() {
	slog.SetLogLoggerLevel(slog.LevelWarn)
	var c config
	check(json.Unmarshal([]byte(os.Getenv("PROTOGUARD_TEST_CHILD")), &c))
	var set descriptorpb.FileDescriptorSet
	check(proto.Unmarshal(c.Descriptors, &set))
	files := must(protodesc.NewFiles(&set))

	client := redis.NewClient(&redis.Options{Addr: c.Redis})
	client.AddHook(redisclock.Hook(func() time.Time { return time.Now().Add(c.ClockAhead) }))
	table := must(idempotency.NewPostgresStore(must(sql.Open("pgx", c.Postgres)), idempotency.PostgresOptions{Timeout: time.Minute}))
	check(table.Migrate(context.Background()))
	guard := must(interceptor.New(append(partitions(c.Partitions),
		interceptor.WithFiles(files), interceptor.WithTrustedProxies(), interceptor.WithMaxResultSize(1000),
		interceptor.WithRedis(client), interceptor.WithNamespace(c.Namespace), interceptor.WithStoreTimeout(time.Minute),
		interceptor.WithIdempotencyStore("sql", table), interceptor.WithUser(func(ctx context.Context) string { return header(ctx, "user") }))...))

	server := grpc.NewServer(grpc.ChainUnaryInterceptor(recovery, guard.UnaryServerInterceptor()))
	server.RegisterService(describe(must(files.FindFileByPath("test.proto")).Services().Get(0)), nil)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { check(server.Serve(listener)) }()
	fmt.Println(listener.Addr())

	for commands := json.NewDecoder(os.Stdin); commands.More(); {
		var cmd command
		check(commands.Decode(&cmd))
		check(json.NewEncoder(os.Stdout).Encode(call(reflect.ValueOf(guard.Admin()).MethodByName(cmd.Method), cmd.Args)))
	}
}

// call returns the method's first result. Reflection lets one driver serve releases whose methods differ.
func call(method reflect.Value, encoded []json.RawMessage) any {
	args := []reflect.Value{reflect.ValueOf(context.Background())}
	for _, text := range encoded {
		arg := reflect.New(method.Type().In(len(args)))
		check(json.Unmarshal(text, arg.Interface()))
		args = append(args, arg.Elem())
	}
	results := method.Call(args)
	err, _ := results[len(results)-1].Interface().(error)
	check(err)
	return results[0].Interface()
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
