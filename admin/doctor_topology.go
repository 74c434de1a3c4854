package admin

import (
	"context"
	"errors"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/redislink/inspect"
)

// layoutFinding explains why a Cluster client could not list the masters, if Redis said why.
func layoutFinding(err error) (Finding, bool) {
	switch {
	case errors.Is(err, redis.ErrClusterTopologyUnhealthy):
		return found(checkTopology, Failed, "%v; nothing else was checked", err).risks(ifCallsFail, "bring the master back, or promote its replica"), true
	case !isReply(err) || !strings.Contains(strings.ToLower(err.Error()), "cluster"):
		return Finding{}, false
	case strings.Contains(err.Error(), "cluster support disabled"):
		return found(checkTopology, Failed, "the client is for a Cluster, and this is none; nothing else was checked").
			risks(ifCallsFail, "use a plain client: redis://"), true
	}
	return found(checkTopology, Failed, "Redis does not name its masters, so nothing else was checked: %v", err).
		risks(ifCallsFail, "%s", allow([]string{"cluster|slots", "cluster|shards"})), true
}

func sentinelFinding() Finding {
	return found(checkTopology, Failed, "this is a Sentinel, which holds no data; nothing else was checked").
		risks(ifCallsFail, "use a failover client: redis+sentinel://HOST:PORT?master_name=NAME")
}

func (d *doctor) topology(ctx context.Context) Finding {
	if d.IsCluster() {
		return d.clusterTopology(ctx)
	}
	e := d.masters[0]
	if e.info.fields["role"] == "slave" {
		return found(checkTopology, Failed, "this is a replica, so %s", outageSymptoms).risks(ifCallsFail, "connect to its master, or to the Sentinels")
	}

	const remedy = "connect straight to one Redis, to Sentinels, or with a Cluster client: redis+cluster://"
	for _, name := range []string{"eval", "del"} { // or the test could not delete its keys
		if err := e.refused[name]; err != nil && !errors.Is(err, inspect.ErrElsewhere) {
			return found(checkTopology, NotChecked, "the test of routing needs EVAL and DEL").risks(ifDataIsLost, checkAgain)
		}
	}
	_, err := within(ctx, d.opts.Timeout, func(ctx context.Context) (struct{}, error) { return struct{}{}, d.CheckRouting(ctx) })
	switch slotted := d.Slotted(); {
	case errors.Is(err, redislink.ErrUnsupported):
		return found(checkTopology, Failed, "all calls are refused, because %v", err).risks(ifDataIsLost, remedy)
	case err != nil:
		return found(checkTopology, NotChecked, "the test of routing failed: %v", err).risks(ifDataIsLost, checkAgain)
	case slotted && e.Addr == "" && !e.Sentinel:
		return found(checkTopology, NotChecked, "a wrapper hides the Cluster's masters, so each check saw only one of them").
			risks(ifDataIsLost, "pass the redis.ClusterClient")
	case slotted:
		return found(checkTopology, Passed, "one endpoint that keeps slots apart, so rules are decided slot by slot")
	case e.Sentinel:
		return found(checkTopology, Passed, "a master behind Sentinels")
	}
	return found(checkTopology, Passed, "one node")
}

func (d *doctor) clusterTopology(ctx context.Context) Finding {
	const remedy = "give every slot a master: redis-cli --cluster fix"
	switch unserved, err := within(ctx, d.opts.Timeout, d.UnservedSlots); {
	case err != nil:
		return found(checkTopology, NotChecked, "whether every slot has a master: %v", err).risks(ifCallsFail, remedy)
	case unserved > 0:
		return found(checkTopology, Failed, "slots without a master: %d; for these, %s", unserved, outageSymptoms).risks(ifCallsFail, remedy)
	}
	return found(checkTopology, Passed, "a Cluster; masters: %d", len(d.masters))
}

// coverage has a finding only for a Cluster's master. go-redis also makes a Cluster client for Sentinels.
func (e *examination) coverage(ctx context.Context) []Finding {
	if enabled := e.info.fields["cluster_enabled"]; enabled == "0" || enabled == "" && !e.IsCluster() {
		return nil
	}
	const (
		setting = "cluster-require-full-coverage"
		effect  = "a dead master stops every slot until a replica takes over"
		remedy  = "set " + setting + " no, on every node"
	)
	switch e.config(ctx, setting) {
	case "no":
		return []Finding{found(checkCoverage, Passed, "a dead master leaves the others in service")}
	case "":
		return []Finding{found(checkCoverage, NotChecked, "CONFIG GET does not tell %s; by default, %s", setting, effect).risks(ifCallsFail, remedy)}
	}
	return []Finding{found(checkCoverage, Warning, "%s is on, so %s", setting, effect).risks(ifCallsFail, remedy)}
}
