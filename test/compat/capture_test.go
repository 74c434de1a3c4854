package compat_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// captureBegins is Redis's time at the start of every capture: far from the end of any period.
var captureBegins = time.Date(2026, time.June, 15, 12, 0, 0, 0, time.UTC)

// TestCapture writes the fixture of the release in PROTOGUARD_CAPTURE. It needs git history.
func TestCapture(t *testing.T) {
	r := release(os.Getenv("PROTOGUARD_CAPTURE"))
	if r == "" {
		t.Skip("run make capture-release to write a fixture")
	}
	if !slices.Contains(releases, r) {
		t.Fatalf("add %s to the releases in main_test.go", r)
	}
	tree, server := t.TempDir(), redistest.Start(t)
	c := &capture{t: t, release: r, driver: buildDriver(t, r, tree)}
	c.config = driverConfig{Redis: server.Addr, Postgres: pgtest.Start(t).NewDatabase(t), ClockAhead: time.Until(captureBegins)}
	for _, write := range []func(*capture){writeLimits, writeRecords, writeOverrides, writePartitions, writeLocks} {
		write(c)
	}

	c.Keys, c.Time = dump(t, server.Client(t)), time.Now().Add(c.config.ClockAhead).UTC().Truncate(time.Microsecond)
	schema, err := os.ReadFile(filepath.Join(tree, "idempotency", "postgres_schema.sql"))
	expect.NoError(t, err)
	var rows string
	expect.NoError(t, pgtest.Open(t, c.config.Postgres).QueryRow(`SELECT now(), json_agg(r ORDER BY name, id)::text FROM protoguard_idempotency r`).Scan(&c.Postgres.Time, &rows))
	c.Postgres.Schema, c.Postgres.Rows = string(schema), json.RawMessage(rows)

	text, err := json.MarshalIndent(c.fixture, "", " ")
	expect.NoError(t, err)
	if host, err := os.Hostname(); err == nil { // a lock's owner begins with it
		for _, before := range []string{" ", `"`} {
			text = bytes.ReplaceAll(text, []byte(before+host+"/"), []byte(before+"host/"))
		}
	}
	if !t.Failed() {
		expect.NoError(t, os.WriteFile(r.fixturePath(), append(text, '\n'), 0o644))
	}
}

// buildDriver builds testdata/driver in a copy of the release, and so with the dependencies that it was released with.
func buildDriver(t *testing.T, r release, tree string) (path string) {
	t.Helper()
	run := func(args ...string) {
		if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", args, err, output)
		}
	}
	archive, compat := filepath.Join(tree, "release.tar"), filepath.Join(tree, "test", "compat")
	run("git", "-C", "../..", "archive", "-o", archive, string(r), "--", ".", ":!test")
	run("tar", "-xf", archive, "-C", tree)
	expect.NoError(t, os.CopyFS(filepath.Join(compat, "driver"), os.DirFS("testdata/driver")))
	expect.NoError(t, os.CopyFS(filepath.Join(compat, "redisclock"), os.DirFS("redisclock")))
	if !r.has(second) {
		expect.NoError(t, os.Remove(filepath.Join(compat, "driver", "partitions.go")))
	}
	path = filepath.Join(tree, "driver")
	run("go", "build", "-C", tree, "-o", path, "./test/compat/driver")
	return path
}

// A capture is a release at work, and the fixture that will come of it.
type capture struct {
	fixture
	t       *testing.T
	release release
	driver  string
	config  driverConfig
}

// driverConfig mirrors the driver's config.
type driverConfig struct {
	Descriptors     []byte
	Namespace       string
	Redis, Postgres string
	ClockAhead      time.Duration
	Partitions      int
}

// A driver is a running server of the release, and a client of it.
type driver struct {
	*rig.Client
	t       *testing.T
	process *proctest.Process
}

func (c *capture) start(namespace string, methods rig.Methods, partitions int) *driver {
	c.t.Helper()
	config := c.config
	config.Descriptors, config.Namespace, config.Partitions = methods.Compile(c.t), namespace, partitions
	process := proctest.StartProgram(c.t, c.driver, config)
	return &driver{Client: rig.Dial(c.t, process.Line()), t: c.t, process: process}
}

// admin calls a method of the release's Admin, and reads its first result into result, unless that is nil.
func (d *driver) admin(result any, method string, args ...any) {
	d.t.Helper()
	expect.NoError(d.t, json.NewEncoder(d.process.Input).Encode(map[string]any{"Method": method, "Args": args}))
	if reply := d.process.Line(); result != nil {
		expect.NoError(d.t, json.Unmarshal([]byte(reply), result))
	}
}

// pass makes n calls that must succeed.
func (d *driver) pass(n int, method string, req *rig.Request) {
	d.t.Helper()
	for range n {
		d.Call(method, req).Is(rig.OK)
	}
}

// hold starts a call whose handler never returns.
func (d *driver) hold(method string, req *rig.Request) {
	d.t.Helper()
	d.Go(method, req, "end", "never")
	d.process.Line()
}

// enqueue starts a call that waits for as long as its rule allows.
func (d *driver) enqueue(method string, req *rig.Request) {
	go func() { _ = d.Conn.Invoke(d.t.Context(), rig.FullMethod(method), req, &rig.Response{}) }()
}
