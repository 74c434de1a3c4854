package redislink

import "slices"

const (
	// Redis serves nobody else during a script; this keeps one to milliseconds.
	maxBatchWeight = 256
	maxQueued      = 1 << 16

	// A value of this size is large: it would hold up the small ones behind it.
	largeValue = 32 << 10
	// A batch carries this many bytes of small values, or of large ones.
	maxSmallBytes, maxLargeBytes = 128 << 10, 1 << 20
)

// A class is the jobs that may share a round trip. Each has senders of its own,
// so that a small job never waits behind a large value, or for replicas that it does not need.
type class uint8

const (
	small class = iota
	durable
	large
	unrouted // waits for the topology, and is never sent
	classCount
)

func (l *Link) classOf(j *job) class {
	switch {
	case j.program == nil:
		return unrouted
	case j.Bytes >= largeValue:
		return large
	case j.Durable && l.opts.Replicas > 0:
		return durable
	default:
		return small
	}
}

// A queue holds a lane's jobs of one program and class. Every queue has its share
// of a round trip, so a flood of one mechanism does not starve another.
type queue struct {
	program *program
	class   class
	lists   [2][]*job // the urgent jobs, and the others
}

func (q *queue) list(j *job) *[]*job {
	if j.Urgent {
		return &q.lists[0]
	}
	return &q.lists[1]
}

// take moves the jobs for one script to f, and returns how many left the queue.
func (q *queue) take(f *flight) (removed int) {
	weight, bytes, maxBytes := 0, 0, maxSmallBytes
	if q.class == large {
		maxBytes = maxLargeBytes
	}
	for i, list := range q.lists {
		n := 0
		for ; n < len(list); n++ {
			j := list[n]
			if weight > 0 && (weight+j.Weight > maxBatchWeight || bytes+j.Bytes > maxBytes) {
				break
			}
			if !j.decided.Load() {
				f.add(j)
				weight, bytes = weight+max(j.Weight, 1), bytes+j.Bytes
			}
		}
		clear(list[:n])
		if removed += n; n == len(list) && cap(list) <= 4*maxBatchWeight {
			q.lists[i] = list[:0]
		} else {
			q.lists[i] = list[n:]
		}
	}
	return removed
}

// remove takes out the jobs for which drop reports true, and returns their number.
func (q *queue) remove(drop func(*job) bool) (removed int) {
	for i, list := range q.lists {
		q.lists[i] = slices.DeleteFunc(list, drop)
		removed += len(list) - len(q.lists[i])
	}
	return removed
}
