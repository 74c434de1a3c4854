// Package redisurl turns one URL into a go-redis client for a single node, a
// Cluster or a master behind Sentinels.
package redisurl

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"

	"github.com/redis/go-redis/v9"
)

// Usage describes the URLs that Open takes, for a command's help.
const Usage = `Redis URLs:
  redis://[user:password@]host:6379[/db]
  redis+cluster://[user:password@]host:6379[?addr=host2:6379]
  redis+sentinel://host:26379[/db]?master_name=NAME[&addr=host2:26379][&password=PASSWORD]
For TLS write rediss for redis, and add ca_file=PATH to trust a private CA.
With Sentinel, user:password@ is for the Sentinels, and the parameters username
and password are for the master. Percent-encode punctuation in passwords.
Other parameters are go-redis's, such as dial_timeout=2s.`

// Neither quotes the URL: in one that is malformed, any part may be the password.
var (
	errScheme    = errors.New("it must begin with redis://, redis+cluster:// or redis+sentinel://, or with rediss for TLS")
	errMalformed = errors.New("it is malformed: give one host:port and further ones as addr=host:port, " +
		"and percent-encode any of @ / ? # % & ; and spaces in a password")
)

// Open returns a client for a URL as [Usage] describes. It does not wait for
// a connection, and its errors never contain the password.
func Open(rawURL string) (redis.UniversalClient, error) {
	client, err := open(strings.TrimSpace(rawURL))
	if err != nil {
		return nil, fmt.Errorf("invalid Redis URL: %w", err)
	}
	return client, nil
}

func open(rawURL string) (redis.UniversalClient, error) {
	t, err := parse(rawURL)
	if err != nil {
		return nil, err
	}
	switch t.topology {
	case "cluster":
		// go-redis would ignore it.
		if db := strings.Trim(t.url.Path, "/"); db != "" && db != "0" {
			return nil, errors.New("a Cluster has only database 0")
		}
		opts, err := redis.ParseClusterURL(t.url.String())
		if err != nil {
			return nil, t.withhold(err)
		}
		t.trust(opts.TLSConfig)
		return redis.NewClusterClient(opts), nil
	case "sentinel":
		opts, err := redis.ParseFailoverURL(t.url.String())
		switch {
		case err != nil:
			return nil, t.withhold(err)
		case opts.MasterName == "":
			return nil, errors.New("redis+sentinel needs the parameter master_name")
		case opts.RouteByLatency || opts.RouteRandomly || opts.ReplicaOnly:
			return nil, errors.New("route_by_latency, route_randomly and replica_only cannot be used: every call needs the master")
		}
		t.trust(opts.TLSConfig)
		return redis.NewFailoverClient(opts), nil
	default:
		opts, err := redis.ParseURL(t.url.String())
		if err != nil {
			return nil, t.withhold(err)
		}
		t.trust(opts.TLSConfig)
		return redis.NewClient(opts), nil
	}
}

// A target is a URL that go-redis can read, and what was taken out of it.
type target struct {
	url      *url.URL
	topology string
	roots    *x509.CertPool // nil: the system's
}

func parse(rawURL string) (target, error) {
	prefix, _, found := strings.Cut(rawURL, "://")
	scheme, topology, _ := strings.Cut(strings.ToLower(prefix), "+")
	if !found || scheme != "redis" && scheme != "rediss" || topology != "" && topology != "cluster" && topology != "sentinel" {
		return target{}, errScheme
	}
	// An @ beyond the host means that a / or ? in the password ended it early.
	u, err := url.Parse(rawURL)
	if err != nil || strings.Contains(rawURL, "#") || strings.Contains(u.Path+u.RawQuery, "@") || strings.Contains(u.Host, ",") {
		return target{}, errMalformed
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return target{}, errMalformed
	}
	if topology == "" && (query.Has("addr") || query.Has("master_name")) {
		return target{}, errors.New("addr and master_name need redis+cluster:// or redis+sentinel://")
	}

	t := target{url: u, topology: topology}
	if query.Has("ca_file") {
		if scheme != "rediss" {
			return target{}, errors.New("ca_file needs TLS: write rediss for redis")
		}
		if t.roots, err = readRoots(query.Get("ca_file")); err != nil {
			return target{}, fmt.Errorf("ca_file: %w", t.withhold(err))
		}
		query.Del("ca_file")
	}
	u.Scheme, u.RawQuery = scheme, query.Encode()
	return t, nil
}

func readRoots(path string) (*x509.CertPool, error) {
	pem, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return roots, nil
}

func (t target) trust(config *tls.Config) {
	if config != nil {
		config.RootCAs = t.roots
	}
}

// withhold hides an error that may quote a password parameter: a bare & in it
// makes its tail a parameter, and a ? before it makes it part of another's value.
func (t target) withhold(err error) error {
	query, text := t.url.Query(), err.Error()
	switch {
	case query.Has("password") && t.topology != "sentinel":
		return errors.New("the parameter password is for redis+sentinel: write :password@ before the host")
	case query.Has("password") && strings.Contains(text, "unexpected option"):
		return errors.New("a parameter is unknown, or an & in the password is not written as %26")
	case strings.Contains(text, "password="):
		return errors.New("parameters must follow one ? and be joined by &")
	}
	return err
}
