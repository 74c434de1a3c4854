//go:build unix

package adopt_test

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

const modulePath = "github.com/protoguard/protoguard"

// A machine stands for a newcomer's computer. It has buf and the Go plugins, and
// can get the working tree as a checkout, a git repository or a module zip.
// Everything else comes from the real module cache, which it only reads.
type machine struct {
	tools    string // a folder for PATH
	checkout string // also the git repository
	proxy    string // URL of the proxy that has the zip
	version  string // of that zip
	mirror   string // URL of the proxy that has the dependencies
	modCache string
	goCache  string
	goFlags  string
}

func newMachine(t *testing.T) *machine {
	t.Helper()
	m := &machine{
		tools:    t.TempDir(),
		checkout: t.TempDir(),
		mirror:   "file://" + filepath.Join(inRepository(t, "go", "env", "GOMODCACHE"), "cache", "download"),
		modCache: privateModCache(t),
		goCache:  inRepository(t, "go", "env", "GOCACHE"),
		goFlags:  inRepository(t, "go", "env", "GOFLAGS"),
	}
	inRepository(t, "go", "mod", "download")
	buf, err := exec.LookPath("buf")
	expect.NoError(t, err)
	expect.NoError(t, os.Symlink(buf, filepath.Join(m.tools, "buf")))
	inRepository(t, "go", "build", "-modfile=tools/gen.mod", "-ldflags=-w", "-o", m.tools,
		"google.golang.org/protobuf/cmd/protoc-gen-go", "google.golang.org/grpc/cmd/protoc-gen-go-grpc")
	m.publish(t)
	return m
}

// publish offers the working tree, uncommitted changes included, in all three ways.
func (m *machine) publish(t *testing.T) {
	t.Helper()
	// Go's build cache assumes that a version's files never change.
	version := module.Version{Path: modulePath, Version: fmt.Sprintf("v0.0.%d", time.Now().UnixMilli())}
	proxy := t.TempDir()
	m.proxy, m.version = "file://"+proxy, version.Version
	versions := filepath.Join(proxy, modulePath, "@v")
	base := filepath.Join(versions, version.Version)

	var archive bytes.Buffer
	expect.NoError(t, zip.CreateFromDir(&archive, version, root))
	writeFile(t, base+".zip", archive.String())
	writeFile(t, base+".mod", readFile(t, filepath.Join(root, "go.mod")))
	writeFile(t, base+".info", fmt.Sprintf(`{"Version": %q}`, version.Version))
	writeFile(t, filepath.Join(versions, "list"), version.Version+"\n")

	expect.NoError(t, zip.Unzip(m.checkout, version, base+".zip"))
	// In a linked worktree .git is a file, whose copy would send the commit to the real repository.
	expect.NoError(t, os.RemoveAll(filepath.Join(m.checkout, ".git")))
	u := m.newUser(t)
	u.dir = m.checkout
	u.run(`git init -q -b main
		git add .
		git -c user.name=test -c user.email=test@example.com commit -q -m snapshot`)
}

// privateModCache returns a module cache for the made-up versions. Compiled
// packages are cached by their folder, so its path is the same in every run.
func privateModCache(t *testing.T) string {
	t.Helper()
	caches, err := os.UserCacheDir()
	expect.NoError(t, err)
	dir := filepath.Join(caches, "protoguard-adopt-test")
	expect.NoError(t, os.MkdirAll(dir, 0o755))
	lock, err := os.Open(dir)
	expect.NoError(t, err)
	expect.NoError(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX)) // one run at a time
	t.Cleanup(func() {
		defer lock.Close()
		for _, ours := range []string{"github.com/protoguard", "cache/download/github.com/protoguard", "cache/vcs"} {
			expect.NoError(t, os.RemoveAll(filepath.Join(dir, ours)))
		}
	})
	return dir
}

// environment is a whole one, so that no setting of the real user's leaks in, and
// what the page has go and git write lands in home.
func (m *machine) environment(home string) []string {
	bin := filepath.Join(home, "bin")
	return []string{
		"HOME=" + home,
		"TMPDIR=" + os.TempDir(),
		"PATH=" + strings.Join([]string{bin, m.tools, os.Getenv("PATH")}, ":"),
		"GOBIN=" + bin,
		"GOCACHE=" + m.goCache,
		"GOMODCACHE=" + m.modCache,
		// With this run's flags, -trimpath among them, the dependencies are compiled already.
		"GOFLAGS=-modcacherw -buildvcs=false -ldflags=-w " + cmp.Or(m.goFlags, "'-gcflags=all=-l -dwarf=false' -gcflags=std="),
		"GOGC=400",
		"GORACE=atexit_sleep_ms=0",
		// Nothing can be fetched but from files.
		"GOPROXY=" + m.mirror,
		"GOSUMDB=off",
		"GOTOOLCHAIN=local",
		"GOVCS=" + modulePath + ":git,*:off",
		"GIT_ALLOW_PROTOCOL=file",
		"GIT_CONFIG_NOSYSTEM=1",
	}
}

// inRepository runs a command with the real user's settings, GOPROXY included.
func inRepository(t *testing.T, name string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir = root
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	expect.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	expect.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}
