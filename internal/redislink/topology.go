package redislink

import (
	"context"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
)

// discover connects, and has the first lane's probes find out how keys are routed.
func (l *Link) discover() {
	if l.redis.Cluster != nil { // it knows, and one master that is down must not hold up the rest
		l.ready.Store(true)
		return
	}
	l.connect(0)
	l.lanes[0].suspect(deployment.ErrTryAgain)
}

// Await returns once [Link.Slot] can be trusted, which at first takes a round
// trip. It fails as a call would.
func (l *Link) Await(ctx context.Context) error {
	if l.ready.Load() {
		return nil
	}
	return l.do(ctx, nil, nil, Route{})
}

// Clustered reports whether keys can lie in different slots. It needs [Link.Await].
func (l *Link) Clustered() bool { return l.redis.Clustered() }

// Slot returns a number that is equal for keys which one script may touch together.
func (l *Link) Slot(key string) int { return l.redis.Slot(key) }

// connect has the client make the connections that a slot's node usually needs,
// so that no call pays for them. go-redis keeps those for pipelines apart.
func (l *Link) connect(slot int) {
	absent := l.newReceipts()
	key := absent.key(slot)
	warm := func(send func() error) {
		began := sinceEpoch()
		l.warming.Add(1)
		l.goroutines.Go(func() {
			defer l.warming.Add(-1)
			if send() == nil { // a call will meet any failure, and report it
				l.handshake.Store(int64(sinceEpoch() - began))
			}
		})
	}
	for range usualSenders {
		warm(func() error { return l.redis.Client.Del(l.life, key).Err() })
	}
	warm(func() error {
		pipe := l.redis.Client.Pipeline()
		pipe.Del(l.life, key)
		_, err := pipe.Exec(l.life)
		return err
	})
}
