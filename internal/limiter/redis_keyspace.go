package limiter

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

// A keyspace names a RedisStore's keys under one partitioning. It has a batcher of its
// own, since a batch takes operations with one ID for one key.
type keyspace struct {
	*redislink.Partitioning
	link    *redislink.Link
	batcher *redislink.Batcher[*Transaction]
	skew    *atomic.Int64
}

func (s *RedisStore) keyspace(ctx context.Context) (*keyspace, error) {
	p, err := s.link.Partitioning(ctx)
	if err != nil {
		return nil, err
	}
	for {
		latest := s.latest.Load()
		if latest != nil && latest.Partitioning == p {
			return latest, nil
		}
		k := &keyspace{Partitioning: p, link: s.link, skew: &s.skew}
		k.batcher = redislink.NewBatcher(s.link, redislink.Program[*Transaction]{
			Lua: s.lua, Encode: k.encode, Decode: k.decode, Late: followUp, Resolve: true,
		})
		s.latest.CompareAndSwap(latest, k)
	}
}

func (k *keyspace) encode(txs []*Transaction, keys []string, args []any) ([]string, []any) {
	var name, prefix string
	appendName := func(out []byte, r *request) []byte {
		if r.rule.Name != name {
			name, prefix = r.rule.Name, k.prefix(r.rule.Name)
		}
		return r.appendName(out, prefix, k.Tag(r.valueHash))
	}
	return encodeBatch(txs, time.Now().UnixMicro()+k.skew.Load(), appendName, keys, args)
}

func (k *keyspace) decode(txs []*Transaction, reply string) error {
	now, rewrites, err := decodeBatch(txs, reply)
	if err != nil {
		return err
	}
	k.skew.Store(now - time.Now().UnixMicro())
	for _, w := range rewrites {
		go w.commit(k)
	}
	return nil
}

func (k *keyspace) prefix(rule string) string { return k.link.Prefix(keyKind, rule) }

// appendName appends the key's name in Redis, given its partition's tag.
func (r *request) appendName(out []byte, prefix, tag string) []byte {
	out = r.id.Append(append(out, prefix...))
	if tag == "" && r.beside != nil {
		return append(r.beside.Append(append(append(out, '{'), prefix...)), '}')
	}
	return append(out, tag...)
}

func (k *keyspace) name(r *request, tag string) string {
	return string(r.appendName(make([]byte, 0, 128), k.prefix(r.rule.Name), tag))
}

func (k *keyspace) slot(r *request) int {
	if !k.link.Clustered() {
		return 0
	}
	if tag := k.Tag(r.valueHash); tag != "" {
		return k.link.Slot(tag)
	}
	return k.link.Slot(k.name(r, ""))
}

// move brings the transaction's keys from their previous partitions, while there are such.
func (k *keyspace) move(ctx context.Context, tx *Transaction) error {
	for i := 0; k.Move != nil && i < len(tx.ops); i++ {
		r := &tx.ops[i].request
		if err := k.link.MoveKey(ctx, k.Move, k.name(r, k.Move.Tag(r.valueHash)), k.name(r, k.Tag(r.valueHash)), false); err != nil {
			return err
		}
	}
	return nil
}
