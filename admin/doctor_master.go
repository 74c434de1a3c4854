package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/redislink/inspect"
)

const roundTripSamples = 5

// An examination makes the checks of one master.
type examination struct {
	*doctor
	*inspect.Master

	info     serverInfo
	refused  map[string]error // by the names of inspect.Needs
	lost     error            // why the master can be asked no more
	findings []Finding
}

func (e *examination) run(ctx context.Context) {
	roundTrip := e.measureRoundTrip(ctx)
	e.readInfo(ctx)
	e.tryCommands(ctx)
	eviction, persistence, coverage := e.eviction(ctx), e.persistence(ctx), e.coverage(ctx)
	if e.lost != nil {
		e.findings = []Finding{found(checkTopology, Failed, "the master cannot be used, so for its slots %s: %v", outageSymptoms, e.lost).
			risks(ifCallsFail, "bring it back, or promote its replica")}
		return
	}
	e.findings = slices.Concat([]Finding{
		e.version(), eviction, persistence, e.replicas(), e.memory(), e.scripting(), e.channel(), e.roundTrip(roundTrip),
	}, coverage, e.commands())
}

// ask puts a question to the master, unless it has failed to answer an earlier one.
func ask[T any](ctx context.Context, e *examination, question func(context.Context) (T, error)) (answer T, err error) {
	if e.lost != nil {
		return answer, e.lost
	}
	if answer, err = within(ctx, e.opts.Timeout, question); err != nil && !isReply(err) {
		e.lost = err
	}
	return answer, err
}

// measureRoundTrip returns the median, which leaves out the handshake.
func (e *examination) measureRoundTrip(ctx context.Context) time.Duration {
	var samples [roundTripSamples]time.Duration
	for i := range samples {
		began := time.Now()
		_, err := ask(ctx, e, func(ctx context.Context) (string, error) { return e.Client.Ping(ctx).Result() })
		samples[i] = time.Since(began)
		// A refusal of PING takes a round trip too. A wrong password or database is no such refusal.
		if err != nil && !strings.Contains(strings.ToLower(err.Error()), "ping") && !redis.HasErrorPrefix(err, "MISCONF") {
			e.lost = err
		}
	}
	slices.Sort(samples[:])
	return samples[len(samples)/2]
}

func (e *examination) roundTrip(took time.Duration) Finding {
	const remedy = "raise WithStoreTimeout, or bring Redis nearer"
	timeout := duration.Format(e.opts.StoreTimeout)
	switch took = took.Round(time.Microsecond); {
	case 2*took >= e.opts.StoreTimeout:
		return found(checkRoundTrip, Failed, "%v is over half the store timeout of %s, so a healthy Redis will pass for down", took, timeout).risks(ifCallsFail, remedy)
	case 5*took >= e.opts.StoreTimeout:
		return found(checkRoundTrip, Warning, "%v is over a fifth of the store timeout of %s, so a slow moment will pass for an outage", took, timeout).risks(ifCallsFail, remedy)
	}
	return found(checkRoundTrip, Passed, "%v, against a store timeout of %s", took, timeout)
}
