package admin

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/redislink/partition"
)

// A master that has this percentage of its fair share of the partitions gets a warning.
const unevenShare = 120

// partitions needs the topology to have been checked.
func (d *doctor) partitions(ctx context.Context) Finding {
	const move = "see protoguard partitions move --help"
	p, err := within(ctx, d.opts.Timeout, d.Partitioning)
	wanted := d.opts.Partitions
	switch {
	case errors.Is(err, partition.ErrUnsearchable) && wanted != nil && *wanted > 0:
		return found(checkPartitions, Failed, "the servers do not start: %v", err).risks(ifCallsFail, "let the servers' user SCAN every master")
	case errors.Is(err, partition.ErrUnsearchable): // servers without partitions do not search
	case errors.Is(err, redislink.ErrUnsupported):
		return found(checkPartitions, Failed, "all calls are refused, because %v", err).
			risks(ifCallsFail, "restore the record, or use the release that wrote it")
	case err != nil:
		return found(checkPartitions, NotChecked, "reading their record, or searching a namespace that has none: %v", err).risks(ifCallsFail, checkAgain)
	}
	if p == nil { // the first server will record its number
		p = partition.New(0)
		if wanted != nil {
			p = partition.New(*wanted)
		}
	}
	switch {
	case wanted != nil && *wanted != p.Partitions:
		return found(checkPartitions, Failed, "the namespace has %d and the servers %d, so they do not start, or refuse all calls", p.Partitions, *wanted).
			risks(ifCallsFail, "give the servers WithPartitions(%d), or %s", p.Partitions, move)
	case p.Move != nil:
		return found(checkPartitions, Warning, "the move from %d to %d, begun at %s, is unfinished, and costs calls a round trip",
			p.Move.From, p.Partitions, p.Move.Began.UTC().Format(time.RFC3339)).risks(nil, "run protoguard partitions finish")
	case p.Partitions == 0 && d.Slotted():
		return found(checkPartitions, Warning, "none, so calls share few scripts, and a crash can leave a refused call charged").
			risks(nil, "give the servers WithPartitions, with a multiple of the masters; for a namespace in use, %s", move)
	case p.Partitions == 0:
		return found(checkPartitions, Passed, "none, and only a Cluster needs them")
	case !d.IsCluster():
		return found(checkPartitions, Passed, "%d", p.Partitions)
	}
	var shares []int
	for _, e := range d.masters {
		shares = append(shares, e.Share(p))
	}
	if slices.Min(shares) == 0 || 100*slices.Max(shares)*len(shares) >= unevenShare*p.Partitions {
		return found(checkPartitions, Warning, "%d, which the masters share unevenly: %v", p.Partitions, shares).
			risks(nil, "take a multiple of %d, and give the masters equal ranges of slots", len(shares))
	}
	return found(checkPartitions, Passed, "%d, which the masters share: %v", p.Partitions, shares)
}
