package redisurl_test

import (
	"crypto/x509"
	"errors"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/redisurl"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }

func open(t *testing.T, rawURL string) redis.UniversalClient {
	t.Helper()
	client, err := redisurl.Open(rawURL)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func TestSingleNode(t *testing.T) {
	opts := open(t, " REDIS://ann:p%40ss@127.0.0.1:1/3?dial_timeout=2s\n").(*redis.Client).Options()
	if opts.Addr != "127.0.0.1:1" || opts.Username != "ann" || opts.Password != "p@ss" || opts.DB != 3 ||
		opts.DialTimeout != 2*time.Second || opts.TLSConfig != nil {
		t.Errorf("options = %+v", opts)
	}
}

func TestClusterSeeds(t *testing.T) {
	opts := open(t, "rediss+cluster://127.0.0.1:1/0?addr=127.0.0.1:2").(*redis.ClusterClient).Options()
	if !slices.Equal(opts.Addrs, []string{"127.0.0.1:1", "127.0.0.1:2"}) || opts.TLSConfig == nil || opts.TLSConfig.RootCAs != nil {
		t.Errorf("options = %+v", opts)
	}
}

// The demo server's tests reach a Cluster and Sentinels in the same way.
func TestPasswordAndPrivateCA(t *testing.T) {
	const password = "p@ss/w?r#d%&"
	server := redistest.Start(t, redistest.WithTLS(), redistest.WithPassword(password))
	u := url.URL{Scheme: "rediss", User: url.UserPassword("", password), Host: server.Addr}

	err := open(t, u.String()+"?max_retries=-1&dialer_retries=1").Ping(t.Context()).Err()
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); !ok {
		t.Errorf("without ca_file: %v, want an unknown authority", err)
	}
	u.RawQuery = url.Values{"ca_file": {server.CAFile}}.Encode()
	if err := open(t, u.String()).Ping(t.Context()).Err(); err != nil {
		t.Errorf("with ca_file: %v", err)
	}
}

func TestErrorsNameTheCauseAndNotThePassword(t *testing.T) {
	const sentinel = "redis+sentinel://127.0.0.1:1?master_name=m"
	for rawURL, want := range map[string]string{
		"":                                "must begin with redis://",
		"127.0.0.1:1":                     "must begin with redis://",
		"hunter2:x@127.0.0.1:1":           "must begin with redis://",
		"http://:hunter2@127.0.0.1:1":     "must begin with redis://",
		"redis+ring://127.0.0.1:1":        "must begin with redis://",
		"redis://:hunter2":                "malformed",
		"redis://:hunter2%@127.0.0.1:1":   "percent-encode",
		"redis://:hunter2/x@127.0.0.1:1":  "percent-encode",
		"redis://:1/hunter2@127.0.0.1:1":  "percent-encode",
		"redis://:1?hunter2@127.0.0.1:1":  "percent-encode",
		"redis://:1#hunter2@127.0.0.1:1":  "percent-encode",
		"redis://127.0.0.1,127.0.0.1:1":   "addr=host:port",
		"redis://:hunter2@127.0.0.1:1/x":  "invalid database number",
		"redis://:hunter2@127.0.0.1:1?x=": "unexpected option: x",

		"redis://127.0.0.1:1?password=x&hunter2":     "before the host",
		"redis://127.0.0.1:1?addr=127.0.0.1:2":       "redis+cluster://",
		"redis://127.0.0.1:1?ca_file=ca.pem":         "ca_file needs TLS",
		"rediss://127.0.0.1:1?ca_file=missing.pem":   "ca_file: open missing.pem",
		"rediss://127.0.0.1:1?ca_file=redisurl.go":   "no PEM certificate",
		"redis+cluster://:hunter2@127.0.0.1:1/2":     "only database 0",
		"redis+cluster://:hunter2@127.0.0.1:1?addr=": "addr",
		"redis+sentinel://:hunter2@127.0.0.1:1":      "master_name",

		sentinel + "&password=x&hunter2":      "%26",
		sentinel + "&password=hunter2%":       "percent-encode",
		sentinel + "&db=1?password=hunter2":   "joined by &",
		sentinel + "&password=hunter2&db=one": "invalid database number",
		sentinel + "&route_randomly=true":     "needs the master",
	} {
		_, err := redisurl.Open(rawURL)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("Open(%q) = %v, want %q and no password", rawURL, err, want)
		}
	}
}
