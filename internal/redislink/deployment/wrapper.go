package deployment

import (
	"reflect"

	"github.com/redis/go-redis/v9"
)

// Users wrap their clients, so commands go through whatever the link was given, and the
// servers tell the topology. But only go-redis's own type has a node's address, and no
// server can tell that a client will fail over by itself one day.

const maxWrappers = 8

// embedded returns the go-redis client that client is, or whose methods it has by
// embedding. It returns nil if a wrapper keeps its client private, or has several.
func embedded(client redis.UniversalClient) redis.UniversalClient {
	v := reflect.ValueOf(client)
	for range maxWrappers {
		if v.Kind() == reflect.Interface {
			v = v.Elem()
		}
		if v.IsValid() && v.CanInterface() {
			switch c := v.Interface().(type) {
			case *redis.Client, *redis.ClusterClient, *redis.Ring, *redis.MultiDBClient:
				return c.(redis.UniversalClient) // each of them is one
			}
		}
		if v = reflect.Indirect(v); v.Kind() != reflect.Struct {
			return nil
		}
		var clients []reflect.StructField
		for field := range v.Type().Fields() {
			if field.Type.Implements(reflect.TypeFor[redis.Cmdable]()) {
				clients = append(clients, field)
			}
		}
		if len(clients) != 1 || !clients[0].Anonymous {
			return nil
		}
		if v = v.FieldByIndex(clients[0].Index); v.IsZero() {
			return nil
		}
	}
	return nil
}
