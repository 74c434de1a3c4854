//go:build unix

package faults_test

import (
	"strings"
	"testing"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

var oneOfEach = rig.Methods{
	"Limited": hourly("a", 1, refusing),
	"Once":    once,
	"Locked":  `lock: {name: "account", wait: "0s", lease: "2m"}`,
}

func TestReplicaAcksRefuseWhatAFailoverWouldLose(t *testing.T) {
	t.Parallel()
	s := redistest.StartSentinel(t)
	plainRuns, carefulRuns := rig.NewBackend(t), rig.NewBackend(t)
	plain := start(t, s.Client(t), oneOfEach, plainRuns.Handle, interceptor.WithNamespace("plain"))
	careful := start(t, s.Client(t), oneOfEach, carefulRuns.Handle, interceptor.WithNamespace("careful"),
		interceptor.WithReplicaAcks(1), interceptor.WithStoreTimeout(storeTimeout))
	expect.Await(t, "the replica to acknowledge", func() bool { return careful.Call("Once", id("replicated")).Outcome == rig.Replayed })

	// The replica falls behind.
	master, replica := s.Master(), s.Replica()
	replica.Freeze(t)
	expect.NoError(t, master.Client(t).ClientKillByFilter(t.Context(), "type", "replica").Err())
	plain.Call("Limited", id("")).Is(rig.OK)
	plain.Call("Once", id("lost")).Is(rig.OK)
	plain.Go("Locked", id(""), "hold", "yes")
	plainRuns.AwaitRuns(t, 3)
	careful.Call("Limited", id("")).Is(rig.OK)
	careful.Call("Once", id("lost")).Is(rig.Unavailable)
	careful.Call("Locked", id("")).Is(rig.Unavailable)
	expect.Equal(t, "runs with acks", carefulRuns.Runs(), 2)

	master.Stop(t)
	replica.Thaw(t)
	s.KillMaster(t)
	s.Master().StartReplica(t)
	for _, r := range []rig.Replica{plain, careful} {
		expect.Await(t, "the new master", func() bool { return r.Call("Once", id("probe")).Outcome == rig.Replayed })
		r.Call("Limited", id("")).Is(rig.OK) // over the limit, with acks too
		r.Call("Once", id("lost")).Is(rig.OK)
		r.Call("Locked", id("")).Is(rig.OK)
	}
	careful.Call("Once", id("replicated")).Is(rig.Replayed).Says("run 1")
}

func TestAllowedEvictionVoidsThePromisesAndIsWarnedOf(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, redistest.WithArgs("--maxmemory-policy", "volatile-lru"))
	admin, backend, logged := server.Client(t), rig.NewBackend(t), &journal{}
	r := start(t, server.Client(t), oneOfEach, backend.Handle, logged.option(), interceptor.WithEvictionAllowed())
	expect.Await(t, "the warning", func() bool { return strings.Contains(strings.Join(logged.lines(), ""), "noeviction") })
	r.Call("Limited", id("")).Is(rig.OK)
	r.Call("Once", id(1)).Is(rig.OK)
	r.Go("Locked", id(""), "hold", "yes")
	backend.AwaitRuns(t, 3)

	expect.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "1").Err())
	expect.Await(t, "the eviction", func() bool { return admin.DBSize(t.Context()).Val() == 0 })
	expect.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "0").Err())
	expect.Await(t, "Redis", func() bool { return r.Call("Once", id("probe")).Outcome == rig.Replayed })
	r.Call("Limited", id("")).Is(rig.OK)
	r.Call("Once", id(1)).Is(rig.OK)
	r.Call("Locked", id("")).Is(rig.OK)
}
