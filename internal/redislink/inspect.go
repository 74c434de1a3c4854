package redislink

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// An Inspector asks a deployment what a [Link] would find there. Unlike a link,
// whose probes and scripts keep receipts, it leaves no key behind.
type Inspector struct{ link *shared }

// NewInspector refuses the clients that [Open] does. It sends nothing.
func NewInspector(client redis.UniversalClient, opts Options) (*Inspector, error) {
	if isNil(client) {
		return nil, errNilClient
	}
	opts.Namespace, opts.Logger = escapeNamespace(opts.Namespace), slog.New(slog.DiscardHandler)
	s := &shared{client: client, opts: opts}
	if err := s.unwrap(); err != nil {
		return nil, err
	}
	s.slotted.Store(s.cluster != nil)
	return &Inspector{link: s}, nil
}

// Namespace returns the namespace as it stands in keys.
func (in *Inspector) Namespace() string { return in.link.opts.Namespace }

// Channel returns the channel that wakes waiters.
func (in *Inspector) Channel() string { return in.link.wakeChannel() }

// IsCluster reports whether the client is, or wraps, a redis.ClusterClient.
func (in *Inspector) IsCluster() bool { return in.link.cluster != nil }

// A Master is one server that takes writes.
type Master struct {
	// Addr is empty where the client does not tell, as behind Sentinels.
	Addr   string
	Client redis.UniversalClient
	// Sentinel is true if the client finds it through Sentinels.
	Sentinel bool
	// Slots is in order, and empty outside a Cluster.
	Slots []int
}

// Masters returns those of a Cluster that have slots, in the order of these, or else the client's one.
func (in *Inspector) Masters(ctx context.Context) ([]*Master, error) {
	s := in.link
	if s.cluster == nil {
		m := &Master{Client: s.client}
		if s.single != nil {
			if m.Sentinel = s.single.Options().Addr == "FailoverClient"; !m.Sentinel { // go-redis tells it in no other way
				m.Addr = s.single.Options().Addr
			}
		}
		return []*Master{m}, nil
	}
	var masters []*Master
	for slot := range slotCount {
		node, err := s.node(ctx, slot)
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(masters, func(m *Master) bool { return m.Client == node })
		if i < 0 {
			i, masters = len(masters), append(masters, &Master{Addr: node.Options().Addr, Client: node})
		}
		masters[i].Slots = append(masters[i].Slots, slot)
	}
	return masters, nil
}

// UnservedSlots counts the slots of a Cluster that have no master. go-redis sends those to any node.
func (in *Inspector) UnservedSlots(ctx context.Context) (int, error) {
	read := in.link.cluster.Options().ClusterSlots // set where Sentinels stand in for a Cluster
	if read == nil {
		read = func(ctx context.Context) ([]redis.ClusterSlot, error) {
			return in.link.client.ClusterSlots(ctx).Result() // Redis 6.2 has no CLUSTER SHARDS
		}
	}
	ranges, err := read(ctx)
	unserved := slotCount
	for _, r := range ranges {
		unserved -= r.End - r.Start + 1
	}
	return unserved, err
}

// Share counts the partitions that lie on a Cluster's master.
func (m *Master) Share(p *Partitioning) (n int) {
	for _, tag := range p.tags {
		if _, held := slices.BinarySearch(m.Slots, hashSlot(tag)); held {
			n++
		}
	}
	return n
}

// Partitioning returns the namespace's, or nil if it is new, so that its first server
// chooses. For a record that is unreadable the error matches [ErrUnsupported]. Without a
// record, it may match [ErrUnsearchable].
func (in *Inspector) Partitioning(ctx context.Context) (*Partitioning, error) {
	s := in.link
	values, err := s.client.MGet(ctx, s.partitionKeys()...).Result()
	if err != nil {
		return nil, err
	}
	record, _ := values[0].(string)
	if record == "" { // as a server would write it
		used, ofKeys, err := s.partitionsOfKeys(ctx)
		if !used && values[1] == nil {
			return nil, err
		}
		return NewPartitioning(ofKeys), nil
	}
	p, err := parsePartitioning(record)
	if err != nil {
		return nil, &mismatchError{fmt.Errorf("the namespace has partitions, and %w", err)}
	}
	return p, nil
}

// Slotted reports whether a script's keys must share a slot. Outside a Cluster it needs [Inspector.CheckRouting].
func (in *Inspector) Slotted() bool { return in.link.Clustered() }

// CheckRouting makes a link's first test, and deletes its keys. It fails with
// [ErrUnsupported] where a link would refuse all calls.
func (in *Inspector) CheckRouting(ctx context.Context) (err error) {
	s := in.link
	trial := s.newReceipts()
	for err = errProbeAgain; errors.Is(err, errProbeAgain); {
		err = s.tryRouting(ctx, &flight{}, trial)
	}
	pipe := s.client.Pipeline()
	for i := range routingTrials {
		pipe.Del(ctx, trial.trialKey(i))
	}
	_, _ = pipe.Exec(context.WithoutCancel(ctx)) // whatever it misses expires in a minute
	return err
}

// trialScript runs ARGV as a command.
const trialScript = `local reply = redis.pcall(unpack(ARGV))
if type(reply) == 'table' and reply.err then return reply end
return 1`

// Try sends a master a command in the way that the guard does, but to no effect.
// Only so can it be known to be neither denied nor renamed.
func (in *Inspector) Try(ctx context.Context, m *Master, need Need) error {
	key := in.link.newReceipts().base
	if len(m.Slots) > 0 { // a resharding takes slots from the ends
		key += slotTags()[m.Slots[len(m.Slots)/2]]
	}
	var args []any
	if !need.Direct {
		args = []any{"eval", trialScript, 1, key}
	}
	for word := range strings.FieldsSeq(strings.ReplaceAll(need.Name, "|", " ") + " " + need.trial) {
		switch word {
		case "KEY":
			word = key
		case "CHANNEL":
			word = in.Channel()
		}
		args = append(args, word)
	}

	var err error
	if need.Name == "subscribe" { // it takes over its connection
		subscription := m.Client.Subscribe(ctx, in.Channel())
		defer subscription.Close()
		_, err = subscription.ReceiveTimeout(ctx, in.link.opts.Timeout)
	} else {
		err = m.Client.Do(ctx, args...).Err()
	}
	switch {
	case err == nil, errors.Is(err, redis.Nil), need.refusal != "" && strings.Contains(err.Error(), need.refusal):
		return nil
	case isMigration(err):
		return fmt.Errorf("%w: %w", ErrElsewhere, err)
	}
	return err
}

// ErrElsewhere marks a trial whose key the server does not have the slot of.
var ErrElsewhere = errors.New("another node has the key's slot")
