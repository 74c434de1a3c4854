// Package billmark keeps marks in Redis which say that a namespace's servers have a ledger or
// a usage hook. An operator's tool reads them, so that it bypasses neither unnoticed.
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

// The marks are written so often because Redis may have lost them.
const renewInterval = time.Second

// Marks says what records the servers' usage.
type Marks struct{ Ledger, Hook bool }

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

// Keep writes a server's marks, and then renews them until stop is called. It waits for Redis only briefly.
func (s *Store) Keep(own Marks) (stop func() error) {
	if own == (Marks{}) {
		return func() error { return nil }
	}
	warned := false
	renew := func(ctx context.Context) {
		// The link logs an outage.
		if _, err := s.write(ctx, own); redis.IsPermissionError(err) && !warned {
			warned = true
			s.link.Logger().Warn("protoguard: the command could bypass the ledger or the usage hook unnoticed; let the user's ACL allow the key",
				"key", s.LedgerKey(), "error", err)
		}
	}
	first, cancel := s.link.Briefly()
	defer cancel()
	renew(first)

	life, end := context.WithCancel(context.Background())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		for retry.Sleep(life, renewInterval) {
			renew(life)
		}
	}()
	return func() error {
		end()
		<-ended
		return nil
	}
}

// write sets the marks that are true, and returns those that Redis then has.
func (s *Store) write(ctx context.Context, own Marks) (Marks, error) {
	flag := map[bool]string{true: "1"}
	reply, err := s.procedure.Run(ctx, redislink.Call{
		Keys: []string{s.LedgerKey(), s.link.SettingKey("hook1")}, Args: []string{flag[own.Ledger], flag[own.Hook]},
	})
	if err != nil {
		return Marks{}, err
	}
	if len(reply) != 2 {
		return Marks{}, fmt.Errorf("malformed reply from Redis: %d values for 2 marks", len(reply))
	}
	return Marks{Ledger: reply[0] != "", Hook: reply[1] != ""}, nil
}
