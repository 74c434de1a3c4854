package proctest

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

// Loopback is the only address on which tests listen.
const Loopback = "127.0.0.1"

// Ports and their Redis Cluster bus ports do not overlap, and lie below the range from
// which Linux and macOS serve outgoing connections and listeners on port 0.
const (
	firstPort = 12000
	busOffset = 10000 // fixed in Redis 6.2
)

// ReservePort returns a free TCP port whose bus port is free too. A UDP socket of
// the same number keeps other test binaries off it, even while its server is
// stopped, and goes away with this process.
func ReservePort(cleanup func(func())) (int, error) {
	for range 1000 {
		port := firstPort + rand.IntN(busOffset)
		reservation, err := net.ListenPacket("udp", Address(port))
		if err != nil {
			continue
		}
		release := func() { _ = reservation.Close() }
		if unused(port) && unused(port+busOffset) {
			cleanup(release)
			return port, nil
		}
		release()
	}
	return 0, errors.New("no free port on loopback")
}

// Port is [ReservePort] for a port that the test must have.
func Port(t testing.TB) int {
	port, err := ReservePort(t.Cleanup)
	expect.NoError(t, err)
	return port
}

// unused binds the port without listening. A child that is starting holds a copy of each
// socket until its exec, and a listener's copy would keep the port from its server.
func unused(port int) bool {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer syscall.Close(socket)
	syscall.CloseOnExec(socket)
	return syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(socket, &syscall.SockaddrInet4{Port: port, Addr: netip.MustParseAddr(Loopback).As4()}) == nil
}

// Address returns the address of a port on [Loopback].
func Address(port int) string { return net.JoinHostPort(Loopback, strconv.Itoa(port)) }
