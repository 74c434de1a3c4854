package redislink

import (
	"context"
	"errors"

	"github.com/protoguard/protoguard/internal/redislink/partition"
)

// A Partitioning says which hash tag a key ends in. It is all that a store needs of package partition, with the three names below.
type Partitioning = partition.Partitioning

const (
	// MaxPartitions is [partition.Max].
	MaxPartitions = partition.Max
	// Moved is [partition.Moved].
	Moved = partition.Moved
)

// ValueHash is [partition.ValueHash].
func ValueHash(value string) uint32 { return partition.ValueHash(value) }

func (l *Link) openPartitions() {
	l.Record = partition.NewRecord(partition.Config{
		Redis: l.redis, Partitions: l.opts.Partitions, Follow: l.opts.RecordedPartitions, Logger: l.opts.Logger,
		Life: l.life, Goroutines: &l.goroutines, MaxWait: l.MaxWait(), Await: l.Await,
		NewScript: func(lua string) partition.Script {
			p := l.NewProcedure(lua)
			return func(ctx context.Context, durable bool, keys []string, args ...string) ([]string, error) {
				return p.Run(ctx, Call{Keys: keys, Args: args, Durable: durable, Urgent: true}) // an urgent call may be waiting for it
			}
		},
	})
	if l.opts.Partitions > 0 {
		l.Serve()
	}
}

// Join makes the link a server's. If it is set to use partitions, Join waits briefly
// for the record, and fails if that disagrees. Otherwise the calls find out.
func (l *Link) Join() error {
	if l.Serve(); l.opts.Partitions == 0 {
		return nil
	}
	ctx, cancel := l.Briefly()
	defer cancel()
	_, err := l.Partitioning(ctx)
	return partition.Mismatch(err)
}

// NewPartitionedProcedure is [Link.NewProcedure] for callers' keys. It takes them as
// [Link.Key] returns them, and finds their partition. Its Lua must fail, before it
// writes anything, on a key that begins with MOVED.
func (l *Link) NewPartitionedProcedure(lua string) *Procedure {
	p := l.NewProcedure(lua)
	p.partitioned = true
	return p
}

func (p *Procedure) runInPartition(ctx context.Context, call Call) ([]string, error) {
	for {
		partitioning, err := p.link.Partitioning(ctx)
		if err != nil {
			return nil, err
		}
		placed, err := p.link.place(ctx, partitioning, call)
		if err != nil {
			return nil, err
		}
		reply, err := p.run(ctx, placed)
		if !errors.Is(err, ErrScript) || !p.link.Outdated(ctx, partitioning) {
			return reply, err
		}
	}
}

// place returns the call with tags on its keys, once they have moved there.
func (l *Link) place(ctx context.Context, p *Partitioning, call Call) (Call, error) {
	keys := call.Keys
	call.Keys, call.thenKeys = p.Tagged(keys), p.Tagged(call.thenKeys)
	if p.Move == nil {
		return call, nil
	}
	call.Then = nil // or its keys would have to move too, though it may not run
	for i, previous := range p.Move.Tagged(keys) {
		if err := l.MoveKey(ctx, p.Move, previous, call.Keys[i], true); err != nil {
			return Call{}, err
		}
	}
	return call, nil
}
