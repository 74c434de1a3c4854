package deployment

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"
)

// ScanPageSize is how many keys one SCAN looks at.
const ScanPageSize = 1000

// A Conn takes commands. It is a client, or one of its connections.
type Conn interface {
	Process(ctx context.Context, cmd redis.Cmder) error
	Pipeline() redis.Pipeliner
}

// Node returns go-redis's client for the master of a slot, or nil if the client is hidden.
func (d *Deployment) Node(ctx context.Context, slot int) (*redis.Client, error) {
	if d.Cluster != nil {
		return d.Cluster.MasterForKey(ctx, SlotTag(slot))
	}
	return d.Single, nil
}

// OnMaster calls f with a connection to the master of a slot. It is for a hidden client
// that routes by key, whose Watch is the only way to send a chosen node a command
// without a key. That costs two round trips, for WATCH and UNWATCH.
func (d *Deployment) OnMaster(ctx context.Context, slot int, f func(Conn) error) error {
	return d.Client.Watch(ctx, func(tx *redis.Tx) error { return f(tx) }, string(d.Namespace)+":t1:"+SlotTag(slot))
}

// ForEachMaster calls f for all masters of a Cluster at once, or else for the client.
func (d *Deployment) ForEachMaster(ctx context.Context, f func(context.Context, Conn) error) error {
	switch {
	case d.Cluster != nil:
		return d.Cluster.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error { return f(ctx, node) })
	case !d.RoutesByKey():
		return f(ctx, d.Client)
	}
	masters, err := d.SlotsByMaster(ctx)
	if err != nil {
		return err
	}
	if masters == nil { // Sentinels behind a ClusterClient: one master has every slot
		masters = map[string][]redis.ClusterSlot{"": {{}}}
	}
	var all errgroup.Group
	for _, ranges := range masters {
		all.Go(func() error { return d.OnMaster(ctx, ranges[0].Start, func(c Conn) error { return f(ctx, c) }) })
	}
	return all.Wait()
}

// SlotsByMaster asks Redis for the slots of each master's address. It returns nil if Redis is no Cluster.
func (d *Deployment) SlotsByMaster(ctx context.Context) (map[string][]redis.ClusterSlot, error) {
	ranges, err := d.Client.ClusterSlots(ctx).Result() // Redis 6.2 has no CLUSTER SHARDS
	if redis.HasErrorPrefix(err, "This instance has cluster support disabled") {
		return nil, nil
	}
	masters := map[string][]redis.ClusterSlot{}
	for _, r := range ranges {
		if len(r.Nodes) > 0 {
			masters[r.Nodes[0].Addr] = append(masters[r.Nodes[0].Addr], r)
		}
	}
	return masters, err
}

// Scan passes the matching keys of every master to visit, and reads no more pages from
// each than maxPages says at the time. It calls only one of the two at once.
func (d *Deployment) Scan(ctx context.Context, pattern string, maxPages func() int, visit func(key string)) error {
	var mu sync.Mutex
	return d.ForEachMaster(ctx, func(ctx context.Context, node Conn) error {
		for cursor, page := uint64(0), 1; ; page++ {
			scan := redis.NewScanCmd(ctx, node.Process, "scan", cursor, "match", pattern, "count", ScanPageSize)
			_ = node.Process(ctx, scan) // Result has the error
			keys, next, err := scan.Result()
			mu.Lock()
			for _, key := range keys {
				visit(key)
			}
			enough := page >= maxPages()
			mu.Unlock()
			if cursor = next; err != nil || cursor == 0 || enough {
				return err
			}
		}
	})
}
