package admin_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/redislink/inspect"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

type diagnosis struct {
	admin.Diagnosis
	t *testing.T
}

func diagnose(t *testing.T, client redis.UniversalClient, opts admin.DoctorOptions) diagnosis {
	t.Helper()
	opts.Timeout, opts.StoreTimeout = expect.Timeout, cmp.Or(opts.StoreTimeout, time.Hour)
	d, err := admin.Doctor(t.Context(), client, opts)
	expect.NoError(t, err)
	for _, f := range d.Findings {
		if (f.Remedy == "") != (f.Status == admin.Passed) || f.Status == admin.Failed && (len(f.Promises) == 0 || d.Sound) {
			t.Errorf("incomplete: %+v", f)
		}
	}
	return diagnosis{d, t}
}

// has expects a finding with all the texts, in any of its fields.
func (d diagnosis) has(check string, status admin.CheckStatus, texts ...string) diagnosis {
	d.t.Helper()
	if !slices.ContainsFunc(d.Findings, func(f admin.Finding) bool {
		return f.Check == check && f.Status == status && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(fmt.Sprint(f), text) })
	}) {
		d.t.Errorf("no %s finding is %s with %q:%s", check, status, texts, d)
	}
	return d
}

// fails expects these checks to have failed, and no others.
func (d diagnosis) fails(checks ...string) diagnosis {
	d.t.Helper()
	var failed []string
	for _, f := range d.Findings {
		if f.Status == admin.Failed {
			failed = append(failed, f.Check)
		}
	}
	if !slices.Equal(failed, checks) || d.Sound != (checks == nil) {
		d.t.Errorf("sound is %v; want %q to fail:%s", d.Sound, checks, d)
	}
	return d
}

func (d diagnosis) String() (text string) {
	for _, f := range d.Findings {
		text += fmt.Sprint("\n", f)
	}
	return text
}

func do(t *testing.T, client redis.UniversalClient, command string) {
	t.Helper()
	var args []any
	for word := range strings.FieldsSeq(command) {
		args = append(args, word)
	}
	expect.NoError(t, client.Do(t.Context(), args...).Err())
}

func wantNoKeys(t *testing.T, servers ...*redistest.Server) {
	t.Helper()
	for _, server := range servers {
		keys, err := server.Client(t).Keys(t.Context(), "*").Result()
		expect.NoError(t, err)
		expect.Equal(t, "keys left behind", keys, []string{})
	}
}

// asUser returns a client of a new user with these ACL rules.
func asUser(t *testing.T, e redistest.Endpoint, rules string, nodes ...*redistest.Server) redis.UniversalClient {
	t.Helper()
	name := redistest.Namespace(t)
	for _, node := range nodes {
		do(t, node.Client(t), "acl setuser "+name+" on >secret resetchannels "+rules)
	}
	return e.Client(t, func(o *redis.UniversalOptions) { o.Username, o.Password = name, "secret" })
}

func TestDoctorOnOneNode(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	client := server.Client(t)
	check := func() diagnosis { t.Helper(); return diagnose(t, client, admin.DoctorOptions{}) }
	check().fails().has("version", admin.Passed).has("topology", admin.Passed, "one node").has("eviction", admin.Passed).
		has("persistence", admin.Warning, "appendonly yes", "at most once").has("replicas", admin.Warning, "none").
		has("memory", admin.Warning, "no maxmemory").has("scripting", admin.Passed).has("commands", admin.Passed, "pg:*").
		has("channel", admin.Passed, "pg:wake1").has("round_trip", admin.Passed)
	wantNoKeys(t, server)

	do(t, client, "config set maxmemory-policy volatile-lru")
	check().fails("eviction").has("eviction", admin.Failed, "volatile-lru", "noeviction", "exact at most once exclusive replay-safe")
	do(t, client, "config set maxmemory-policy noeviction")

	do(t, client, "config set min-replicas-to-write 1")
	check().fails("commands").has("commands", admin.Failed, "NOREPLICAS")
	do(t, client, "config set min-replicas-to-write 0")

	expect.NoError(t, client.SetRange(t.Context(), "ballast", 32<<20, "x").Err())
	used, err := strconv.Atoi(client.(*redis.Client).InfoMap(t.Context(), "memory").Item("Memory", "used_memory"))
	expect.NoError(t, err)
	do(t, client, fmt.Sprint("config set maxmemory ", used*2))
	check().fails().has("memory", admin.Passed)
	do(t, client, fmt.Sprint("config set maxmemory ", used*10/9))
	check().fails().has("memory", admin.Warning, "raise maxmemory")
	do(t, client, fmt.Sprint("config set maxmemory ", used/2))
	check().fails("memory", "commands").has("commands", admin.Failed, "OOM")
}

