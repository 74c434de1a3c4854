// Command protoguard explains a service's rules, and operates on their state in
// Redis. docs/operations.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"reflect"
	"regexp"
	"runtime/debug"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/redislink/redisurl"
	"github.com/protoguard/protoguard/ledger"
)

const description = `Explains a service's rules, and operates on their state in Redis.

Give it the rules with --image or --server, and --policy-file if the servers have one. Give it the servers' Redis with --redis and --namespace.

Exit codes: 0 done; 1 refused in the present state, or doctor or ledger check found a fault; 2 a mistake in the command or the rules; 3 a store or the server failed; 4 no such record, override or namespace.`

const (
	exitConflict = iota + 1
	exitInvalid
	exitUnavailable
	exitNotFound
)

type commandLine struct {
	source   `group:"Rules"`
	state    `group:"State"`
	database `group:"State"`

	Timeout time.Duration    `help:"Longest wait for the server, and for each reply from Redis, the ledger or the identity service." default:"5s" env:"PROTOGUARD_TIMEOUT"`
	JSON    bool             `help:"Print the result as JSON."`
	Version kong.VersionFlag `help:"Print the version."`

	Serve       serveCommand       `cmd:"" help:"Enforce the rules as a proxy, in front of a gRPC server in any language."`
	Doctor      doctorCommand      `cmd:"" help:"Check that Redis can keep the guard's promises. It needs no rules."`
	Explain     explainCommand     `cmd:"" help:"Show each method's rules in the order they run, and where they come from."`
	Top         topCommand         `cmd:"" help:"List the keys that a rate limit has charged and refused most."`
	Usage       usageCommand       `cmd:"" help:"Show what a caller has used of a rate limit."`
	Reset       resetCommand       `cmd:"" help:"Clear what a caller has used, and lift their ban."`
	Grant       grantCommand       `cmd:"" help:"Give a caller units beyond their count."`
	Revoke      revokeCommand      `cmd:"" help:"Take away what is left of a grant."`
	Charge      chargeCommand      `cmd:"" help:"Add to what a caller has used."`
	Refund      refundCommand      `cmd:"" help:"Take from what a caller has used."`
	Ledger      ledgerCommand      `cmd:"" help:"Check, sum or prune the ledger in PostgreSQL."`
	Override    overrideCommand    `cmd:"" help:"Change a rate limit without a deploy."`
	Idempotency idempotencyCommand `cmd:"" help:"Inspect, resolve or delete an idempotency record."`
	Lock        lockCommand        `cmd:"" help:"Show who holds a lock and who waits for it."`
	Partitions  partitionsCommand  `cmd:"" help:"Show or change the namespace's partitions."`
}

type state struct {
	Redis            string `help:"Redis's URL: redis://, redis+cluster:// or redis+sentinel://, with rediss for TLS." placeholder:"URL" env:"PROTOGUARD_REDIS"`
	Namespace        string `help:"The servers' WithNamespace." default:"pg" env:"PROTOGUARD_NAMESPACE"`
	IPv6Prefix       int    `help:"The servers' WithIPv6Prefix." name:"ipv6-prefix" default:"64" env:"PROTOGUARD_IPV6_PREFIX"`
	NoNamespaceCheck bool   `help:"Go on although no server seems to use the namespace, as before a first deploy."`
}

func (s *state) openRedis() (redis.UniversalClient, error) {
	client, err := redisurl.Open(s.Redis)
	if err != nil {
		return nil, fmt.Errorf("%w\n%s", err, redisurl.Usage)
	}
	return client, nil
}

func main() {
	logging.Disable() // go-redis would print each failed dial
	args := os.Args[1:]
	if len(args) == 0 || args[0] == "help" {
		args = append(args[min(1, len(args)):], "--help")
	}
	var line commandLine
	parser := kong.Must(&line, kong.Name("protoguard"), kong.Description(description), kong.Vars{"version": "protoguard " + version()},
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, FlagsLast: true}),
		kong.TypeMapper(reflect.TypeFor[time.Duration](), kong.MapperFunc(decodeDuration)))
	command, err := parser.Parse(joinNegatives(args))
	if err != nil {
		err = fmt.Errorf("%w\nsee protoguard --help", err)
	} else {
		err = run(command, &line)
	}
	if err != nil {
		warn(withoutPasswords(err.Error(), args))
		os.Exit(exitCode(err))
	}
}

var longFlag, negative = regexp.MustCompile(`^--[^=]+$`), regexp.MustCompile(`^-\.?\d`)

