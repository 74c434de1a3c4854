package redislink

import (
	"context"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
)

// discover connects, and has the first lane's probes find out how keys are routed.
func (s *shared) discover() {
	if s.redis.Cluster != nil { // it knows, and one master that is down must not hold up the rest
		s.ready.Store(true)
		return
	}
	s.connect(0)
	s.lanes[0].suspect(deployment.ErrTryAgain)
}

// Await returns once [Link.Slot] can be trusted, which at first takes a round
// trip. It fails as a call would.
func (s *shared) Await(ctx context.Context) error {
	if s.ready.Load() {
		return nil
	}
	return s.do(ctx, nil, nil, Route{})
}

// Clustered reports whether keys can lie in different slots. It needs [Link.Await].
func (s *shared) Clustered() bool { return s.redis.Clustered() }

// Slot returns a number that is equal for keys which one script may touch together.
func (s *shared) Slot(key string) int { return s.redis.Slot(key) }

// connect has the client make the connections that a slot's node usually needs,
// so that no call pays for them. go-redis keeps those for pipelines apart.
func (s *shared) connect(slot int) {
	absent := s.newReceipts()
	key := absent.key(slot)
	warm := func(send func() error) {
		began := sinceEpoch()
		s.warming.Add(1)
		s.goroutines.Go(func() {
			defer s.warming.Add(-1)
			if send() == nil { // a call will meet any failure, and report it
				s.handshake.Store(int64(sinceEpoch() - began))
			}
		})
	}
	for range usualSenders {
		warm(func() error { return s.redis.Client.Del(s.life, key).Err() })
	}
	warm(func() error {
		pipe := s.redis.Client.Pipeline()
		pipe.Del(s.life, key)
		_, err := pipe.Exec(s.life)
		return err
	})
}
