package faults_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/redislink/inspect"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// documentedACL returns the words of the manual's ACL SETUSER command for a user.
func documentedACL(t *testing.T, user string) (command []any) {
	t.Helper()
	page, err := os.ReadFile("../../docs/redis.md")
	expect.NoError(t, err)
	for word := range strings.FieldsSeq(regexp.MustCompile("(?m)^ACL SETUSER " + user + " [^`]*").FindString(string(page))) {
		command = append(command, word)
	}
	if len(command) == 0 {
		t.Fatalf("docs/redis.md has no ACL SETUSER command for %s", user)
	}
	return command
}

func TestDocumentedACLIsTheListOfNeeds(t *testing.T) {
	t.Parallel()
	var documented []string
	for _, word := range documentedACL(t, "shop") {
		if name, ok := strings.CutPrefix(word.(string), "+"); ok {
			documented = append(documented, name)
		}
	}
	needed := slices.Clone(inspect.ClientNeeds)
	for _, need := range inspect.Needs {
		needed = append(needed, need.Name)
	}
	slices.Sort(documented)
	slices.Sort(needed)
	expect.Equal(t, "the ACL in docs/redis.md, against inspect.Needs", documented, needed)
}

// Some commands lie on paths too rare for the test below to take.
func TestNeedsHasEveryScriptsCommands(t *testing.T) {
	t.Parallel()
	command, found := regexp.MustCompile(`(?:call|pcall_redis)\('([A-Z]+)'`), 0
	expect.NoError(t, filepath.WalkDir("../..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".lua" || strings.Contains(path, "testdata") {
			return err
		}
		source, err := os.ReadFile(path)
		for _, match := range command.FindAllStringSubmatch(string(source), -1) {
			if found++; !slices.ContainsFunc(inspect.Needs, func(n inspect.Need) bool { return strings.EqualFold(n.Name, match[1]) }) {
				t.Errorf("%s calls %s, which inspect.Needs lacks", path, match[1])
			}
		}
		return err
	}))
	if found == 0 {
		t.Error("found no script")
	}
}

func TestDocumentedACLIsEnough(t *testing.T) {
	t.Parallel()
	master, cluster := redistest.Start(t), redistest.StartCluster(t)
	master.StartReplica(t)
	t.Run("redis", func(t *testing.T) {
		serveAsDocumentedUser(t, master.Endpoint, []*redistest.Server{master}, nil, interceptor.WithReplicaAcks(1))
	})
	t.Run("database 1, with a name and partitions", func(t *testing.T) {
		serveAsDocumentedUser(t, master.Endpoint, []*redistest.Server{master},
			func(o *redis.UniversalOptions) { o.DB, o.ClientName = 1, "shop" }, interceptor.WithPartitions(6))
	})
	t.Run("sentinel", func(t *testing.T) {
		sentinel := redistest.StartSentinel(t)
		for _, node := range sentinel.Addrs { // go-redis gives the Sentinels a user of their own
			expect.NoError(t, redistest.Endpoint{Addrs: []string{node}}.Client(t).Do(t.Context(), documentedACL(t, "shop-sentinel")...).Err())
		}
		serveAsDocumentedUser(t, sentinel.Endpoint, []*redistest.Server{sentinel.Master(), sentinel.Replica()}, nil, interceptor.WithReplicaAcks(1))
		for _, node := range sentinel.Addrs {
			wantNoDenial(t, redistest.Endpoint{Addrs: []string{node}})
		}
	})
	t.Run("cluster", func(t *testing.T) {
		serveAsDocumentedUser(t, cluster.Endpoint, []*redistest.Server{cluster.Master(0), cluster.Master(1), cluster.Master(2)},
			func(o *redis.UniversalOptions) { o.ReadOnly = true }, interceptor.WithPartitions(6))
	})
}

func serveAsDocumentedUser(t *testing.T, e redistest.Endpoint, nodes []*redistest.Server, change func(*redis.UniversalOptions), opts ...interceptor.Option) {
	for _, node := range nodes {
		expect.NoError(t, node.Client(t).Do(t.Context(), documentedACL(t, "shop")...).Err())
	}
	options, err := e.Options()
	expect.NoError(t, err)
	options.Username, options.Password = "shop", "secret"
	options.SentinelUsername, options.SentinelPassword = "shop-sentinel", "secret"
	if change != nil {
		change(options)
	}
	client := redis.NewUniversalClient(options)
	t.Cleanup(func() { _ = client.Close() })

	methods := rig.Methods{"Pay": once + locked + hourly("a", 100, refusing) + hourly("b", 100, refusing+failures+"algorithm: ALGORITHM_TOKEN_BUCKET")}
	logged := &journal{}
	r := start(t, client, methods, rig.NewBackend(t).Handle, append(opts, interceptor.WithNamespace("shop"), logged.option())...)
	got := rig.Flood(30, func(i int) rig.Result { return r.Call("Pay", id(i%10)) })
	expect.Equal(t, "calls", got, rig.Tally{rig.OK: 10, rig.Replayed: 20})
	expect.Equal(t, "the log", logged.lines(), nil)
	if client.Get(t.Context(), "other:key").Err() == redis.Nil { //nolint:errorlint // as go-redis documents
		t.Error("the user can read outside its namespace")
	}

	for _, node := range nodes {
		wantNoDenial(t, node.Endpoint)
	}

	diagnosis, err := admin.Doctor(t.Context(), client, admin.DoctorOptions{Namespace: "shop", StoreTimeout: time.Hour, Timeout: expect.Timeout})
	expect.NoError(t, err)
	for _, f := range diagnosis.Findings {
		if f.Check == "coverage" { // only CONFIG tells, which no server needs
			expect.Equal(t, "coverage", f.Status, admin.NotChecked)
		} else if f.Status == admin.Failed || f.Status == admin.NotChecked || f.Status != admin.Passed && (f.Check == "commands" || f.Check == "channel") {
			t.Errorf("the doctor finds: %+v", f)
		}
	}
}

// A user needs no wider ACL for partitions that they have not turned on.
func TestAnACLThatNamesEachKindOfKey(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	for _, kinds := range []string{"rilot", "rilt"} {
		expect.NoError(t, server.Client(t).Do(t.Context(), "acl", "setuser", kinds, "on", ">secret", "~"+kinds+":["+kinds+"]1:*", "&*", "+@all").Err())
		client := server.Client(t, func(o *redis.UniversalOptions) { o.Username, o.Password = kinds, "secret" })
		r := start(t, client, rig.Methods{"Pay": once + locked + hourly("a", 100, refusing)}, rig.NewBackend(t).Handle, interceptor.WithNamespace(kinds))
		expect.Equal(t, kinds, rig.Flood(30, func(i int) rig.Result { return r.Call("Pay", id(i%10)) }), rig.Tally{rig.OK: 10, rig.Replayed: 20})
		if kinds == "rilot" {
			wantNoDenial(t, server.Endpoint)
		}
	}
}

func wantNoDenial(t *testing.T, node redistest.Endpoint) {
	t.Helper()
	denials, err := node.Client(t).ACLLog(t.Context(), 128).Result()
	expect.NoError(t, err)
	for _, d := range denials {
		// go-redis introduces itself with CLIENT, and does not mind a refusal.
		if d.Object != "other:key" && !strings.HasPrefix(d.Object, "client") {
			t.Errorf("Redis denied the %s %s", d.Reason, d.Object)
		}
	}
}
