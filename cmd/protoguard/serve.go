package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/net/http/httpguts"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/internal/transport/proxy"
)

const (
	workers = 512
	// A proxy keeps little and allocates much, so Go would collect its garbage dozens of times a second.
	// Ballast is memory that counts as alive but is never touched. It lets that much more garbage gather.
	ballastSize = 32 << 20
)

type serveCommand struct {
	listening     `group:"Callers"`
	upstreamFlags `group:"Upstream"`
	guardFlags    `group:"Guard"`

	Identify     string   `group:"Who is calling" help:"The server with IdentityService, which gives user and vars: 'upstream', HOST:PORT or unix:PATH." placeholder:"ADDR" xor:"user" env:"PROTOGUARD_IDENTIFY"`
	UserHeader   string   `group:"Who is calling" help:"The header in which a trusted proxy names the user." placeholder:"NAME" xor:"user" env:"PROTOGUARD_USER_HEADER"`
	TrustedProxy []string `group:"Who is calling" help:"The addresses or networks of the proxies in front of this one, or 'none'." placeholder:"CIDR" env:"PROTOGUARD_TRUSTED_PROXY"`

	MaxMessageSize string        `group:"Running" help:"The largest request or response, once decompressed: bytes, or a size such as 16MiB." default:"4MiB" env:"PROTOGUARD_MAX_MESSAGE_SIZE"`
	MaxStreams     int           `group:"Running" help:"The most calls and streams that may be open." default:"20000" env:"PROTOGUARD_MAX_STREAMS"`
	MetricsListen  string        `group:"Running" help:"Serve /metrics, /readyz and /livez here, over plain HTTP." placeholder:"ADDR" env:"PROTOGUARD_METRICS_LISTEN"`
	StopDelay      time.Duration `group:"Running" help:"After SIGTERM, go on serving for this long while /readyz fails." env:"PROTOGUARD_STOP_DELAY"`
	StopTimeout    time.Duration `group:"Running" help:"Then wait this long for open calls." default:"20s" env:"PROTOGUARD_STOP_TIMEOUT"`
}

func (*serveCommand) Help() string {
	return "Without --image, the rules are read from the upstream's reflection. Without --redis, state is kept in memory."
}

