package override

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

const (
	// Max bounds a namespace's overrides, which every replica reads whole after a change.
	// There can be as many trials again.
	Max = 1000
	// All is the ID that clears every override.
	All = "*"

	keyKind = "o1"
)

// ErrFull refuses one override more than [Max].
var ErrFull = fmt.Errorf("there are already %d overrides, the most that a namespace can have: clear some", Max)

//go:embed store.lua
var storeLua string

// A Store reads and writes the overrides of one namespace.
type Store struct {
	link      *redislink.Link
	procedure *redislink.Procedure
	keys      []string
}

// NewStore returns a Store that lives as long as the link.
func NewStore(link *redislink.Link) *Store {
	key := strings.TrimSuffix(link.Prefix(keyKind, "overrides"), ":")
	return &Store{link: link, procedure: link.NewProcedure(storeLua), keys: []string{key, link.SettingKey("trials")}}
}

// A Listing is some overrides, and Redis's time when it read them.
type Listing struct {
	Overrides []*Override
	Now       time.Time

	status string
}

// List returns the overrides in force, by rule, method and key.
func (s *Store) List(ctx context.Context) (Listing, error) { return s.run(ctx, false, "read", "") }

// Set stores o for a time, or with zero until it is cleared. The result has o as
// stored, and then any override that it replaced.
func (s *Store) Set(ctx context.Context, o Override, lasts time.Duration) (Listing, error) {
	operation := "set"
	if o.Trial {
		operation = "try"
	}
	return s.set(ctx, operation, o, lasts)
}

func (s *Store) set(ctx context.Context, operation string, o Override, lasts time.Duration, more ...string) (Listing, error) {
	body, err := json.Marshal(o)
	if err != nil {
		return Listing{}, err
	}
	args := []string{operation, rand.Text(), o.Target.ID(), string(body), strconv.FormatInt(lasts.Microseconds(), 10), strconv.Itoa(Max)}
	l, err := s.run(ctx, true, append(args, more...)...)
	if l.status == "full" {
		return Listing{}, ErrFull
	}
	return l, err
}

// Clear removes the override with the ID, or [All], and returns what it removed.
func (s *Store) Clear(ctx context.Context, id string) (Listing, error) {
	return s.run(ctx, true, "clear", rand.Text(), id)
}

func (s *Store) run(ctx context.Context, writes bool, args ...string) (Listing, error) {
	reply, err := s.procedure.Run(ctx, redislink.Call{Keys: s.keys, Args: args, Durable: writes, Urgent: true})
	if err != nil {
		return Listing{}, err
	}
	if len(reply) < 2 || len(reply)%2 != 0 {
		return Listing{}, errors.New("malformed reply from Redis")
	}
	l := Listing{status: reply[1]}
	l.Now, _ = decodeTime(reply[0])
	for pair := range slices.Chunk(reply[2:], 2) {
		l.Overrides = append(l.Overrides, decode(pair[0], pair[1]))
	}
	slices.SortStableFunc(l.Overrides, func(a, b *Override) int {
		return cmp.Or(cmp.Compare(a.Rule, b.Rule), cmp.Compare(a.Method, b.Method), cmp.Compare(a.Key, b.Key),
			cmp.Compare(strconv.FormatBool(a.Trial), strconv.FormatBool(b.Trial)), cmp.Compare(a.ID, b.ID))
	})
	return l, nil
}
