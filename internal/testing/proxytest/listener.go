package proxytest

import (
	"net"
	"sync"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
)

// A Listener is an upstream's, and can break its connections.
type Listener struct {
	net.Listener

	mu       sync.Mutex
	accepted []net.Conn
}

// Listen listens on a free port of loopback.
func Listen(t testing.TB) *Listener { return ListenAt(t, proctest.Address(0)) }

// ListenAt listens on a TCP address until the test ends.
func ListenAt(t testing.TB, addr string) *Listener {
	t.Helper()
	l, err := net.Listen("tcp", addr)
	expect.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return &Listener{Listener: l}
}

// Accept implements [net.Listener].
func (l *Listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.accepted = append(l.accepted, conn)
	}
	return conn, err
}

// Break closes all connections without a word, and goes on accepting new ones.
func (l *Listener) Break() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.accepted {
		_ = conn.Close()
	}
	l.accepted = nil
}
