package admin

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/redislink/partition"
)

// Partitions is what a namespace has recorded of its partitions.
type Partitions struct {
	// Count is 0 where keys have no hash tag.
	Count int `json:"count"`
	// Move is nil unless a change of Count is unfinished.
	Move *PartitionMove `json:"move,omitempty"`
}

// A PartitionMove takes each key to its new partition when the key is next used.
// Until it is finished, each operation costs one more round trip.
type PartitionMove struct {
	From  int       `json:"from"`
	Began time.Time `json:"began"`
	// Left lists the rules that still had keys to move at the last [Admin.FinishPartitionMove]. Only
	// their calls pay the extra round trip. Before the first FinishPartitionMove it is empty, and
	// all calls pay.
	Left []UnmovedKeys `json:"left,omitempty"`
}

// UnmovedKeys are the keys of one rule that nobody has used since a move began.
type UnmovedKeys struct {
	// Kind is "rate_limit", "idempotency" or "lock".
	Kind string `json:"kind"`
	// Name is the rule's, or for idempotency the method's.
	Name string `json:"name"`
	// Keys is set only by [Admin.FinishPartitionMove].
	Keys int `json:"keys,omitempty"`
}

var keyKinds = map[string]string{"r1": "rate_limit", "i1": "idempotency", "l1": "lock"}

// Partitions returns the namespace's partitions.
func (a *Admin) Partitions(ctx context.Context) (Partitions, error) {
	r, inRedis := a.host().Redis()
	if !inRedis {
		return Partitions{}, errNoRedis
	}
	p, err := r.Link.ReadPartitioning(ctx)
	return partitionsFrom(p, nil, err)
}

// MovePartitions changes the number of partitions while the servers run, and takes about
// three seconds. It fails with [ErrConflict] while a server runs without
// interceptor.WithRecordedPartitions, or an earlier move is unfinished. A move back
// must also wait for a minute after the finish.
func (a *Admin) MovePartitions(ctx context.Context, count int) (Partitions, error) {
	r, inRedis := a.host().Redis()
	switch {
	case !inRedis:
		return Partitions{}, errNoRedis
	case count < 0 || count > redislink.MaxPartitions:
		return Partitions{}, fail(ErrInvalid, "the number of partitions is %d, want 0 to %d", count, redislink.MaxPartitions)
	}
	p, err := r.Link.BeginMove(ctx, count)
	return partitionsFrom(p, nil, err)
}

// FinishPartitionMove scans Redis, and ends the move for each rule whose keys have all
// moved or expired. Repeat it until the result has no Move. With force it deletes
// the unmoved keys, and ends the move.
// In a move's first minute it fails with [ErrConflict].
func (a *Admin) FinishPartitionMove(ctx context.Context, force bool) (Partitions, error) {
	r, inRedis := a.host().Redis()
	if !inRedis {
		return Partitions{}, errNoRedis
	}
	return partitionsFrom(r.Link.FinishMove(ctx, force))
}

func partitionsFrom(p *redislink.Partitioning, counts map[string]int, err error) (Partitions, error) {
	switch {
	case errors.Is(err, partition.ErrConflict):
		return Partitions{}, fail(ErrConflict, "%w", err)
	case err != nil:
		return Partitions{}, unavailable(err)
	case p.Move == nil:
		return Partitions{Count: p.Partitions}, nil
	}
	move := &PartitionMove{From: p.Move.From, Began: p.Move.Began.UTC()}
	for _, family := range p.Move.Left {
		kind, escaped, _ := strings.Cut(family, ":")
		name, _ := url.QueryUnescape(escaped) // the link escaped it
		move.Left = append(move.Left, UnmovedKeys{Kind: keyKinds[kind], Name: name, Keys: counts[family]})
	}
	return Partitions{Count: p.Partitions, Move: move}, nil
}
