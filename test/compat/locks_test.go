package compat_test

import (
	"testing"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

var (
	lockMethods = rig.Methods{
		"Try":      `lock: {name: "account" key: "request.id" lease: "1h" wait: "0s"}`,
		"Wait":     `lock: {name: "account" key: "request.id" lease: "1h" wait: "1h"}`,
		"Transfer": `lock: {name: "account" for_each: "request.list" lease: "1h" wait: "1m"}`,
		"Export":   `lock: {name: "exports" permits: 2 lease: "1h" wait: "0s"}`,
	}
	accountX = admin.Target{Rule: "account", Method: "Wait", Key: []string{"x"}}
)

// More wait than a process lets poll, so that a release which parks waiters does so.
const waiters = 6

func writeLocks(c *capture) {
	d := c.start("locks", lockMethods, 0)
	d.hold("Transfer", &rig.Request{List: []string{"x", "y"}})
	d.hold("Export", &rig.Request{})
	for range waiters {
		d.enqueue("Wait", &rig.Request{Id: "x"})
	}
	expect.Await(c.t, "the waiters", func() bool {
		d.admin(&c.Lock, "Lock", accountX)
		return len(c.Lock.Queue) == waiters
	})
}

func TestLocks(t *testing.T) {
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		r := u.start("locks", lockMethods)
		read := func() admin.Lock {
			l, err := r.Guard.Admin().Lock(t.Context(), accountX)
			expect.NoError(t, err)
			return l
		}
		l := read()
		if len(l.Holders) != 1 || len(l.Queue) != waiters {
			t.Fatalf("got %+v, want %+v", l, u.Lock)
		}
		holder := u.Lock.Holders[0]
		expect.Equal(t, "the holder", l.Holders[0].Owner, holder.Owner)
		expect.Equal(t, "its token", l.Holders[0].Token, holder.Token)
		expectAbout(t, "its lease", l.Holders[0].ExpiresIn, time.Hour)
		for i, waiter := range u.Lock.Queue {
			expect.Equal(t, "a waiter", l.Queue[i].Owner, waiter.Owner)
		}

		r.Call("Try", &rig.Request{Id: "x"}).Is(rig.Busy)
		r.Call("Try", &rig.Request{Id: "y"}).Is(rig.Busy)
		r.Call("Try", &rig.Request{Id: "z"}).Is(rig.OK)
		r.Go("Export", &rig.Request{}, "hold", "yes")
		expect.Await(t, "both permits to be taken", func() bool {
			exports, err := r.Guard.Admin().Lock(t.Context(), admin.Target{Rule: "exports"})
			return err == nil && len(exports.Holders) == 2
		})
		r.Call("Export", &rig.Request{}).Is(rig.Busy)

		// The release's process is gone, so its claims lapse.
		u.later.Store(int64(time.Hour))
		r.Go("Wait", &rig.Request{Id: "x"}, "hold", "yes")
		expect.Await(t, "the next holder", func() bool { l = read(); return len(l.Holders) == 1 })
		if next := l.Holders[0]; next.Token <= holder.Token || len(l.Queue) > 0 {
			t.Errorf("after the token %d, the lock is %+v", holder.Token, l)
		}
	})
}
