package compat_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

var partitionedMethods = rig.Methods{
	"Send": limit(`key: "request.id" limit: {count: 3 per: "1h"}`),
	"Pay":  `idempotency: {key: "request.id" scope: "'all'"}`,
	"Lock": `lock: {name: "account" key: "request.id" lease: "1h" wait: "0s"}`,
}

func usePartitioned(d *driver, id string) {
	d.pass(2, "Send", payment(id))
	d.pass(1, "Pay", payment(id))
	d.hold("Lock", payment(id))
}

func checkPartitioned(r rig.Replica, id string) {
	r.Call("Send", payment(id)).Is(rig.OK)
	r.Call("Send", payment(id)).Is(rig.Limited)
	r.Call("Pay", payment(id)).Is(rig.Replayed).Says("release 1")
	r.Call("Lock", payment(id)).Is(rig.Busy)
}

func writePartitions(c *capture) {
	usePartitioned(c.start("plain", partitionedMethods, 0), "a")
	if !c.release.has(second) {
		return
	}
	usePartitioned(c.start("six", partitionedMethods, 6), "a")

	d := c.start("moving", partitionedMethods, 3)
	usePartitioned(d, "moved")
	usePartitioned(d, "unmoved")
	d.admin(nil, "MovePartitions", 12)
	d.Call("Pay", payment("moved")).Is(rig.Replayed)
	d.Call("Lock", payment("moved")).Is(rig.Busy)
	d.admin(nil, "Usage", admin.Target{Rule: "quota", Key: []string{"moved"}})
}

func TestPartitions(t *testing.T) {
	eachRelease(t, second, func(t *testing.T, u *upgrade) {
		checkPartitioned(u.start("six", partitionedMethods, interceptor.WithPartitions(6)), "a")
	})
}

func TestAReleasesStateMovesToPartitions(t *testing.T) {
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		r := u.start("plain", partitionedMethods, interceptor.WithRecordedPartitions())
		_, err := r.Guard.Admin().MovePartitions(t.Context(), 12)
		expect.NoError(t, err)
		checkPartitioned(r, "a")
	})
}

func TestAMoveThatAReleaseBeganGoesOn(t *testing.T) {
	eachRelease(t, second, func(t *testing.T, u *upgrade) {
		r, ctx := u.start("moving", partitionedMethods, interceptor.WithRecordedPartitions()), t.Context()
		p, err := r.Guard.Admin().Partitions(ctx)
		if err != nil || p.Count != 12 || p.Move == nil || p.Move.From != 3 {
			t.Fatalf("got %+v, %v; want a move from 3 to 12", p, err)
		}
		checkPartitioned(r, "moved")
		checkPartitioned(r, "unmoved")

		// The release noted in a p1 key that the record has arrived. So once it is deleted,
		// a frozen copy that a failover brings back is not installed again.
		find := func(tag string, fence bool) storedKey {
			return u.Keys[slices.IndexFunc(u.Keys, func(k storedKey) bool {
				return strings.HasPrefix(k.Key, "moving:i1:") && strings.Contains(k.Key, tag) && (k.Text == "moved") == fence
			})]
		}
		previous, present := find("{3-", true), find("{12-", false)
		expect.NoError(t, u.redis.Del(ctx, present.Key).Err())
		expect.NoError(t, u.redis.Set(ctx, previous.Key, "moved 0 s "+string(present.Bytes), 0).Err())
		r.Call("Pay", payment("moved")).Is(rig.OK)
	})
}
