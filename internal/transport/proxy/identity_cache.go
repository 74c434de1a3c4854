package proxy

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

const (
	maxIdentities = 100_000
	// maxHeaderLists bounds the lookups for one call.
	maxHeaderLists = 8
)

// An identityCache keeps each answer under a hash of all that the answer depends on.
type identityCache struct {
	capacity int

	mu      sync.RWMutex
	answers map[keyhash.ID]cachedAnswer
	// headerLists are the latest values of cache_by. A request does not say which
	// applies to it, so each is tried.
	headerLists [][]string
}

type cachedAnswer struct {
	answer *identityv1.IdentifyResponse
	until  time.Time
}

func newIdentityCache(capacity int) *identityCache {
	return &identityCache{capacity: capacity, answers: map[keyhash.ID]cachedAnswer{}}
}

// cacheKey covers the named headers, or all if there are no names.
func cacheKey(req *identityv1.IdentifyRequest, names []string) keyhash.ID {
	parts := []string{req.GetMethod(), req.GetClientIp(), string(req.GetClientCertificate()), "named"}
	if len(names) == 0 {
		parts[3], names = "all", slices.Sorted(maps.Keys(req.GetHeaders()))
	}
	for _, name := range names {
		if value, present := req.GetHeaders()[name]; present {
			parts = append(parts, name, "="+value)
		} else {
			parts = append(parts, name, "")
		}
	}
	return keyhash.Sum(parts...)
}

func (c *identityCache) get(req *identityv1.IdentifyRequest, now time.Time) *identityv1.IdentifyResponse {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, names := range c.headerLists {
		if found := c.answers[cacheKey(req, names)]; now.Before(found.until) {
			return found.answer
		}
	}
	return nil
}

func (c *identityCache) put(req *identityv1.IdentifyRequest, answer *identityv1.IdentifyResponse, asked time.Time) {
	lasts := answer.GetCacheFor().AsDuration()
	if lasts <= 0 {
		return
	}
	var names []string
	for _, name := range answer.GetCacheBy() {
		names = append(names, strings.ToLower(strings.TrimSpace(name)))
	}
	slices.Sort(names)
	key := cacheKey(req, names)

	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.ContainsFunc(c.headerLists, func(known []string) bool { return slices.Equal(known, names) }) {
		c.headerLists = slices.Insert(c.headerLists[:min(len(c.headerLists), maxHeaderLists-1)], 0, names)
	}
	c.makeRoom(asked)
	c.answers[key] = cachedAnswer{answer, asked.Add(lasts)}
}

// makeRoom looks at a few answers at random. It drops those that have expired, and any while the cache is full.
func (c *identityCache) makeRoom(now time.Time) {
	looks := 4
	for key, found := range c.answers {
		if !now.Before(found.until) || len(c.answers) >= c.capacity {
			delete(c.answers, key)
		}
		if looks--; looks == 0 {
			return
		}
	}
}