// joinNegatives turns "--units -5" into "--units=-5". The parser would take the number for
// a flag, and the flag's own error says better what is wrong with it.
func joinNegatives(args []string) (joined []string) {
	for i, arg := range args {
		switch {
		case arg == "--":
			return append(joined, args[i:]...)
		case i > 0 && longFlag.MatchString(args[i-1]) && negative.MatchString(arg):
			joined[len(joined)-1] += "=" + arg
		default:
			joined = append(joined, arg)
		}
	}
	return joined
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "(unknown)"
}

// decodeDuration refuses zero, since --for 0 could mean either never or for ever.
func decodeDuration(ctx *kong.DecodeContext, target reflect.Value) error {
	var text string
	if err := ctx.Scan.PopValueInto("duration", &text); err != nil {
		return err
	}
	d, err := duration.Parse(text)
	if err == nil && d == 0 {
		err = fmt.Errorf("%q is not above zero", text)
	}
	target.SetInt(int64(d))
	return err
}

func exitCode(err error) int {
	switch {
	case errors.Is(err, admin.ErrConflict), errors.Is(err, errNeedsForce), errors.Is(err, errUnsound), errors.Is(err, errDiffers):
		return exitConflict
	case errors.Is(err, admin.ErrUnavailable), errors.Is(err, ledger.ErrUnavailable), errors.Is(err, errReflection):
		return exitUnavailable
	case errors.Is(err, admin.ErrNotFound):
		return exitNotFound
	}
	return exitInvalid
}

// A session is what every command runs with.
type session struct {
	*commandLine
	ctx    context.Context
	admin  *admin.Admin
	ledger *ledger.Postgres // nil without --ledger
	types  typeResolver
}

func run(command *kong.Context, line *commandLine) error {
	s := &session{commandLine: line, ctx: context.Background()}
	if command.Command() == "serve" {
		return command.Run(s)
	}
	var err error
	switch s.ledger, err = line.openLedger(line.Timeout); {
	case err != nil:
		return err
	case s.ledger == nil && strings.HasPrefix(command.Command(), "ledger"):
		return errNoLedger
	case needsOnlyLedger(command.Command()):
		return command.Run(s)
	}
	onPostgres := strings.HasPrefix(command.Command(), "idempotency") && line.Postgres != ""
	if line.Redis == "" && command.Selected().Name != "explain" && !onPostgres {
		return fmt.Errorf("give the servers' Redis with --redis or PROTOGUARD_REDIS, or for records in PostgreSQL --postgres\n%s", redisurl.Usage)
	}
	if command.Command() == "doctor" { // an Admin would leave its receipts in Redis
		return command.Run(s)
	}
	opts := admin.Options{
		Namespace: line.Namespace, IPv6Prefix: line.IPv6Prefix, Timeout: line.Timeout, Ledger: s.ledger, Logger: slog.New(slog.DiscardHandler),
	}
	if line.IPv6Prefix == 0 {
		return errors.New("--ipv6-prefix has 1 to 128 bits, not 0")
	}
	if opts.Files, opts.Services, err = line.load(s.ctx, line.Timeout, needsRules(command)); err != nil {
		return err
	}
	opts.PolicyFiles = line.policies
	tolerateOtherPackages(opts.PolicyFiles, opts.Files)
	s.types = newTypeResolver(opts.Files)
	var client redis.UniversalClient
	if line.Redis != "" {
		if client, err = line.openRedis(); err != nil {
			return err
		}
	}
	if onPostgres {
		if opts.IdempotencyStore, err = line.openPostgres(line.Namespace, line.Timeout); err != nil {
			return err
		}
	}
	if s.admin, err = admin.New(client, opts); err != nil {
		return err
	}
	// Nothing is closed: every change has been answered, and the process ends.
	return command.Run(s)
}

// needsRules is false where a command can do without them, so that it works
// while the servers are down.
func needsRules(command *kong.Context) bool {
	name := command.Command()
	return name != "override list" && name != "override clear" && name != "override promote" && !strings.HasPrefix(name, "partitions")
}

// requireNamespace stops a command whose result would mislead in a wrong namespace.
func (s *session) requireNamespace() error {
	if s.NoNamespaceCheck {
		return nil
	}
	err := s.admin.CheckNamespace(s.ctx)
	if errors.Is(err, admin.ErrNotFound) {
		return fmt.Errorf("%w\ncheck --namespace and --redis, or go on with --no-namespace-check", err)
	}
	return err
}

// warnIfNamespaceUnused is for a command whose result is still of use in an empty namespace.
func (s *session) warnIfNamespaceUnused() {
	if !s.NoNamespaceCheck {
		if err := s.admin.CheckNamespace(s.ctx); errors.Is(err, admin.ErrNotFound) {
			warn(err.Error())
		}
	}
}

func warn(text string) {
	prefix := "protoguard: "
	for line := range strings.SplitSeq(text, "\n") {
		fmt.Fprintln(os.Stderr, prefix+escape(line))
		prefix = "  "
	}
}
