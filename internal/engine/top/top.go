// Package top finds the keys that count most in a stream of calls, in bounded memory
// and across replicas. docs/formats.md describes what it stores.
package top

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"
)

const (
	// Size is the most keys in a [Summary] of one minute.
	Size = 200
	// MaxMinutes is how many whole minutes are kept, besides the current one.
	MaxMinutes = 15

	// maxCount is where sums stop growing, so that Lua holds them exactly.
	maxCount = 4_000_000_000_000_000
)

// The lists that every tracked rule has. A trial names its own.
const (
	Charged = "charged"
	Refused = "refused"
)

// A List is one thing that is counted for a rule.
type List struct{ Rule, Name string }

// An Item is one counter of a rule.
type Item struct {
	// Method is empty for a shared rule.
	Method string
	// Key is as the rule encodes it, which bounds its length.
	Key string
}

// A Store counts items by the minute. It is safe for concurrent use.
type Store interface {
	// Add never waits for the network.
	Add(list List, item Item, n int64)
	// Flush makes what was added visible to Read. What it fails to store is lost.
	Flush(ctx context.Context) error
	// Read sums the current minute and the given number before it, from since on.
	Read(ctx context.Context, list List, minutes int) (_ *Summary, since time.Time, _ error)
}

// A Summary is the Misra-Gries summary of a stream of weighted items.
type Summary struct {
	// Counts are never too high. An item that is missing has 0.
	Counts map[Item]int64
	// Error is the most by which any count is too low. It is at most Total/(Size+1).
	Error int64
	Total int64
}

func newSummary() *Summary { return &Summary{Counts: map[Item]int64{}} }

func sum(a, b int64) int64 { return min(a+b, maxCount) }

// add lets the summary grow to twice its Size, which spreads the cost of shrinking it.
func (s *Summary) add(item Item, n int64) {
	n = min(n, maxCount)
	s.Total, s.Counts[item] = sum(s.Total, n), sum(s.Counts[item], n)
	if len(s.Counts) == 2*Size {
		s.shrink()
	}
}

// shrink takes the same amount off every count, so that at most Size stay above zero. Each time,
// more than Size items lose that whole amount. That is why Error is at most Total/(Size+1).
func (s *Summary) shrink() {
	if len(s.Counts) <= Size {
		return
	}
	counts := make([]int64, 0, 2*Size)
	for _, n := range s.Counts {
		counts = append(counts, n)
	}
	slices.Sort(counts)
	cut := counts[len(counts)-Size-1]
	s.Error = sum(s.Error, cut)
	for item, n := range s.Counts {
		if n > cut {
			s.Counts[item] = n - cut
		} else {
			delete(s.Counts, item)
		}
	}
}

func (s *Summary) merge(other *Summary) {
	s.Total, s.Error = sum(s.Total, other.Total), sum(s.Error, other.Error)
	for item, n := range other.Counts {
		s.Counts[item] = sum(s.Counts[item], n)
	}
}

// Ranked returns the items, the highest count first.
func (s *Summary) Ranked() []Item {
	return slices.SortedFunc(maps.Keys(s.Counts), func(a, b Item) int {
		return cmp.Or(cmp.Compare(s.Counts[b], s.Counts[a]), cmp.Compare(a.Method, b.Method), cmp.Compare(a.Key, b.Key))
	})
}

func startOf(minute int64) time.Time { return time.Unix(minute*60, 0).UTC() }
