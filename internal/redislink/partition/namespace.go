package partition

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/url"
	"regexp"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/failure"
)

// A search for namespaces reads at most this many pages of keys from each node.
const searchPages = 20

// serversKey matches the keys that only servers write. A tool leaves receipts and
// overrides in whatever namespace it is given.
var serversKey = regexp.MustCompile(`^([^:]+):(?:[ril]1:[^:]+|o1:seen):`)

// InUse reports whether there is a sign of a server in the namespace: a poll in
// the last day, or some state. If not, it also returns the namespaces it came across.
func (rec *Record) InUse(ctx context.Context) (inUse bool, others []string, err error) {
	r, err := rec.read(ctx)
	if err != nil || r.mark != "" {
		return err == nil, nil, err
	}
	found, err := rec.searchNamespaces(ctx)
	if found[rec.link.Redis.Namespace.Name()] {
		return true, nil, nil
	}
	return false, slices.Sorted(maps.Keys(found)), err
}

// searchNamespaces returns those in which a bounded search finds a server's keys.
func (rec *Record) searchNamespaces(ctx context.Context) (map[string]bool, error) {
	found := map[string]bool{}
	err := rec.link.Redis.Scan(ctx, "*:[rilo]1:*", func() int { return searchPages }, func(key string) {
		if match := serversKey.FindStringSubmatch(key); match != nil {
			name, _ := url.QueryUnescape(match[1])
			found[name] = true
		}
	})
	if failure.IsReply(err) { // as where an ACL forbids SCAN
		err = nil
	}
	return found, err
}

// partitionsOfKeys searches the namespace. Keys with tags show that Redis has lost the record.
// Only a scan of every key can show that a namespace is new: one that found nothing because
// it was refused or cut short would give partitions to a used one, and so hide all its state.
func partitionsOfKeys(ctx context.Context, d *deployment.Deployment) (used bool, partitions int, err error) {
	pages := func() int {
		if used {
			return searchPages
		}
		return allPages()
	}
	err = d.Scan(ctx, string(d.Namespace)+":[rilo]1:*", pages, func(key string) {
		if serversKey.MatchString(key) {
			used, partitions = true, max(partitions, partitionsOf(key))
		}
	})
	if redis.IsPermissionError(err) || redis.HasErrorPrefix(err, "unknown command") {
		//nolint:errorlint // a refusal of SCAN must not pass for one of the record's key
		err = &mismatchError{fmt.Errorf("namespace %q: %w: Redis refuses SCAN (%v); add +scan to the user's ACL, and undo any rename-command",
			d.Namespace.Name(), ErrUnsearchable, err)}
	}
	return used, partitions, err
}

// ErrUnsearchable marks a namespace that has no record of its partitions, and whose keys cannot be listed.
var ErrUnsearchable = errors.New("only a new namespace can be given partitions, and it cannot be told whether this one is new")

func allPages() int { return math.MaxInt }

// Peek returns a namespace's Partitioning, and writes nothing. It returns nil for a new namespace,
// whose first server chooses. For a record that is unreadable the error matches
// [failure.ErrUnsupported]. Without a record, it may match [ErrUnsearchable].
func Peek(ctx context.Context, d *deployment.Deployment) (*Partitioning, error) {
	values, err := d.Client.MGet(ctx, recordKeys(d.Namespace)...).Result()
	if err != nil {
		return nil, err
	}
	record, _ := values[0].(string)
	if record == "" { // as a server would write it
		used, ofKeys, err := partitionsOfKeys(ctx, d)
		if !used && values[1] == nil {
			return nil, err
		}
		return New(ofKeys), nil
	}
	p, err := parsePartitioning(record)
	if err != nil {
		return nil, &mismatchError{fmt.Errorf("the namespace has partitions, and %w", err)}
	}
	return p, nil
}
