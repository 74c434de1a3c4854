package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/grpc/credentials"

	"github.com/protoguard/protoguard/internal/transport/clientip"
	"github.com/protoguard/protoguard/internal/transport/proxy"
)

// listening is how callers reach the proxy.
type listening struct {
	Listen   string `help:"HOST:PORT or unix:PATH. A port alone is on loopback, and :PORT on every interface." default:"127.0.0.1:8080" placeholder:"ADDR" env:"PROTOGUARD_LISTEN"`
	TLSCert  string `help:"Serve TLS with this PEM certificate." name:"tls-cert" placeholder:"FILE" and:"tls" env:"PROTOGUARD_TLS_CERT"`
	TLSKey   string `help:"Its private key." name:"tls-key" placeholder:"FILE" and:"tls" env:"PROTOGUARD_TLS_KEY"`
	ClientCA string `help:"Require of callers a certificate that one of these has signed." name:"client-ca" placeholder:"FILE" env:"PROTOGUARD_CLIENT_CA"`
}

// credentials returns nil for plain text.
func (l *listening) credentials() (credentials.TransportCredentials, error) {
	if l.TLSCert == "" && l.ClientCA != "" {
		return nil, errors.New("--client-ca needs --tls-cert and --tls-key")
	} else if l.TLSCert == "" {
		return nil, nil
	}
	config, err := withCertificate("--tls-cert", l.TLSCert, l.TLSKey)
	if err == nil && l.ClientCA != "" {
		config.ClientAuth = tls.RequireAndVerifyClientCert
		config.ClientCAs, err = readAuthorities("--client-ca", l.ClientCA)
	}
	return credentials.NewTLS(config), err
}

// upstreamFlags are how the proxy reaches the upstream and the identity service.
type upstreamFlags struct {
	Upstream           string `help:"The gRPC server: HOST:PORT or unix:PATH. On another host it needs --upstream-tls or --plaintext." required:"" placeholder:"ADDR" env:"PROTOGUARD_UPSTREAM"`
	UpstreamTLS        bool   `help:"Reach it, and the server of --identify, over TLS. The flags below imply this." name:"upstream-tls" env:"PROTOGUARD_UPSTREAM_TLS"`
	UpstreamCA         string `help:"Trust these PEM certificates instead of the system's." name:"upstream-ca" placeholder:"FILE" env:"PROTOGUARD_UPSTREAM_CA"`
	UpstreamCert       string `help:"A PEM client certificate." placeholder:"FILE" and:"upstream-cert" env:"PROTOGUARD_UPSTREAM_CERT"`
	UpstreamKey        string `help:"Its private key." placeholder:"FILE" and:"upstream-cert" env:"PROTOGUARD_UPSTREAM_KEY"`
	UpstreamServerName string `help:"The name to expect in the upstream's certificate." placeholder:"NAME" env:"PROTOGUARD_UPSTREAM_SERVER_NAME"`
}

// server refuses to send callers' credentials to another host in plain text, unless told to.
func (u *upstreamFlags) server(flag, addr, serverName string, plaintext bool) (server proxy.Server, err error) {
	network, address, err := parseAddress(addr)
	if err != nil {
		return server, fmt.Errorf("%s: %w", flag, err)
	}
	host, _, _ := net.SplitHostPort(address)
	local := host == "" || strings.EqualFold(host, "localhost") || clientip.Parse(host).IsLoopback() || net.ParseIP(host).IsUnspecified()
	if server.Target = "dns:///" + address; network == "unix" {
		server.Target, local = "unix:"+address, true
	}
	if !u.UpstreamTLS && u.UpstreamCA+u.UpstreamCert+u.UpstreamServerName == "" {
		if !local && !plaintext {
			return server, fmt.Errorf("%s is on another host: add --upstream-tls, or --plaintext if the network is trusted", flag)
		}
		return server, nil
	}
	config, err := withCertificate("--upstream-cert", u.UpstreamCert, u.UpstreamKey)
	if config.ServerName = serverName; err == nil && u.UpstreamCA != "" {
		config.RootCAs, err = readAuthorities("--upstream-ca", u.UpstreamCA)
	}
	server.TLS = credentials.NewTLS(config)
	return server, err
}

func withCertificate(flag, certificateFile, keyFile string) (*tls.Config, error) {
	if certificateFile == "" {
		return &tls.Config{}, nil
	}
	certificate, err := tls.LoadX509KeyPair(certificateFile, keyFile)
	if err != nil {
		return &tls.Config{}, fmt.Errorf("%s: %w", flag, err)
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}}, nil
}

func readAuthorities(flag, file string) (*x509.CertPool, error) {
	pem, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s: %s holds no PEM certificate", flag, file)
	}
	return pool, nil
}

func parseAddress(addr string) (network, address string, _ error) {
	addr = strings.TrimSpace(addr)
	if path, ok := strings.CutPrefix(addr, "unix:"); ok && path != "" {
		return "unix", strings.TrimPrefix(path, "//"), nil
	}
	if strings.Trim(addr, "0123456789") == "" {
		addr = "127.0.0.1:" + addr
	}
	if _, port, err := net.SplitHostPort(addr); err != nil || port == "" || strings.Contains(addr, "/") {
		return "", "", fmt.Errorf("%q is not HOST:PORT or unix:PATH", addr)
	}
	return "tcp", addr, nil
}

// reaches reports whether a call to target could arrive at a listener on addr.
func reaches(target, addr string) bool {
	targetNetwork, target, targetErr := parseAddress(target)
	network, addr, err := parseAddress(addr)
	if targetErr != nil || err != nil || targetNetwork != network {
		return false
	}
	if network == "unix" {
		target, _ = filepath.Abs(target)
		addr, _ = filepath.Abs(addr)
		return target == addr
	}
	host, port, _ := net.SplitHostPort(target)
	listener, err := net.ResolveTCPAddr(network, addr)
	if number, _ := net.LookupPort(network, port); err != nil || number != listener.Port {
		return false
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "localhost"
	}
	ips, _ := net.LookupIP(host) // a name that is not known yet is not this host's
	if listener.IP != nil && !listener.IP.IsUnspecified() {
		return slices.ContainsFunc(ips, listener.IP.Equal)
	}
	own, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(ips, net.IP.IsLoopback) || slices.ContainsFunc(own, func(a net.Addr) bool {
		assigned, ok := a.(*net.IPNet)
		return ok && slices.ContainsFunc(ips, assigned.IP.Equal)
	})
}

func listen(addr string) (net.Listener, error) {
	network, address, err := parseAddress(addr)
	if err != nil {
		return nil, err
	}
	if network == "unix" {
		removeDeadSocket(address)
	}
	return net.Listen(network, address)
}

// removeDeadSocket removes a socket that a killed process has left, and nothing else.
func removeDeadSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return
	}
	if conn, err := net.Dial("unix", path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path) // a failure shows on listening
	}
}
