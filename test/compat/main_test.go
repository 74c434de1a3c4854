// Package compat_test checks that this tree reads all that each release has stored.
//
// testdata has a fixture for each release: the contents of a Redis and a PostgreSQL after
// that release had served the write functions of these files. TestCapture makes one.
// Each test loads a fixture into real servers, and reads it through the public API.
package compat_test

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/test/compat/redisclock"
)

func TestMain(m *testing.M) { redistest.Main(m) }

// A release is named by its commit.
type release string

const (
	first  release = "7246d59"
	second release = "f8ab8ae" // adds periods, grants, trials, top and partitions
)

// releases is in order of age.
var releases = []release{first, second}

// has reports whether r has what came with the release since. Every release has what came with "".
func (r release) has(since release) bool {
	return slices.Index(releases, r) >= slices.Index(releases, since)
}

// An upgrade is a Redis that holds what a release left there. Its clock stands at the time of the capture.
type upgrade struct {
	fixture
	t       *testing.T
	release release
	redis   redis.UniversalClient
	later   atomic.Int64 // moves the clock on
}

// eachRelease runs f for the release since, and for all later ones.
func eachRelease(t *testing.T, since release, f func(*testing.T, *upgrade)) {
	t.Parallel()
	for _, r := range releases {
		if !r.has(since) {
			continue
		}
		t.Run(string(r), func(t *testing.T) {
			u := &upgrade{fixture: readFixture(t, r), t: t, release: r, redis: redistest.Start(t).Client(t)}
			u.load(t, u.redis)
			u.redis.AddHook(redisclock.Hook(func() time.Time { return u.Time.Add(time.Duration(u.later.Load())) }))
			f(t, u)
		})
	}
}

// start starts a server of this tree, whose handler answers "run <number>".
func (u *upgrade) start(namespace string, methods rig.Methods, opts ...interceptor.Option) rig.Replica {
	u.t.Helper()
	opts = append(opts, interceptor.WithRedis(u.redis), interceptor.WithNamespace(namespace))
	return rig.Start(u.t, methods, rig.NewBackend(u.t).Handle, opts...)
}

// expectAbout allows for the time that a capture takes.
func expectAbout(t *testing.T, what string, got, want time.Duration) {
	t.Helper()
	if (got-want).Abs() > time.Minute || (got == 0) != (want == 0) {
		t.Errorf("%s: got %v, want about %v", what, got, want)
	}
}