func TestDoctorOnPersistenceAndReplicas(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, redistest.WithArgs("--appendonly", "yes", "--maxmemory", "1gb"))
	replica, client := server.StartReplica(t), server.Client(t)
	diagnose(t, client, admin.DoctorOptions{}).fails().has("persistence", admin.Warning, "everysec").has("replicas", admin.Warning, "WithReplicaAcks")
	diagnose(t, client, admin.DoctorOptions{ReplicaAcks: 2}).fails("replicas")
	diagnose(t, replica.Client(t), admin.DoctorOptions{}).has("topology", admin.Failed, "replica")
	diagnose(t, asUser(t, server.Endpoint, "~* &* +@all -config", server), admin.DoctorOptions{}).fails().has("persistence", admin.NotChecked, "appendfsync")

	noWait := asUser(t, server.Endpoint, "~* &* +@all -wait", server)
	diagnose(t, noWait, admin.DoctorOptions{}).fails().has("commands", admin.Warning, "WAIT")
	diagnose(t, noWait, admin.DoctorOptions{ReplicaAcks: 1}).fails("commands")

	do(t, client, "config set appendfsync always")
	for _, f := range diagnose(t, client, admin.DoctorOptions{ReplicaAcks: 1}).Findings {
		expect.Equal(t, f.Check, f.Status, admin.Passed)
	}
}

func TestDoctorNamesEachDeniedCommand(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	check := func(namespace, rules string) diagnosis {
		t.Helper()
		return diagnose(t, asUser(t, server.Endpoint, rules, server), admin.DoctorOptions{Namespace: namespace})
	}
	for _, need := range inspect.Needs {
		if need.For == inspect.ForCluster {
			continue
		}
		d, remedy := check("", "~* &* +@all -"+need.Name), "add +"+need.Name+" to"
		switch need.For {
		case inspect.ForScripts:
			d.fails("scripting").has("scripting", admin.Failed, remedy)
		case inspect.ForCalls:
			d.fails("commands").has("commands", admin.Failed, remedy)
		case inspect.ForWaking:
			d.fails().has("channel", admin.Warning, "refuses "+strings.ToUpper(need.Name)+" on")
		default:
			d.fails().has("commands", admin.Warning, remedy)
		}
	}
	check("my shop", "~my+shop:* &my+shop:wake1 +@all").fails().has("commands", admin.Passed).has("channel", admin.Passed)
	check("shop", "~shop:* +@all").fails().has("channel", admin.Warning, "PUBLISH, SUBSCRIBE", "&shop:wake1")
	check("shop", "~pg:* &* +@all").fails("commands").has("commands", admin.Failed, "~shop:*").has("scripting", admin.NotChecked)
	wantNoKeys(t, server)
}

func TestDoctorOnAHostedService(t *testing.T) {
	t.Parallel()
	renamed := func(names ...string) redis.UniversalClient {
		var args []string
		for _, name := range names {
			args = append(args, "--rename-command", name, "hidden-"+name)
		}
		return redistest.Start(t, redistest.WithArgs(args...)).Client(t)
	}
	d := diagnose(t, renamed("config", "info", "acl", "script", "wait"), admin.DoctorOptions{}).fails().has("scripting", admin.Passed)
	for _, check := range []string{"version", "eviction", "persistence", "replicas", "memory"} {
		d.has(check, admin.NotChecked, "refuses INFO")
	}
	diagnose(t, renamed("config"), admin.DoctorOptions{}).fails().has("eviction", admin.Passed).has("persistence", admin.Warning)
	noInfo := renamed("info")
	do(t, noInfo, "config set maxmemory-policy volatile-lru")
	diagnose(t, noInfo, admin.DoctorOptions{}).fails("eviction")
	diagnose(t, renamed("zadd", "hset"), admin.DoctorOptions{}).fails("commands").has("commands", admin.Failed, "ZADD, HSET", "rename-command")
	diagnose(t, renamed("eval"), admin.DoctorOptions{}).fails("scripting").has("commands", admin.NotChecked).has("topology", admin.NotChecked)
	diagnose(t, redistest.Shared(t, "miniredis").Client(t), admin.DoctorOptions{}).fails().has("eviction", admin.NotChecked, "maxmemory_policy")
}

// An impostor gives its own answer to INFO, as a version that is not installed here would.
type impostor struct {
	redis.UniversalClient
	info string
}

func (i impostor) Info(context.Context, ...string) *redis.StringCmd {
	return redis.NewStringResult(i.info, nil)
}

