package proxy_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// A shop is a copy of examples/node whose server is running.
type shop struct {
	t                *testing.T
	dir, image, addr string
	logDir           string
}

// openShop follows docs/proxy.md, apart from npm, which would need the network.
func openShop(t *testing.T) *shop {
	t.Helper()
	repository, err := filepath.Abs(root)
	expect.NoError(t, err)
	example := filepath.Join(repository, "examples", "node")
	for _, program := range []string{"node", "buf"} {
		_, err := exec.LookPath(program)
		proctest.Require(t, err)
	}
	if _, err := os.Stat(filepath.Join(example, "node_modules")); err != nil {
		proctest.Require(t, fmt.Errorf("run npm ci in examples/node: %w", err))
	}
	s := &shop{t: t, dir: t.TempDir(), addr: proctest.Address(proctest.Port(t)), logDir: proctest.TempDir(t)}
	s.image = filepath.Join(s.dir, "rules.binpb")
	expect.NoError(t, os.CopyFS(filepath.Join(s.dir, "proto"), os.DirFS(filepath.Join(example, "proto"))))
	for _, name := range []string{"buf.yaml", "package.json", "schema.js", "server.js", "client.js"} {
		expect.NoError(t, os.WriteFile(filepath.Join(s.dir, name), []byte(read(t, "examples/node/"+name)), 0o600))
	}
	expect.NoError(t, os.Symlink(filepath.Join(example, "node_modules"), filepath.Join(s.dir, "node_modules")))
	s.run("buf", "export", filepath.Join(repository, "proto"), "-o", "third_party/proto")
	s.run("buf", "build", "-o", "rules.binpb")
	proxytest.Daemon(t, exec.Command("node", filepath.Join(s.dir, "server.js"), s.addr), s.logDir, s.addr)
	return s
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(root, path))
	expect.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

func (s *shop) run(program string, args ...string) string {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), 2*expect.Timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	var complaints strings.Builder
	cmd.Dir, cmd.Stderr = s.dir, &complaints
	output, err := cmd.Output()
	if err != nil {
		s.t.Fatalf("%s: %v\n%s%s", cmd, err, output, &complaints)
	}
	return string(output)
}

func (s *shop) guard(flags ...string) *proxytest.Proxy {
	s.t.Helper()
	p := proxytest.Start(s.t, binary, append(flags, "--image", s.image, "--upstream", s.addr, "--timeout", "1m")...)
	p.AwaitReady()
	return p
}

// wantTheTour runs the client against addr, and compares what it prints with the manual.
func (s *shop) wantTheTour(addr string) {
	s.t.Helper()
	_, shown, _ := strings.Cut(read(s.t, "docs/proxy.md"), "$ node client.js\n")
	shown, _, _ = strings.Cut(shown, "```")
	expect.Equal(s.t, "the client's output", s.run("node", "client.js", addr), shown)
	log, err := os.ReadFile(filepath.Join(s.logDir, "log"))
	expect.NoError(s.t, err)
	if !regexp.MustCompile(`^listening.*\nalice pays 500 cents, with key order-1 and fencing token \d+\n$`).Match(log) {
		s.t.Errorf("the server did not make exactly one payment:\n%s", log)
	}
}

func TestNodeOnBothSides(t *testing.T) {
	t.Parallel()
	s := openShop(t)
	s.wantTheTour(s.guard("--identify", "upstream").Addr)
}

func TestNodeBehindNginx(t *testing.T) {
	t.Parallel()
	s := openShop(t)
	p := s.guard(append(onRedis(t, redistest.Namespace(t)), "--identify", "upstream", "--trusted-proxy", "127.0.0.1")...)
	s.wantTheTour(proxytest.Nginx(t, root, p.Addr))
}

// No cluster is at hand, so this takes the container's arguments, with addresses on loopback.
func TestTheArgumentsOfTheSidecar(t *testing.T) {
	t.Parallel()
	s := openShop(t)
	var flags []string
	for _, m := range regexp.MustCompile(`(?m)^ +- (--([\w-]+)=.*)$`).FindAllStringSubmatch(read(t, "deploy/kubernetes-sidecar.yaml"), -1) {
		if m[2] != "listen" && m[2] != "metrics-listen" {
			flags = append(flags, m[1])
		}
	}
	s.wantTheTour(s.guard(flags...).Addr)
}

// The C libraries and grpc-js have deflate, which grpc-go lacks.
func TestNodesCompressions(t *testing.T) {
	t.Parallel()
	s := openShop(t)
	const script = `
		import grpc from "@grpc/grpc-js";
		import { ShopService } from "./schema.js";
		for (const name of ["deflate", "gzip"]) {
			const options = { "grpc.default_compression_algorithm": grpc.compressionAlgorithms[name] };
			const shop = new ShopService(process.argv[1], grpc.credentials.createInsecure(), options);
			for (let i = 0; i < 3; i++) {
				console.log(await new Promise((done) => shop.sendCode({ phone: name.repeat(50) }, (error) => done(String(error?.code ?? 0)))));
			}
			shop.close();
		}`
	said := s.run("node", "--input-type=module", "-e", script, s.guard("--identify", "upstream").Addr)
	expect.Equal(t, "the codes", strings.Fields(said), []string{"0", "0", "8", "0", "0", "8"})
}
