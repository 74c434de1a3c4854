package main

import (
	"fmt"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/redisurl"
)

// openRedis returns a client for url, or for an embedded server if url is
// empty. In a service of your own, any go-redis client takes its place.
func openRedis(url string) (client redis.UniversalClient, closeAll func(), err error) {
	if url != "" {
		client, err = redisurl.Open(url)
		if err != nil {
			return nil, nil, err
		}
		return client, func() { client.Close() }, nil
	}
	embedded, err := miniredis.Run()
	if err != nil {
		return nil, nil, fmt.Errorf("starting the embedded Redis: %w", err)
	}
	embedded.ClockTTL(true) // or its keys would never expire
	client = redis.NewClient(&redis.Options{Addr: embedded.Addr(), ReadTimeout: 30 * time.Second})
	return client, func() {
		client.Close()
		embedded.Close()
	}, nil
}
