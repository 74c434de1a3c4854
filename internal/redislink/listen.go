package redislink

import (
	"context"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/wake"
)

// listeners share one subscription, which starts with the first of them.
type listeners struct {
	subscribe sync.Once
	mu        sync.Mutex
	topics    wake.Topics[string]
}

// Listen delivers the payloads that scripts pass to notify for topic, until stop
// is called. Delivery is lossy, so poll slowly too. An empty payload follows each
// (re)subscription, when something may have been missed.
func (l *Link) Listen(topic string) (wake <-chan string, stop func()) {
	w := &l.listeners
	// Deferred, so that the first listener gets the first subscription's empty payload.
	defer w.subscribe.Do(func() { l.goroutines.Go(l.relay) })
	return w.topics.Listen(&w.mu, topic)
}

func (l *Link) relay() {
	sub := l.redis.Client.Subscribe(l.life, l.redis.Namespace.Channel())
	context.AfterFunc(l.life, func() { _ = sub.Close() })
	w := &l.listeners
	for event := range sub.ChannelWithSubscriptions() {
		w.mu.Lock()
		if message, ok := event.(*redis.Message); ok {
			topic, payload, _ := strings.Cut(message.Payload, " ")
			w.topics.Notify(topic, payload)
		} else {
			for topic := range w.topics {
				w.topics.Notify(topic, "")
			}
		}
		w.mu.Unlock()
	}
}
