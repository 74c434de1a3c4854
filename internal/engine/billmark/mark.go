// Package billmark keeps marks in Redis which say which ledger a namespace's servers have, and whether
// they have a usage hook. An operator's tool reads them, so that it bypasses neither unnoticed.
package billmark

import (
	"context"
	_ "embed"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink"
)

//go:embed mark.lua
var markLua string

const (
	// The marks are written so often because Redis may have lost them.
	renewInterval = time.Second
	// A ledger's identity is read again because its address may come to lead to another database.
	identityLife = 10 * time.Second
)

// Unknown stands for the identity of a ledger that no server has reached.
const Unknown = "?"

// Marks says what records the servers' usage.
type Marks struct {
	// Ledger is its identity, or Unknown. It is empty without a ledger.
	Ledger string
	// Clash names two ledgers, if servers have lately had different ones.
	Clash string
	Hook  bool
}

// A Server is what a server marks.
type Server struct {
	// Identity reads its ledger's, and is nil without one.
	Identity func(context.Context) (string, error)
	Hook     bool
	// OnClash is called each second while servers have different ledgers.
	OnClash func(context.Context, error)
}

// A Store is the marks of one namespace.
type Store struct {
	link      *redislink.Link
	procedure *redislink.Procedure
}

// NewStore sends nothing.
func NewStore(link *redislink.Link) *Store {
	return &Store{link: link, procedure: link.NewProcedure(markLua)}
}

// LedgerKey is the Redis key of the ledger's mark.
func (s *Store) LedgerKey() string { return s.link.SettingKey("ledger1") }

// Read returns the marks. Where an ACL hides them, there are none.
func (s *Store) Read(ctx context.Context) (Marks, error) {
	marks, err := s.write(ctx, Marks{})
	if redis.IsPermissionError(err) {
		return Marks{}, nil
	}
	return marks, err
}

// Keep writes a server's marks, and then renews them until stop is called. It waits for Redis
// and the ledger only briefly.
func (s *Store) Keep(server Server) (stop func() error) {
	if server.Identity == nil && !server.Hook {
		return func() error { return nil }
	}
	k := &keeper{store: s, server: server, own: Marks{Hook: server.Hook}}
	if server.Identity != nil {
		k.own.Ledger = Unknown
	}
	k.identify(context.Background())
	first, cancel := s.link.Briefly()
	defer cancel()
	k.renew(first)

	life, end := context.WithCancel(context.Background())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for retry.Sleep(life, renewInterval) {
			k.identify(life)
			k.renew(life)
		}
	}()
	return func() error {
		end()
		<-ended
		return nil
	}
}

// A keeper renews one server's marks.
type keeper struct {
	store        *Store
	server       Server
	own          Marks
	identifiedAt time.Time
	warned       bool
}

// identify keeps the identity that it has while the ledger fails, which calls will report.
func (k *keeper) identify(ctx context.Context) {
	if k.server.Identity == nil || time.Since(k.identifiedAt) < identityLife {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, renewInterval)
	defer cancel()
	if id, err := k.server.Identity(ctx); err == nil {
		k.own.Ledger = id
	}
	if k.own.Ledger != Unknown {
		k.identifiedAt = time.Now()
	}
}

// renew leaves it to the link to log an outage.
func (k *keeper) renew(ctx context.Context) {
	marks, err := k.store.write(ctx, k.own)
	if redis.IsPermissionError(err) && !k.warned {
		k.warned = true
		k.store.link.Logger().Warn("protoguard: the command could bypass the ledger or the usage hook unnoticed; let the user's ACL allow the key",
			"key", k.store.LedgerKey(), "error", err)
	}
	if marks.Clash != "" && k.own.Ledger != "" {
		k.server.OnClash(ctx, fmt.Errorf("the ledgers are %s, and this server's is %s", marks.Clash, k.own.Ledger))
	}
}

// write sets the marks that are not empty, and returns those that Redis then has.
func (s *Store) write(ctx context.Context, own Marks) (Marks, error) {
	flag := map[bool]string{true: "1"}
	reply, err := s.procedure.Run(ctx, redislink.Call{
		Keys: []string{s.LedgerKey(), s.link.SettingKey("hook1"), s.link.SettingKey("ledgers1")},
		Args: []string{own.Ledger, flag[own.Hook]},
	})
	if err != nil {
		return Marks{}, err
	}
	if len(reply) != 3 {
		return Marks{}, fmt.Errorf("malformed reply from Redis: %d values for 3 marks", len(reply))
	}
	return Marks{Ledger: reply[0], Hook: reply[1] != "", Clash: reply[2]}, nil
}
