// Package deployment finds out what stands behind a user's go-redis client, and
// reaches its masters one by one where routing by key is not enough.
package deployment

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// A Deployment is a user's client, and what is known of the servers behind it.
type Deployment struct {
	// Client is as the user gave it. Commands go through it wherever they can.
	Client redis.UniversalClient
	// Single or Cluster is the go-redis client that Client is or embeds. Both are nil
	// if it is hidden, as in a redis.AutoPipeliner or a wrapper of several clients.
	Single  *redis.Client
	Cluster *redis.ClusterClient
	// Wrapped says that Client is neither Single nor Cluster itself.
	Wrapped   bool
	Namespace Namespace

	routesByKey func() bool
	slotted     atomic.Bool
}

// New refuses a client that is nil, or that is known to scatter keys. It sends nothing.
func New(client redis.UniversalClient, namespace string, logger *slog.Logger) (*Deployment, error) {
	if v := reflect.ValueOf(client); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, errors.New("the Redis client is nil")
	}
	d := &Deployment{Client: client, Namespace: NewNamespace(namespace), Wrapped: true}
	switch c := embedded(client).(type) {
	case *redis.Client:
		d.Single, d.Wrapped = c, client != c
	case *redis.ClusterClient:
		d.Cluster, d.Wrapped = c, client != c
		d.SetClustered()
	case *redis.Ring:
		return nil, errors.New("a redis.Ring moves keys between shards when one fails, which loses limits, " +
			"records and locks: use a redis.Client, a failover client or a redis.ClusterClient")
	case *redis.MultiDBClient:
		logger.Warn("protoguard: a redis.MultiDBClient fails over in each process alone; " +
			"while replicas use different databases, limits, idempotency and locks do not hold between them")
	}
	d.routesByKey = sync.OnceValue(func() bool {
		// Only a client that chooses a server by the key needs one to begin a transaction.
		return d.Cluster != nil || d.Single == nil && client.Watch(context.Background(), func(*redis.Tx) error { return nil }) != nil
	})
	return d, nil
}

// RoutesByKey reports whether the client chooses among several servers.
func (d *Deployment) RoutesByKey() bool { return d.routesByKey() }

// Clustered reports whether a script's keys must share a slot. Unless Cluster is
// set, that is known only after [Deployment.TryRouting].
func (d *Deployment) Clustered() bool { return d.slotted.Load() }

// SetClustered notes that Redis keeps slots apart.
func (d *Deployment) SetClustered() { d.slotted.Store(true) }

// ReloadLayout follows a failure that may mean that a slot has a new master.
func (d *Deployment) ReloadLayout(ctx context.Context) {
	if d.Cluster != nil {
		d.Cluster.ReloadState(ctx)
	}
}
