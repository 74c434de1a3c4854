package proxy_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// A party has a certificate that it has signed itself.
type party struct {
	certificates      []tls.Certificate
	pool              *x509.CertPool
	certFile, keyFile string
}

func newParty(t *testing.T, name string) party {
	public, private, err := ed25519.GenerateKey(nil)
	expect.NoError(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	expect.NoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	expect.NoError(t, err)
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	p := party{
		certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		pool:         x509.NewCertPool(),
		certFile:     proxytest.File(t, "cert.pem", certPEM),
		keyFile:      proxytest.File(t, "key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})),
	}
	p.pool.AppendCertsFromPEM(certPEM)
	return p
}

func TestTLSAndClientCertificatesOnBothSides(t *testing.T) {
	t.Parallel()
	caller, middle, server := newParty(t, "ann"), newParty(t, "proxy.example"), newParty(t, "server.example")
	u := newUpstream(t, grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: server.certificates, ClientCAs: middle.pool, ClientAuth: tls.RequireAndVerifyClientCert})))
	u.identifyWith(func(q *question) (*identity, error) {
		certificate, err := x509.ParseCertificate(q.GetClientCertificate())
		if err != nil {
			return nil, err
		}
		return &identity{User: certificate.Subject.CommonName}, nil
	})
	flags := []string{
		"--image", image(t, rig.Methods{"Get": plenty}), "--upstream", u.serve(proxytest.Listen(t)), "--identify", "upstream", "--timeout", "1m",
		"--tls-cert", middle.certFile, "--tls-key", middle.keyFile, "--client-ca", caller.certFile,
		"--upstream-cert", middle.certFile, "--upstream-key", middle.keyFile, "--upstream-server-name", "server.example",
	}
	call := func(p *proxytest.Proxy, as party) codes.Code {
		conn := dialWith(t, p.Addr, grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{
			Certificates: as.certificates, RootCAs: middle.pool, ServerName: "proxy.example",
		})))
		return status.Code(conn.Invoke(t.Context(), rig.FullMethod("Get"), &request{}, new(response)))
	}
	p := proxytest.Start(t, binary, append(flags, "--upstream-ca", server.certFile)...)
	expect.Equal(t, "a known caller", call(p, caller), codes.OK)
	expect.Equal(t, "the user", u.header("protoguard-user"), "ann")
	expect.Equal(t, "no certificate", call(p, party{}), codes.Unavailable)
	expect.Equal(t, "another's certificate", call(p, newParty(t, "ann")), codes.Unavailable)
	rig.Dial(t, p.Addr).Call("Get", &request{}).Is("Unavailable")
	expect.Equal(t, "an unknown upstream", call(proxytest.Start(t, binary, append(flags, "--upstream-ca", caller.certFile)...), caller), codes.Unavailable)
	expect.Equal(t, "questions and calls", u.asked()+u.calls(), 2)
}
