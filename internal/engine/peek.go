package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/ratelimit"
)

// Peek returns the limits that a call of the method would meet, tightest first,
// and changes nothing. interceptor.Guard.Peek documents it.
func (e *Engine) Peek(ctx context.Context, t Transport, fullMethod string, request proto.Message) ([]rate.Quota, error) {
	target, err := e.find(fullMethod)
	if err == nil && request != nil {
		err = target.checkType(request)
	}
	if err != nil {
		return nil, fmt.Errorf("protoguard: Peek: %w", err)
	}
	m := target.Rules
	if m == nil {
		return nil, nil
	}
	c := &call{Context: ctx, transport: t, method: m, request: request, peeking: true}
	quotas, err := c.peek()
	if err != nil {
		return nil, c.failed(err).Err
	}
	return rate.TightestFirst(quotas), nil
}

func (c *call) peek() (quotas []rate.Quota, _ error) {
	m := c.method
	overrides := m.engine.Watcher.Table(c.Context)
	for _, l := range slices.Concat(m.admission, m.outcome, m.eachMessage) {
		if l.Shadow {
			continue
		}
		check, applies, err := l.Counter(c, overrides.For(m.FullMethod, l.Name))
		switch {
		case !applies && err == nil, check.Rule.Shadow:
			continue
		case err != nil:
			return nil, c.evaluationFailed(&l.Rule, err)
		}
		if err := l.Safeguard.Check(c.Context, false); err != nil {
			return nil, c.storeFailed(&l.Rule, err)
		}
		// Whatever on_store_error says: one replica's count is no balance.
		result, err := m.engine.Books.Peek(c.Context, l, check)
		if errors.Is(err, ratelimit.ErrInvalid) {
			return nil, c.evaluationFailed(&l.Rule, err)
		} else if err != nil {
			return nil, c.storeFailed(&l.Rule, err)
		}
		for i := range result.Limits {
			if !check.Rule.Limits[i].Exempt {
				quotas = append(quotas, l.Balance(i, result))
			}
		}
	}
	return quotas, nil
}
