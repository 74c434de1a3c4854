// Package inspect asks a deployment what a link would find there, for the doctor. Unlike
// a link, whose probes and scripts keep receipts, it leaves no key behind.
package inspect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/failure"
	"github.com/protoguard/protoguard/internal/redislink/partition"
)

// An Inspector asks one deployment.
type Inspector struct {
	redis   *deployment.Deployment
	timeout time.Duration
}

// New refuses the clients that a link does. It sends nothing.
func New(client redis.UniversalClient, namespace string, timeout time.Duration) (*Inspector, error) {
	d, err := deployment.New(client, namespace, slog.New(slog.DiscardHandler))
	if err != nil {
		return nil, err
	}
	return &Inspector{redis: d, timeout: timeout}, nil
}

// Namespace returns the namespace as it stands in keys.
func (in *Inspector) Namespace() string { return string(in.redis.Namespace) }

// Channel returns the channel that wakes waiters.
func (in *Inspector) Channel() string { return in.redis.Namespace.Channel() }

// IsCluster reports whether the client is, or embeds, a redis.ClusterClient.
func (in *Inspector) IsCluster() bool { return in.redis.Cluster != nil }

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
	d := in.redis
	if d.Cluster == nil {
		m := &Master{Client: d.Client}
		if d.Single != nil {
			if m.Sentinel = d.Single.Options().Addr == "FailoverClient"; !m.Sentinel { // go-redis tells it in no other way
				m.Addr = d.Single.Options().Addr
			}
		}
		return []*Master{m}, nil
	}
	var masters []*Master
	for slot := range deployment.SlotCount {
		node, err := d.Node(ctx, slot)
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
	read := in.redis.Cluster.Options().ClusterSlots // set where Sentinels stand in for a Cluster
	if read == nil {
		read = func(ctx context.Context) ([]redis.ClusterSlot, error) {
			return in.redis.Client.ClusterSlots(ctx).Result() // Redis 6.2 has no CLUSTER SHARDS
		}
	}
	ranges, err := read(ctx)
	unserved := deployment.SlotCount
	for _, r := range ranges {
		unserved -= r.End - r.Start + 1
	}
	return unserved, err
}

// Share counts the partitions that lie on a Cluster's master.
func (m *Master) Share(p *partition.Partitioning) (n int) {
	for _, slot := range p.Slots() {
		if _, held := slices.BinarySearch(m.Slots, slot); held {
			n++
		}
	}
	return n
}

// Partitioning is [partition.Peek].
func (in *Inspector) Partitioning(ctx context.Context) (*partition.Partitioning, error) {
	return partition.Peek(ctx, in.redis)
}

// Slotted reports whether a script's keys must share a slot. Outside a Cluster it needs [Inspector.CheckRouting].
func (in *Inspector) Slotted() bool { return in.redis.Clustered() }

// CheckRouting makes a link's first test, and deletes its keys. It fails with
// [failure.ErrUnsupported] where a link would refuse all calls.
func (in *Inspector) CheckRouting(ctx context.Context) (err error) {
	keys := in.redis.TrialKeys()
	for err = deployment.ErrTryAgain; errors.Is(err, deployment.ErrTryAgain); {
		err = in.redis.TryRouting(ctx, keys, "")
	}
	pipe := in.redis.Client.Pipeline()
	for _, key := range keys {
		pipe.Del(ctx, key)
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
	key := in.redis.Namespace.NewReceiptKey()
	if len(m.Slots) > 0 { // a resharding takes slots from the ends
		key += deployment.SlotTag(m.Slots[len(m.Slots)/2])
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
		_, err = subscription.ReceiveTimeout(ctx, in.timeout)
	} else {
		err = m.Client.Do(ctx, args...).Err()
	}
	switch {
	case err == nil, errors.Is(err, redis.Nil), need.refusal != "" && strings.Contains(err.Error(), need.refusal):
		return nil
	case failure.IsMigration(err):
		return fmt.Errorf("%w: %w", ErrElsewhere, err)
	}
	return err
}

// ErrElsewhere marks a trial whose key the server does not have the slot of.
var ErrElsewhere = errors.New("another node has the key's slot")
