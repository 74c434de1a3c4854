package redislink

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/url"
	"regexp"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"
)

// A search for namespaces reads at most this many pages of this many keys from each node.
const searchPages, scanPageSize = 20, 1000

// serversKey matches the keys that only servers write. A tool leaves receipts and
// overrides in whatever namespace it is given.
var serversKey = regexp.MustCompile(`^([^:]+):(?:[ril]1:[^:]+|o1:seen):`)

// Namespace returns the namespace as the user gave it.
func (s *shared) Namespace() string {
	name, _ := url.QueryUnescape(s.opts.Namespace) // Open escaped it
	return name
}

// InUse reports whether there is a sign of a server in the namespace: a poll in
// the last day, or some state. If not, it also returns the namespaces it came across.
func (s *shared) InUse(ctx context.Context) (inUse bool, others []string, err error) {
	r, err := s.readPartitions(ctx)
	if err != nil || r.mark != "" {
		return err == nil, nil, err
	}
	found, err := s.searchNamespaces(ctx)
	if found[s.Namespace()] {
		return true, nil, nil
	}
	return false, slices.Sorted(maps.Keys(found)), err
}

// searchNamespaces returns those in which a bounded search finds a server's keys.
func (s *shared) searchNamespaces(ctx context.Context) (map[string]bool, error) {
	found := map[string]bool{}
	err := s.scan(ctx, "*:[rilo]1:*", func() int { return searchPages }, func(key string) {
		if match := serversKey.FindStringSubmatch(key); match != nil {
			name, _ := url.QueryUnescape(match[1])
			found[name] = true
		}
	})
	if isReply(err) { // as where an ACL forbids SCAN
		err = nil
	}
	return found, err
}

// partitionsOfKeys searches the namespace. Keys with tags show that Redis has lost the record.
// Only a scan of every key can show that a namespace is new: one that found nothing because
// it was refused or cut short would give partitions to a used one, and so hide all its state.
func (s *shared) partitionsOfKeys(ctx context.Context) (used bool, partitions int, err error) {
	pages := func() int {
		if used {
			return searchPages
		}
		return allPages()
	}
	err = s.scan(ctx, s.opts.Namespace+":[rilo]1:*", pages, func(key string) {
		if serversKey.MatchString(key) {
			used, partitions = true, max(partitions, partitionsOf(key))
		}
	})
	switch {
	case redis.IsPermissionError(err), redis.HasErrorPrefix(err, "unknown command"):
		err = s.unsearchable(fmt.Sprintf("Redis refuses SCAN (%v); add +scan to the user's ACL, and undo any rename-command", err))
	case err == nil && !used && s.hidesMasters():
		err = s.unsearchable("this wrapper hides the masters, whose keys must be scanned; start once with the redis.ClusterClient itself")
	}
	return used, partitions, err
}

// ErrUnsearchable marks a namespace that has no record of its partitions, and whose keys cannot be listed.
var ErrUnsearchable = errors.New("only a new namespace can be given partitions, and it cannot be told whether this one is new")

func (s *shared) unsearchable(why string) error {
	return &mismatchError{fmt.Errorf("namespace %q: %w: %s", s.Namespace(), ErrUnsearchable, why)}
}

// hidesMasters reports whether a scan would reach only one of a Cluster's masters.
func (s *shared) hidesMasters() bool { return s.Clustered() && s.single == nil && s.cluster == nil }

func allPages() int { return math.MaxInt }

// scan passes the matching keys of every master to visit, and reads no more pages from
// each than maxPages says at the time. It calls only one of the two at once.
func (s *shared) scan(ctx context.Context, pattern string, maxPages func() int, visit func(key string)) error {
	var mu sync.Mutex
	return s.ForEachMaster(ctx, func(ctx context.Context, node redis.UniversalClient) error {
		for cursor, page := uint64(0), 1; ; page++ {
			keys, next, err := node.Scan(ctx, cursor, pattern, scanPageSize).Result()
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
