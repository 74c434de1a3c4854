// Command demo-server is a small account service guarded by protoguard. Its
// rules are in proto/demo/v1/account.proto, and its wiring is in server.go.
//
//	go run ./cmd/demo-server -tour
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/protoguard/protoguard/cmd/demo-server/internal/tour"
	"github.com/protoguard/protoguard/internal/redislink/redisurl"
)

type config struct {
	listen, metrics     string
	connect             string
	redisURL, namespace string
	storeTimeout        time.Duration
	tour                bool
}

func main() {
	c, err := parseFlags(os.Args[1:])
	if err != nil {
		fmt.Fprintf(os.Stderr, "demo-server: %v (see -help)\n", err)
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if c.tour {
		err = runTour(ctx, c, os.Stdout)
	} else {
		err = runServer(ctx, c)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo-server:", err)
		os.Exit(1)
	}
}

func parseFlags(args []string) (config, error) {
	var c config
	flags := flag.NewFlagSet("demo-server", flag.ExitOnError)
	flags.BoolVar(&c.tour, "tour", false, "call the service on a free loopback port, show the answers and exit")
	flags.StringVar(&c.listen, "listen", "", "serve gRPC at `host:port` (default 127.0.0.1:50051)")
	flags.StringVar(&c.connect, "connect", "", "also serve Connect and gRPC-Web at http://`host:port`")
	flags.StringVar(&c.metrics, "metrics", "", "serve Prometheus metrics at http://`host:port`/metrics")
	flags.StringVar(&c.redisURL, "redis", "", "keep state in the Redis at `URL` instead of an embedded one")
	flags.StringVar(&c.namespace, "namespace", "demo", "begin every Redis key with `name`")
	flags.DurationVar(&c.storeTimeout, "store-timeout", 0, "how long a call waits for Redis (default 250ms; 10s if embedded or on tour)")
	flags.Usage = func() {
		fmt.Fprintln(flags.Output(), "Usage: demo-server [flags]")
		flags.PrintDefaults()
		fmt.Fprintf(flags.Output(), "\n%s\n", redisurl.Usage)
	}
	_ = flags.Parse(args) // exits on error

	switch {
	case flags.NArg() > 0: // not quoted, since it may be a URL with a password
		return c, errors.New("only flags are expected; a URL goes after -redis")
	case c.tour && (c.listen != "" || c.metrics != "" || c.connect != ""):
		return c, errors.New("-tour picks its own port and exits, so it takes neither -listen nor -metrics nor -connect")
	case c.namespace == "":
		return c, errors.New("-namespace is empty")
	case c.storeTimeout < 0:
		return c, errors.New("-store-timeout is negative")
	}
	if c.tour || c.redisURL == "" {
		// miniredis runs Lua slowly, and a busy machine should not look like an outage.
		c.storeTimeout = cmp.Or(c.storeTimeout, 10*time.Second)
	}
	return c, nil
}

func runServer(ctx context.Context, c config) error {
	listener, err := net.Listen("tcp", cmp.Or(c.listen, "127.0.0.1:50051"))
	if err != nil {
		return fmt.Errorf("-listen: %w", err)
	}
	defer listener.Close()
	return serve(ctx, c, listener, slog.New(slog.NewTextHandler(os.Stderr, nil)))
}

func runTour(ctx context.Context, c config, out io.Writer) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer listener.Close()
	// The tour leaves a ban and full limits behind, which no one else should meet.
	c.namespace += "-tour-" + rand.Text()[:8]
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))

	// Whichever of the two ends first stops the other.
	ctx, stop := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() {
		served <- serve(ctx, c, listener, logger)
		stop()
	}()
	err = tour.Run(ctx, listener.Addr().String(), out)
	stop()
	return cmp.Or(<-served, err)
}
