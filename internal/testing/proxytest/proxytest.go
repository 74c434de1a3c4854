// Package proxytest runs `protoguard serve`, and nginx, on loopback for tests.
package proxytest

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
)

// Build compiles the command into dir, and returns its path. root is the repository's.
func Build(root, dir string) (string, error) {
	binary := filepath.Join(dir, "protoguard")
	if output, err := exec.Command("go", "build", "-C", root, "-o", binary, "./cmd/protoguard").CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the command: %w: %s", err, output)
	}
	return binary, nil
}

// File writes a file that lasts as long as the test, and returns its path.
func File(t testing.TB, name string, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	expect.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

// A Proxy is a running `protoguard serve`.
type Proxy struct {
	*proctest.Daemon
	// Addr is for callers, unless the flags have a --listen.
	Addr string

	t            testing.TB
	dir, monitor string
}

// Start waits until the proxy is live, which it is without its upstream. A data race in it fails the test.
func Start(t testing.TB, binary string, flags ...string) *Proxy {
	t.Helper()
	p := &Proxy{Addr: proctest.Address(proctest.Port(t)), t: t, dir: proctest.TempDir(t), monitor: proctest.Address(proctest.Port(t))}
	cmd := exec.Command(binary, append([]string{"serve", "--listen", p.Addr, "--metrics-listen", p.monitor}, flags...)...)
	p.Daemon = proctest.StartDaemon(t, cmd, p.dir, syscall.SIGKILL, func(context.Context) error {
		_, err := p.Get("/livez")
		return err
	})
	t.Cleanup(func() {
		p.Stop()
		if log := p.Log(); t.Failed() || strings.Contains(log, "DATA RACE") || strings.Contains(log, "panic") {
			t.Errorf("the proxy's log:\n%s", log)
		}
	})
	return p
}

// Log returns what the proxy has printed.
func (p *Proxy) Log() string {
	text, _ := os.ReadFile(filepath.Join(p.dir, "log"))
	return string(text)
}

// Get reads a page of --metrics-listen. It fails unless the status is 200.
func (p *Proxy) Get(path string) (string, error) {
	res, err := http.Get("http://" + p.monitor + path)
	if err != nil {
		return "", err
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	if res.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", res.Status, body)
	}
	return string(body), err
}

// AwaitReady waits until the proxy has reached its upstream.
func (p *Proxy) AwaitReady() {
	p.t.Helper()
	expect.NoError(p.t, expect.Retry("readiness", func(context.Context) error {
		_, err := p.Get("/readyz")
		return err
	}))
}

// Metric returns the value of a series, written with its labels, or 0 if there is none.
func (p *Proxy) Metric(series string) float64 {
	p.t.Helper()
	page, err := p.Get("/metrics")
	expect.NoError(p.t, err)
	for line := range strings.Lines(page) {
		if text, ok := strings.CutPrefix(line, series+" "); ok {
			value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
			expect.NoError(p.t, err)
			return value
		}
	}
	return 0
}

// Daemon starts a server that is ready once addr takes connections, and ends it with the test.
func Daemon(t testing.TB, server *exec.Cmd, dir, addr string) *proctest.Daemon {
	t.Helper()
	d := proctest.StartDaemon(t, server, dir, syscall.SIGKILL, func(context.Context) error {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	t.Cleanup(d.Stop)
	return d
}

// Nginx starts a single process of nginx with deploy/nginx.conf, in front of upstream, and returns its
// address. root is the repository's. Without nginx the test is skipped, or fails if CI=true.
func Nginx(t testing.TB, root, upstream string) string {
	t.Helper()
	binary, err := exec.LookPath("nginx")
	if err != nil {
		binary, err = exec.LookPath("/usr/sbin/nginx")
	}
	proctest.Require(t, err)
	example, err := os.ReadFile(filepath.Join(root, "deploy", "nginx.conf"))
	expect.NoError(t, err)
	dir, addr := proctest.TempDir(t), proctest.Address(proctest.Port(t))
	config := fmt.Sprintf(`
		daemon off; master_process off; pid nginx.pid; error_log stderr;
		events { worker_connections 2048; }
		http {
			access_log off;
			client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
			%s
		}`, strings.NewReplacer("127.0.0.1:8000", addr, "127.0.0.1:8080", upstream).Replace(string(example)))
	Daemon(t, exec.Command(binary, "-p", dir, "-e", "stderr", "-c", File(t, "nginx.conf", []byte(config))), dir, addr)
	return addr
}
