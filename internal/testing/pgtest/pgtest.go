// Package pgtest starts a private PostgreSQL on loopback for tests. Where none
// is installed the test is skipped, or fails if CI=true.
package pgtest

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib" // registers Driver

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
)

// Driver is the name to give sql.Open.
const Driver = "pgx"

// A Server is a running PostgreSQL that trusts every local connection.
type Server struct {
	addr      string
	databases atomic.Int32
	daemon    *proctest.Daemon
	launch    func(testing.TB) *proctest.Daemon
}

// Start starts a server that ends with the test. That takes a second or two, so
// share one among subtests.
func Start(t testing.TB) *Server {
	t.Helper()
	return start(t, "-F", "-c", "shared_buffers=16MB")
}

// StartDurable is Start with PostgreSQL's own defaults, under which a commit waits for the disk.
func StartDurable(t testing.TB) *Server {
	t.Helper()
	return start(t)
}

// Stop shuts the server down at once, as a crash would.
func (s *Server) Stop() { s.daemon.Stop() }

// Restart starts a stopped server again, with its data and address.
func (s *Server) Restart(t testing.TB) {
	t.Helper()
	s.daemon = s.launch(t)
}

func start(t testing.TB, settings ...string) *Server {
	t.Helper()
	bin, err := binaries()
	proctest.Require(t, err)
	dir := proctest.TempDir(t)
	owner, err := unprivileged(dir)
	expect.NoError(t, err)

	data := filepath.Join(dir, "data")
	initdb := exec.Command(filepath.Join(bin, "initdb"), "-D", data, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
	initdb.Dir, initdb.SysProcAttr = dir, owner
	if out, err := initdb.CombinedOutput(); err != nil {
		t.Fatalf("pgtest: initdb: %v\n%s", err, out)
	}

	port := proctest.Port(t)
	s := &Server{addr: proctest.Address(port)}
	s.launch = func(t testing.TB) *proctest.Daemon {
		server := exec.Command(filepath.Join(bin, "postgres"),
			append([]string{"-D", data, "-h", proctest.Loopback, "-p", strconv.Itoa(port), "-k", ""}, settings...)...)
		server.Dir, server.SysProcAttr = dir, owner
		db := Open(t, s.url("postgres"))
		defer db.Close()
		return proctest.StartDaemon(t, server, dir, syscall.SIGQUIT, db.PingContext) // an immediate shutdown
	}
	s.Restart(t)
	t.Cleanup(s.Stop)
	return s
}

// NewDatabase creates an empty database and returns its URL.
func (s *Server) NewDatabase(t testing.TB) string {
	t.Helper()
	name := fmt.Sprintf("test%d", s.databases.Add(1))
	db := Open(t, s.url("postgres"))
	defer db.Close()
	_, err := db.Exec("CREATE DATABASE " + name)
	expect.NoError(t, err)
	return s.url(name)
}

// Open returns a pool that is closed with the test.
func Open(t testing.TB, url string) *sql.DB {
	t.Helper()
	db, err := sql.Open(Driver, url)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

func (s *Server) url(database string) string {
	return "postgres://test@" + s.addr + "/" + database + "?sslmode=disable"
}

// binaries returns the folder of initdb: on PATH, or Debian's newest.
func binaries() (string, error) {
	if path, err := exec.LookPath("initdb"); err == nil {
		path, err = filepath.EvalSymlinks(path)
		return filepath.Dir(path), err
	}
	paths, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(paths) == 0 {
		return "", errors.New("install PostgreSQL: initdb is neither on PATH nor in /usr/lib/postgresql/*/bin")
	}
	return filepath.Dir(slices.MaxFunc(paths, cmp.Compare)), nil
}
