package proctest

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

// Require skips the test if looking for a program gave an error. With CI=true it
// fails the test instead.
func Require(t testing.TB, err error) {
	t.Helper()
	if err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	expect.NoError(t, err)
}

// TempDir returns a folder for a server. Unlike t.TempDir's, it goes away only with
// t.Cleanup, and has no parent that another user cannot enter.
func TempDir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "protoguard-test-")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// reap waits for its input to close, which happens however the test binary
// ends, and then removes the server and its folder.
const reap = `trap '' HUP INT TERM; read -r line; kill "-$1" "$2"; rm -rf "$3"`

// A Daemon is a running server, such as Redis, that cannot outlive the test binary.
// It needs no goroutine, so leak checks miss it.
type Daemon struct {
	server, reaper *exec.Cmd
	stop           syscall.Signal
	alive          *os.File // reaches EOF when the server exits
}

// StartDaemon starts a server and waits until ping succeeds. The server logs to a
// file in dir, which must be its own folder, and ends on the signal stop.
func StartDaemon(t testing.TB, server *exec.Cmd, dir string, stop syscall.Signal, ping func(context.Context) error) *Daemon {
	t.Helper()
	log, err := os.Create(filepath.Join(dir, "log"))
	expect.NoError(t, err)
	defer log.Close()
	server.Stdout, server.Stderr = log, log
	d, ready := &Daemon{server: server, stop: stop}, false
	defer func() {
		if !ready {
			d.Stop()
			text, _ := os.ReadFile(log.Name())
			t.Logf("the log of %s:\n%s", server.Path, text)
		}
	}()
	d.start(t, dir)
	expect.NoError(t, expect.Retry("the server", func(ctx context.Context) error {
		if d.Exited() {
			t.Fatal("the server exited")
		}
		return ping(ctx)
	}))
	ready = true
	return d
}

func (d *Daemon) start(t testing.TB, dir string) {
	alive, held, err := os.Pipe()
	expect.NoError(t, err)
	defer held.Close()
	d.alive, d.server.ExtraFiles = alive, []*os.File{held}
	expect.NoError(t, d.server.Start())
	d.reaper = exec.Command("sh", "-c", reap, "sh", strconv.Itoa(int(d.stop)), strconv.Itoa(d.server.Process.Pid), dir)
	_, err = d.reaper.StdinPipe()
	expect.NoError(t, err)
	expect.NoError(t, d.reaper.Start())
}

// Exited reports whether the server has ended.
func (d *Daemon) Exited() bool {
	_ = d.alive.SetReadDeadline(time.Now().Add(time.Millisecond))
	_, err := d.alive.Read(make([]byte, 1))
	return errors.Is(err, io.EOF)
}

// Signal sends the server a signal.
func (d *Daemon) Signal(sig os.Signal) error { return d.server.Process.Signal(sig) }

// Stop ends the server and waits for it. Its folder stays.
func (d *Daemon) Stop() {
	end(d.reaper, os.Kill)
	end(d.server, d.stop)
	_ = d.alive.Close()
}

func end(cmd *exec.Cmd, sig os.Signal) {
	if cmd != nil && cmd.Process != nil {
		_ = cmd.Process.Signal(sig)
		_ = cmd.Wait() // reports the signal
	}
}