// Run serves until SIGTERM or an interrupt. A second one ends the process at once.
func (c *serveCommand) Run(s *session) error {
	ctx, restoreSignals := signal.NotifyContext(s.ctx, syscall.SIGTERM, os.Interrupt)
	defer restoreSignals()
	if os.Getenv("GOGC")+os.Getenv("GOMEMLIMIT") == "" {
		defer runtime.KeepAlive(make([]byte, ballastSize))
	}
	logging := &slog.HandlerOptions{ReplaceAttr: logInFlags}
	logger := slog.New(slog.NewTextHandler(os.Stderr, logging))
	if s.JSON {
		logger = slog.New(slog.NewJSONHandler(os.Stderr, logging))
	}
	config, err := c.proxyConfig(s, logger)
	if err != nil {
		return err
	}
	monitor, err := newMonitor(c.MetricsListen != "")
	if err != nil {
		return err
	}
	config.Meters = monitor.meters
	thresholds, err := newNotifier(c.ThresholdWebhook, s, logger)
	if err != nil {
		return err
	}
	defer thresholds.close() // after the guard, whose last charges may reach one
	guard, err := c.openGuard(ctx, s, config, thresholds)
	if err != nil {
		return err
	}
	defer guard.Close() // for the early returns
	p, err := proxy.New(proxy.Guard{Engine: engine.Of(guard), Unary: guard.UnaryServerInterceptor(), Stream: guard.StreamServerInterceptor()}, config)
	if err != nil {
		return err
	}
	if err := p.CheckIdentity(ctx); err != nil {
		return fmt.Errorf("--identify: %w", err)
	}
	listener, err := listen(c.Listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer listener.Close()

	var stopping atomic.Bool
	failed := make(chan error, 2)
	if c.MetricsListen != "" {
		metricsListener, err := listen(c.MetricsListen)
		if err != nil {
			return fmt.Errorf("--metrics-listen: %w", err)
		}
		defer metricsListener.Close()
		go func() { failed <- monitor.serve(metricsListener, &stopping, p.Ready) }()
		logger.Info("serving metrics", "address", metricsListener.Addr().String())
	}
	go func() { failed <- p.Serve(listener) }()
	logger.Info("serving", "address", listener.Addr().String(), "upstream", c.Upstream, "methods_with_rules", len(engine.Of(guard).Rules.Plans()))

	select {
	case err = <-failed:
	case <-ctx.Done():
		restoreSignals()
		stopping.Store(true)
		logger.Info("stopping")
		time.Sleep(c.StopDelay)
	}
	draining, cancel := context.WithTimeout(s.ctx, c.StopTimeout)
	defer cancel()
	if err := p.Shutdown(draining); err != nil { // no failure: some streams never end by themselves
		logger.Warn("--stop-timeout has passed", "error", err)
	}
	return errors.Join(err, guard.Close())
}

func (c *serveCommand) proxyConfig(s *session, logger *slog.Logger) (config proxy.Config, err error) {
	config = proxy.Config{
		UserHeader: strings.ToLower(strings.TrimSpace(c.UserHeader)), IdentityTimeout: s.Timeout,
		MaxStreams: c.MaxStreams, Workers: workers, Logger: logger,
	}
	if config.TrustedProxies, err = parseProxies(c.TrustedProxy); err != nil {
		return config, err
	}
	size, err := humanize.ParseBytes(strings.TrimSpace(c.MaxMessageSize))
	if err != nil || size == 0 || size > math.MaxInt32 {
		return config, fmt.Errorf("--max-message-size: %q is no size above zero and below 2GiB, such as 16MiB", c.MaxMessageSize)
	}
	config.MaxMessageSize = int(size)
	switch name := config.UserHeader; {
	case c.MaxStreams <= 0:
		return config, errors.New("--max-streams must be above zero")
	case c.UserHeader != "" && (!httpguts.ValidHeaderFieldName(name) || strings.HasPrefix(name, "protoguard")):
		return config, fmt.Errorf("--user-header: %q cannot be used: give a name such as x-user", c.UserHeader)
	case name != "" && len(config.TrustedProxies) == 0:
		return config, errors.New("any caller could send --user-header: name the proxies that set it with --trusted-proxy")
	case s.Postgres != "":
		return config, errors.New("the proxy cannot keep idempotency records in PostgreSQL: drop --postgres or PROTOGUARD_POSTGRES; a ledger's flag is --ledger")
	case s.Server == "" && s.CACert+s.Cert+s.ServerName != "":
		return config, errors.New("--ca-cert, --cert and --server-name are for --server: TLS for callers has --tls-cert and --tls-key, and the upstream has --upstream-ca, --upstream-cert and --upstream-server-name")
	case reaches(c.Upstream, c.Listen):
		return config, errors.New("--upstream and --listen are the same address, so the proxy would call itself")
	case reaches(c.Identify, c.Listen):
		return config, errors.New("--identify and --listen are the same address, so the proxy would call itself")
	}
	if config.TLS, err = c.credentials(); err != nil {
		return config, err
	}
	if config.Upstream, err = c.server("--upstream", c.Upstream, c.UpstreamServerName, s.Plaintext); err != nil {
		return config, err
	}
	if identify := strings.TrimSpace(c.Identify); identify == "upstream" {
		config.Identity = config.Upstream
	} else if identify != "" {
		config.Identity, err = c.server("--identify", identify, "", s.Plaintext)
	}
	return config, err
}

func parseProxies(texts []string) (clientip.Proxies, error) {
	if len(texts) == 1 && strings.TrimSpace(texts[0]) == "none" {
		return nil, nil
	}
	var networks []netip.Prefix
	for _, text := range texts {
		network, err := netip.ParsePrefix(strings.TrimSpace(text))
		if addr := clientip.Parse(strings.TrimSpace(text)); addr.IsValid() {
			network, err = addr.Prefix(addr.BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("--trusted-proxy: %q is no address or network, such as 10.0.0.0/8; 'none' stands alone", text)
		}
		networks = append(networks, network)
	}
	return clientip.NewProxies(networks)
}
