package admin

import (
	"context"
	"fmt"
	"strconv"
	"strings"
)

// Memory that is fuller than this, in percent, gets a warning.
const memoryWarning = 80

// serverInfo holds the fields of INFO. Hosted services that disable CONFIG mostly allow it.
type serverInfo struct {
	fields map[string]string
	err    error
}

func (e *examination) readInfo(ctx context.Context) {
	text, err := ask(ctx, e, func(ctx context.Context) (string, error) { return e.Client.Info(ctx).Result() })
	e.info = serverInfo{fields: map[string]string{}, err: err}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		e.info.fields[name] = value
	}
}

func (i serverInfo) number(name string) (int64, bool) {
	n, err := strconv.ParseInt(i.fields[name], 10, 64)
	return n, err == nil
}

func (i serverInfo) isSentinel() bool {
	return i.fields["redis_mode"] == "sentinel" || i.fields["server_mode"] == "sentinel"
}

// config returns a setting, or "" if Redis does not tell.
func (e *examination) config(ctx context.Context, name string) string {
	values, _ := ask(ctx, e, func(ctx context.Context) (map[string]string, error) { return e.Client.ConfigGet(ctx, name).Result() })
	return values[name]
}

// lacks is the finding of a check whose field is not there.
func (i serverInfo) lacks(check, field string) Finding {
	if i.err != nil {
		return found(check, NotChecked, "Redis refuses INFO")
	}
	return found(check, NotChecked, "INFO has no %s", field)
}

func (e *examination) version() Finding {
	const remedy = "run Redis 6.2 or later, or Valkey"
	version := e.info.fields["redis_version"]
	if valkey := e.info.fields["valkey_version"]; valkey != "" {
		return found(checkVersion, Passed, "Valkey %s", valkey)
	}
	var major, minor int
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err != nil {
		return e.info.lacks(checkVersion, "redis_version").risks(ifDataIsLost, remedy)
	}
	if major < 6 || major == 6 && minor < 2 {
		return found(checkVersion, Failed, "Redis %s is not supported", version).risks(ifDataIsLost, remedy)
	}
	return found(checkVersion, Passed, "Redis %s", version)
}

// eviction also reports an evicting policy where maxmemory is 0, since a hosted service may keep
// its limit elsewhere.
func (e *examination) eviction(ctx context.Context) Finding {
	const remedy = "set maxmemory-policy noeviction"
	policy := e.info.fields["maxmemory_policy"]
	if policy == "" {
		policy = e.config(ctx, "maxmemory-policy")
	}
	switch policy {
	case "":
		return e.info.lacks(checkEviction, "maxmemory_policy").risks(ifEvicted, remedy)
	case "noeviction":
		return found(checkEviction, Passed, "noeviction")
	}
	f := found(checkEviction, Failed, "%s lets a full Redis drop live counters, records and locks", policy)
	if evicted, _ := e.info.number("evicted_keys"); evicted > 0 {
		f.Detail += fmt.Sprintf("; keys evicted so far: %d", evicted)
	}
	return f.risks(ifEvicted, remedy+"; servers refuse idempotency, locks and quotas on a Redis that evicts")
}

func (e *examination) persistence(ctx context.Context) Finding {
	const remedy = "set appendonly yes; for every write, appendfsync always"
	switch e.info.fields["aof_enabled"] {
	case "":
		return e.info.lacks(checkPersistence, "aof_enabled").risks(ifDataIsLost, remedy)
	case "0":
		return found(checkPersistence, Warning, "appendonly is off, so a restart loses all that no snapshot has").risks(ifDataIsLost, remedy)
	}
	switch fsync := e.config(ctx, "appendfsync"); fsync {
	case "":
		return found(checkPersistence, NotChecked, "appendonly is on, but CONFIG GET does not tell appendfsync").risks(ifDataIsLost, remedy)
	case "always":
		return found(checkPersistence, Passed, "appendonly, with appendfsync always")
	default:
		return found(checkPersistence, Warning, "appendfsync is %s, so a crash of the machine loses the latest writes", fsync).
			risks(ifDataIsLost, "set appendfsync always")
	}
}

func (e *examination) replicas() Finding {
	connected, ok := e.info.number("connected_slaves")
	if !ok {
		return e.info.lacks(checkReplicas, "connected_slaves").risks(ifDataIsLost, "give the master a replica, and the servers WithReplicaAcks")
	}
	online, acks := 0, e.opts.ReplicaAcks
	for name, value := range e.info.fields {
		if strings.HasPrefix(name, "slave") && strings.Contains(value, "state=online") {
			online++
		}
	}
	switch {
	case online < acks:
		return found(checkReplicas, Failed, "%d online, and the servers wait for %d, so calls with idempotency or a lock are refused", online, acks).
			risks(ifClaimIsLost, "add replicas, or lower WithReplicaAcks")
	case online == 0 && connected > 0:
		return found(checkReplicas, Warning, "none of %d is in sync yet, so nothing can take over", connected).risks(ifDataIsLost, "let them finish syncing")
	case online == 0:
		return found(checkReplicas, Warning, "none, so nothing can take over from the master").risks(ifDataIsLost, "add a replica, under Sentinel or Cluster")
	case acks == 0:
		return found(checkReplicas, Warning, "%d online, but a failover loses the claims and locks that they have not received", online).
			risks(ifClaimIsLost, "give the servers WithReplicaAcks, and this check --replica-acks")
	}
	return found(checkReplicas, Passed, "%d online, and the servers wait for %d", online, acks)
}

func (e *examination) memory() Finding {
	const remedy = "raise maxmemory, or free memory"
	used, hasUsed := e.info.number("used_memory")
	limit, hasLimit := e.info.number("maxmemory")
	if !hasUsed || !hasLimit {
		return e.info.lacks(checkMemory, "maxmemory").risks(ifCallsFail, "keep Redis under %d%% of its memory", memoryWarning)
	}
	if limit <= 0 {
		return found(checkMemory, Warning, "no maxmemory, so Redis can grow until the system kills it").
			risks(ifDataIsLost, "set maxmemory below the machine's memory")
	}
	buffers, _ := e.info.number("mem_not_counted_for_evict")
	percent := 100 * (used - buffers) / limit
	share := fmt.Sprintf("%d%% of %.1f MiB is used", percent, float64(limit)/(1<<20))
	switch {
	case percent >= 100:
		return found(checkMemory, Failed, "%s, so Redis refuses writes or evicts", share).risks(ifCallsFail, remedy)
	case percent >= memoryWarning:
		return found(checkMemory, Warning, "%s, and a full Redis refuses writes or evicts", share).risks(ifCallsFail, remedy)
	}
	return found(checkMemory, Passed, "%s", share)
}
