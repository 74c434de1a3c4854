package deployment

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/failure"
)

// Two shards pass this many trials by luck once in 65,536 times.
const routingTrials = 16

// ErrTryAgain means that Redis answered, and that the answer leads to another question.
var ErrTryAgain = errors.New("the topology needs another round trip")

var (
	errScattered = fmt.Errorf("%w: scripts that share a key reach different servers, as behind a redis.Ring or "+
		"a proxy that shards by a script's first key; connect to one Redis, to Sentinels or to a Redis Cluster", failure.ErrUnsupported)
	errPlainClient = fmt.Errorf("%w: it is a Cluster, which needs a redis.ClusterClient", failure.ErrUnsupported)
)

// TrialKeys returns new keys for [Deployment.TryRouting].
func (d *Deployment) TrialKeys() []string {
	base, keys := d.Namespace.NewReceiptKey(), make([]string, routingTrials)
	for i := range keys {
		keys[i] = base + ":trial" + strconv.Itoa(i)
	}
	return keys
}

// TryRouting checks that a key always reaches the same server, and finds out whether slots
// matter. It sets each key to value for a minute, and has a script delete it as its second
// key. That is how a batch meets its counters: behind a receipt.
func (d *Deployment) TryRouting(ctx context.Context, keys []string, value any) error {
	if d.RoutesByKey() {
		d.SetClustered()
	}
	slotted, pipe := d.Clustered(), d.Client.Pipeline()
	sets, deletions := make([]*redis.Cmd, len(keys)), make([]*redis.Cmd, len(keys))
	for i, key := range keys {
		sets[i] = pipe.Do(ctx, "set", key, value, "px", 60_000)
		deletions[i] = pipe.Eval(ctx, "return redis.call('DEL', KEYS[2])", []string{d.InSlot(d.Namespace.NewReceiptKey(), d.Slot(key)), key})
	}
	_, firstErr := pipe.Exec(ctx)

	deleted := 0
	for i := range keys {
		n, err := deletions[i].Int()
		switch {
		case !d.RoutesByKey() && (failure.IsRedirect(sets[i].Err()) || failure.IsRedirect(err)):
			return errPlainClient
		case failure.IsCrossSlot(err) && !slotted:
			d.SetClustered()
			return ErrTryAgain
		case failure.IsCrossSlot(err), err == nil && sets[i].Err() == nil && n == 0:
			return errScattered
		}
		deleted += n
	}
	if slotted && deleted > len(keys)/4 && !failure.IsRedirect(firstErr) { // a master may be down
		return nil
	}
	return firstErr
}
