package keyscheme

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
)

//go:embed record.lua
var recordLua string

const (
	rulesPerScript = 128
	retryInterval  = time.Second
	// Running servers write their entries again, in case Redis has lost them.
	renewInterval = 30 * time.Second
)

// ErrChanged marks a rule whose keys differ from those that the namespace remembers.
var ErrChanged = errors.New("makes its keys in another way than before")

// A Record is the entries that a namespace has stored, as one process sees them.
type Record struct {
	link      *redislink.Link
	procedure *redislink.Procedure
	key       string

	// Only a server uses the rest.
	entries  []*Entry
	compared atomic.Bool // each entry's refusal is known
	syncing  singleflight.Group
	life     context.Context
	stop     context.CancelFunc
	ended    chan struct{}
}

// An Entry is one version of one method's rule.
type Entry struct {
	Method string
	Rule   *policy.Rule
	Scheme Scheme
	// Volatile says that the rule's state ends with the process. The entry is compared with any
	// stored one, but is not stored itself.
	Volatile bool

	record  *Record
	refusal atomic.Pointer[error]
}

// NewRecord sends nothing.
func NewRecord(link *redislink.Link) *Record {
	return &Record{link: link, procedure: link.NewProcedure(recordLua), key: link.SettingKey("keys1")}
}

// Compare is for a tool. It fails with [ErrChanged] if the entry differs from the namespace's, and writes nothing.
func (r *Record) Compare(ctx context.Context, e *Entry) error {
	refusals, err := r.compare(ctx, []*Entry{e}, false)
	if redis.IsPermissionError(err) { // an ACL may allow only the keys of calls
		return nil
	}
	return errors.Join(append(refusals, err)...)
}

// Serve stores a server's entries, and keeps them there until Close. If any differs from the
// stored one, it fails and stores none. If Redis has not answered by the end of ctx it succeeds,
// and [Entry.Check] makes the comparison later.
func (r *Record) Serve(ctx context.Context, entries []*Entry) error {
	refusals, err := r.compare(ctx, entries, false)
	for i, refusal := range refusals {
		refusals[i] = entries[i].withRemedy(refusal)
	}
	if refusal := errors.Join(refusals...); refusal != nil {
		return refusal
	}
	for _, e := range entries {
		e.record = r
	}
	r.entries, r.ended = entries, make(chan struct{})
	r.life, r.stop = context.WithCancel(context.Background())
	if err == nil || redis.IsPermissionError(err) {
		_ = r.await(ctx) // or else the first call does
	}
	go r.renew()
	return nil
}

// Close follows a Serve that succeeded.
func (r *Record) Close() error {
	r.stop()
	<-r.ended
	return nil
}

// Check fails with [ErrChanged] if the rule must not be served. Until the record has been
// read, it asks Redis, and fails as a call would. A nil Entry passes.
func (e *Entry) Check(ctx context.Context) error {
	if e == nil {
		return nil
	}
	if !e.record.compared.Load() {
		if err := e.record.await(ctx); err != nil {
			return err
		}
	}
	if refusal := e.refusal.Load(); refusal != nil {
		return *refusal
	}
	return nil
}

func (r *Record) renew() {
	defer close(r.ended)
	for {
		interval := retryInterval
		if r.compared.Load() {
			interval = renewInterval
		}
		if !retry.Sleep(r.life, interval) {
			return
		}
		_ = r.await(r.life) // the link logs an outage
	}
}

// await runs sync, or waits for the one that is running.
func (r *Record) await(ctx context.Context) error {
	select {
	case done := <-r.syncing.DoChan("", func() (any, error) { return nil, r.sync() }):
		return done.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sync adds the entries that the namespace lacks, and refuses the rules that differ.
func (r *Record) sync() error {
	refusals, err := r.compare(r.life, r.entries, true)
	if redis.IsPermissionError(err) {
		if !r.compared.Swap(true) {
			r.link.Logger().Warn("protoguard: a change in how rules make their keys will go unnoticed; let the user's ACL allow the key",
				"key", r.key, "error", err)
		}
		return nil
	} else if err != nil {
		return err
	}
	for i, e := range r.entries {
		if refusals[i] = e.withRemedy(refusals[i]); refusals[i] == nil {
			e.refusal.Store(nil)
		} else if e.refusal.Swap(&refusals[i]) == nil {
			r.link.Logger().Error("protoguard: a rule refuses its calls", "error", refusals[i])
		}
	}
	r.compared.Store(true)
	return nil
}

// compare returns a refusal or nil for each entry. With add, it first writes those that are missing.
func (r *Record) compare(ctx context.Context, all []*Entry, add bool) (refusals []error, _ error) {
	for entries := range slices.Chunk(all, rulesPerScript) {
		call := redislink.Call{Keys: []string{r.key}, Urgent: true}
		for _, e := range entries {
			var offered []byte
			if add && !e.Volatile {
				offered, _ = json.Marshal(e.Scheme) // it has only text, numbers and bools
			}
			call.Args = append(call.Args, fmt.Sprintf("%s %d %s", e.Method, e.Rule.KeyVersion, e.Rule.Name), string(offered))
		}
		stored, err := r.procedure.Run(ctx, call)
		if err != nil {
			return nil, err
		}
		if len(stored) != len(entries) {
			return nil, fmt.Errorf("malformed reply from Redis: %d values for %d rules", len(stored), len(entries))
		}
		for i, e := range entries {
			refusals = append(refusals, r.refusalOf(e, stored[i]))
		}
	}
	return refusals, nil
}

func (r *Record) refusalOf(e *Entry, stored string) error {
	if stored == "" {
		return nil
	}
	differences := e.Scheme.differences(stored)
	if differences == nil {
		return nil
	}
	return fmt.Errorf("%s: rule %q %w in the namespace %q: %s", e.Method, e.Rule.Name, ErrChanged, r.link.Namespace(), strings.Join(differences, "; "))
}

// withRemedy adds to a refusal what whoever deploys the server can do about it. It returns nil for
// nil.
func (e *Entry) withRemedy(refusal error) error {
	if refusal == nil {
		return nil
	}
	loss := "Its callers' usage and grants would vanish"
	if e.Scheme.Scope != nil {
		loss = "Retries of earlier calls would run again"
	}
	return fmt.Errorf("%w. %s: undo the change, or raise the rule's key_version above %d to start afresh", refusal, loss, e.Rule.KeyVersion)
}
