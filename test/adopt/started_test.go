//go:build unix

package adopt_test

import (
	"debug/buildinfo"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/mod/modfile"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestGettingStarted(t *testing.T) {
	if os.Getenv("CI") != "true" && os.Getenv("PROTOGUARD_ADOPT") == "" {
		t.Skip("builds two services; with buf on PATH, run it with: PROTOGUARD_ADOPT=1 go test ./test/adopt")
	}
	m := newMachine(t)

	t.Run("zip", func(t *testing.T) {
		u := m.newUser(t)
		u.env = append(u.env, "GOPROXY="+m.proxy+","+m.mirror)
		u.generateFrom("proxy", false)
		u.buildAndCall()
		u.checkLinked()
		for _, command := range []string{"protoc-gen-protoguard", "protoguard", "demo-server"} {
			t.Run("install "+command, func(t *testing.T) {
				u := *u
				u.t = t
				u.run("go install " + modulePath + "/cmd/" + command + "@latest")
				u.run(`"$GOBIN"/` + command + " --help")
				if command != "demo-server" && u.run(command+" --version") != command+" "+m.version+"\n" {
					t.Errorf("--version does not print %s", m.version)
				}
			})
		}
	})
	t.Run("git, managed mode", func(t *testing.T) {
		u := m.newUser(t)
		u.env = append(u.env, "PROTOGUARD_GIT=file://"+m.checkout)
		u.generateFrom("git", true)
		u.buildAndCall()
	})
	t.Run("checkout", func(t *testing.T) {
		u := m.newUser(t)
		expect.NoError(t, os.Symlink(m.checkout, filepath.Join(u.home, "protoguard")))
		u.generateFrom("checkout", false)
		// Once its imports resolve, a third build of the same code would show nothing new.
		u.write("main.go", u.step("main.go"))
		u.run(u.edit(u.step("build"), "go build -o server .", "go list -deps ."))
	})
}

// generateFrom follows the page's first half, with one of its ways to depend on the module.
func (u *user) generateFrom(source string, managed bool) {
	u.run(u.step("init"))
	u.run(u.step(source))
	u.run(u.step("export"))
	if got := u.run("find third_party -type f | LC_ALL=C sort"); got != "third_party/proto/protoguard/identity/v1/identity.proto\n"+
		"third_party/proto/protoguard/v1/policy.proto\nthird_party/proto/protoguard/v1/policy_file.proto\n" {
		u.t.Errorf("exported:\n%swant the three files of proto/ alone", got)
	}
	u.write("buf.yaml", u.step("buf.yaml"))
	u.generate(managed)
}

func (u *user) buildAndCall() {
	// A busy machine must not pass for an outage of Redis.
	const withRedis = "interceptor.WithRedis(rdb)"
	u.write("main.go", u.edit(u.step("main.go"), withRedis, withRedis+", interceptor.WithStoreTimeout(30e9)"))
	u.run(u.step("build"))

	alone := u.serve(u.step("serve"))
	call, refusal := u.step("call"), u.step("refusal")
	thirdIsRefused := func(first, later string) {
		toFirst, toLater := u.edit(call, pageAddr, first), u.edit(call, pageAddr, later)
		u.admitted(toFirst)
		u.admitted(toLater)
		u.fails(toLater, refusal)
		u.admitted(u.edit(toLater, "+15550100", "+15550199"))
	}
	thirdIsRefused(alone, alone)

	u.t.Run("two replicas", func(t *testing.T) {
		defer func(parent *testing.T) { u.t = parent }(u.t)
		u.t = t
		replica := u.edit(u.step("serve with redis"), pageRedisAddr, redistest.Start(t).Addr)
		thirdIsRefused(u.serve(replica), u.serve(replica))
	})
}

func (u *user) generate(managed bool) {
	const path = "proto/sms/v1/sms.proto"
	service, config := u.step("sms.proto"), u.step("buf.gen.yaml")
	if managed {
		service = u.edit(service, `option go_package = "example.com/sms/gen/sms/v1;smsv1";`, "")
		config += u.step("managed")
	}
	u.write("buf.gen.yaml", config)
	generate := u.step("generate")

	u.write(path, u.edit(service, "request.phone", "request.phon"))
	u.fails(generate, u.step("mistake"))
	u.write(path, service)
	u.run(generate)
}

func (u *user) admitted(call string) {
	u.t.Helper()
	if out := u.run(call); !quotes(out, `"sent": true`) {
		u.t.Fatalf("%s\ngave:\n%s", call, out)
	}
}

// checkLinked keeps what serves only our tests, tools and demo out of the user's binary.
func (u *user) checkLinked() {
	info, err := buildinfo.ReadFile(filepath.Join(u.dir, "server"))
	expect.NoError(u.t, err)
	linked := strings.Fields(u.run("go list -deps ."))
	for _, dep := range info.Deps {
		linked = append(linked, dep.Path)
	}
	if !strings.Contains(info.String(), modulePath) {
		u.t.Errorf("the binary does not link the module:\n%s", info)
	}
	for _, path := range linked {
		if path == "testing" || strings.HasPrefix(path, modulePath) && strings.HasSuffix(path, "test") {
			u.t.Errorf("the binary links the test package %s", path)
		}
		for _, unwanted := range []string{
			"miniredis", "gopher-lua", "porcupine", "goleak", "testify", // tests
			"bufbuild", "golangci", "golang.org/x/mod", "golang.org/x/tools", "alecthomas/kong", // tools
			"jackc/", "lib/pq", // SQL drivers
			"prometheus", "otel/sdk", "grpc-gateway", // the demo and the recipes
		} {
			if strings.Contains(path, unwanted) {
				u.t.Errorf("the binary links %s", path)
			}
		}
	}
}

// go install refuses a module that has either directive.
func TestModuleHasNoReplaceOrExclude(t *testing.T) {
	file, err := modfile.Parse("go.mod", []byte(readFile(t, filepath.Join(root, "go.mod"))), nil)
	expect.NoError(t, err)
	if len(file.Replace)+len(file.Exclude) > 0 {
		t.Errorf("go.mod has %d replace and %d exclude directives", len(file.Replace), len(file.Exclude))
	}
}