func TestDoctorOnVersions(t *testing.T) {
	t.Parallel()
	client := redistest.Shared(t, "redis").Client(t)
	for info, want := range map[string]admin.CheckStatus{
		"redis_version:5.0.14": admin.Failed, "redis_version:6.0.20": admin.Failed, "redis_version:6.2.0": admin.Passed,
		"redis_version:10.0.0": admin.Passed, "redis_version:7.2.4\r\nvalkey_version:9.1.0": admin.Passed, "redis_version:new": admin.NotChecked,
	} {
		diagnose(t, impostor{client, info}, admin.DoctorOptions{}).has("version", want)
	}
}

func TestDoctorOnSentinel(t *testing.T) {
	t.Parallel()
	sentinel := redistest.StartSentinel(t)
	diagnose(t, sentinel.Client(t), admin.DoctorOptions{ReplicaAcks: 1}).fails().
		has("topology", admin.Passed, "Sentinels").has("replicas", admin.Passed).has("commands", admin.Passed).has("channel", admin.Passed)
	diagnose(t, redistest.Endpoint{Addrs: sentinel.Addrs[:1]}.Client(t), admin.DoctorOptions{}).fails("topology").has("topology", admin.Failed, "master_name")
	routed := sentinel.Client(t, func(o *redis.UniversalOptions) { o.RouteByLatency = true })
	diagnose(t, routed, admin.DoctorOptions{}).fails().has("topology", admin.Passed).has("commands", admin.Passed)
	wantNoKeys(t, sentinel.Master())
	do(t, sentinel.Master().Client(t), "config set maxmemory-policy allkeys-lfu")
	diagnose(t, sentinel.Client(t), admin.DoctorOptions{}).fails("eviction")
}

func TestDoctorOnCluster(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t)
	nodes := []*redistest.Server{cluster.Master(0), cluster.Master(1), cluster.Master(2)}
	all := fmt.Sprint([]string{nodes[0].Addr, nodes[1].Addr, nodes[2].Addr})
	check := func(client redis.UniversalClient) diagnosis {
		t.Helper()
		return diagnose(t, client, admin.DoctorOptions{})
	}
	check(cluster.Client(t)).fails().has("topology", admin.Passed, "masters: 3").has("commands", admin.Passed, all).has("channel", admin.Passed, all)
	check(nodes[0].Client(t)).fails("topology").has("topology", admin.Failed, "redis+cluster://")
	check(asUser(t, cluster.Endpoint, "~* &* +@all -cluster", nodes...)).fails("topology").has("topology", admin.Failed, "+cluster|slots")
	wantNoKeys(t, nodes...)

	do(t, nodes[0].Client(t), "config set cluster-require-full-coverage yes") // Redis's default
	check(cluster.Client(t)).fails().has("coverage", admin.Passed, nodes[1].Addr).
		has("coverage", admin.Warning, "["+nodes[0].Addr+"]", "stops every slot", "set cluster-require-full-coverage no")
	check(asUser(t, cluster.Endpoint, "~* &* +@all -config", nodes...)).has("coverage", admin.NotChecked, "set cluster-require-full-coverage no")
	do(t, nodes[0].Client(t), "config set cluster-require-full-coverage no")

	do(t, nodes[1].Client(t), "config set maxmemory-policy allkeys-lru")
	do(t, nodes[2].Client(t), "acl setuser default -zrem")
	check(cluster.Client(t)).fails("eviction", "commands").
		has("eviction", admin.Failed, "["+nodes[1].Addr+"]").has("commands", admin.Failed, "["+nodes[2].Addr+"]", "ZREM")

	nodes[2].Stop(t)
	check(cluster.Client(t)).fails("topology", "eviction").has("topology", admin.Failed, "["+nodes[2].Addr+"]")
}

func TestDoctorOnAClusterWithAGap(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t)
	for _, shard := range []int{2, 1, 0} { // the owner first
		node := cluster.Master(shard).Client(t)
		_ = node.ClusterDelSlots(t.Context(), 16383).Err() // it may have heard already
	}
	// A message that was on its way can give the slot back, so ask the owner, which cannot be misled.
	owner := redistest.Endpoint{Addrs: cluster.Master(2).Addrs, Cluster: true}
	expect.Eventually(t, func() bool {
		return strings.Contains(diagnose(t, owner.Client(t), admin.DoctorOptions{}).String(), "topology failed [] slots without a master: 1;")
	})
}

func TestDoctorOnPartitions(t *testing.T) {
	t.Parallel()
	client := redistest.Shared(t, "cluster").Client(t)
	check := func(s *site, partitions *int) diagnosis {
		t.Helper()
		return diagnose(t, s.client, admin.DoctorOptions{Namespace: s.namespace, Partitions: partitions})
	}
	s := newSite(t, client, perPhone)
	check(s, nil).fails().has("partitions", admin.Warning, "none", "WithPartitions")
	check(s, new(12)).fails().has("partitions", admin.Passed, "[4 4 4]")
	check(s, new(4)).fails().has("partitions", admin.Warning, "unevenly", "[1 2 1]", "multiple of 3")

	s.replica(interceptor.WithPartitions(6)).admits("A", "1")
	check(s, nil).fails().has("partitions", admin.Passed, "[2 2 2]")
	check(s, new(12)).fails("partitions").has("partitions", admin.Failed, "has 6 and the servers 12", "WithPartitions(6)")
	check(s, new(0)).fails("partitions")

	lost := newSite(t, redistest.Start(t).Client(t), perPhone)
	r := lost.replica(interceptor.WithPartitions(6))
	r.admits("A", "1")
	expect.NoError(t, r.Close())
	do(t, lost.client, "del "+lost.namespace+":o1:partitions:{"+lost.namespace+":o1:overrides}")
	check(lost, new(6)).fails().has("partitions", admin.Passed, "6")

	s = newSite(t, redistest.Start(t).Client(t), perPhone)
	s.replica(interceptor.WithRecordedPartitions()).admits("A", "1")
	check(s, new(0)).fails().has("partitions", admin.Passed, "none")
	check(s, new(12)).fails("partitions").has("partitions", admin.Failed, "has 0 and the servers 12")

	s = newSite(t, s.client, perPhone)
	do(t, s.client, "set "+s.namespace+":i1:pay:hash x") // as an earlier release leaves it, with no mark
	check(s, new(12)).has("partitions", admin.Failed, "has 0")
	record := s.namespace + ":o1:partitions:{" + s.namespace + ":o1:overrides}"
	expect.NoError(t, s.client.Set(t.Context(), record, "1 12 3 1000000", 0).Err())
	check(s, nil).fails().has("partitions", admin.Warning, "from 3 to 12", "partitions finish")
	do(t, s.client, "set "+record+" twelve")
	check(s, nil).fails("partitions").has("partitions", admin.Failed, "unreadable")
}

func TestDoctorOnAUserWithoutScan(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	client := asUser(t, server.Endpoint, "~* &* +@all -scan", server)
	diagnose(t, client, admin.DoctorOptions{}).fails().has("commands", admin.Warning, "+scan").has("partitions", admin.Passed, "none")
	diagnose(t, client, admin.DoctorOptions{Partitions: new(6)}).fails("partitions").has("partitions", admin.Failed, "+scan")
}

func TestDoctorOnOtherTopologies(t *testing.T) {
	t.Parallel()
	a, b := redistest.Start(t), redistest.Start(t)
	diagnose(t, redistest.Endpoint{Addrs: a.Addrs, Cluster: true}.Client(t), admin.DoctorOptions{}).fails("topology").has("topology", admin.Failed, "redis://")
	// One run in 65,536 finds every key where it was put.
	sharder := redistest.StartSharder(t, a, b)
	if diagnose(t, sharder.Client(t), admin.DoctorOptions{}).Sound {
		diagnose(t, sharder.Client(t), admin.DoctorOptions{}).fails("topology")
	}
	wantNoKeys(t, a, b)
}

func TestDoctorOnRoundTrips(t *testing.T) {
	t.Parallel()
	proxy, client := redistest.Through(t, redistest.Shared(t, "redis"))
	proxy.Delay(0, 5*time.Millisecond)
	diagnose(t, client, admin.DoctorOptions{StoreTimeout: 10 * time.Millisecond}).fails("round_trip").has("round_trip", admin.Failed, "WithStoreTimeout")
	for _, f := range diagnose(t, client, admin.DoctorOptions{StoreTimeout: 25 * time.Millisecond}).Findings {
		if f.Check == "round_trip" && f.Status == admin.Passed { // on a slow machine it may fail
			t.Errorf("no warning: %+v", f)
		}
	}
	proxy.Silence()
	fails(t, errorOf(admin.Doctor(t.Context(), client, admin.DoctorOptions{Timeout: 50 * time.Millisecond})), admin.ErrUnavailable, "")
}

func TestDoctorRefuses(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, redistest.WithPassword("right"))
	stranger := server.Client(t, func(o *redis.UniversalOptions) { o.Password = "wrong" })
	fails(t, errorOf(admin.Doctor(t.Context(), stranger, admin.DoctorOptions{Timeout: expect.Timeout})), admin.ErrUnavailable, "WRONGPASS")
	fails(t, errorOf(admin.Doctor(t.Context(), nil, admin.DoctorOptions{})), admin.ErrInvalid, "nil")
	fails(t, errorOf(admin.Doctor(t.Context(), stranger, admin.DoctorOptions{ReplicaAcks: -1})), admin.ErrInvalid, "negative")
	fails(t, errorOf(admin.Doctor(t.Context(), stranger, admin.DoctorOptions{Partitions: new(-1)})), admin.ErrInvalid, "partitions is -1")
}
