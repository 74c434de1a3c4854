package locking

import "context"

type leaseKey struct{}

// A fence is the token of one key.
type fence struct {
	target
	token int64
}

func leaseFrom(ctx context.Context) *Lease {
	held, _ := ctx.Value(leaseKey{}).(*Lease)
	return held
}

// Token returns the fencing token of the innermost lock of that name, if that has one key.
func Token(ctx context.Context, name string) (token int64, ok bool) {
	for held := leaseFrom(ctx); held != nil; held = held.outer {
		if held.name != name || len(held.fences) == 0 {
			continue
		}
		if first, last := held.fences[0], held.fences[len(held.fences)-1]; first.hash == last.hash {
			return first.token, true
		}
		break
	}
	return 0, false
}

// TokenFor is [Token] for one key of a lock, or for its label where the request
// had [Request.Labels].
func TokenFor(ctx context.Context, name, key string) (token int64, ok bool) {
	for held := leaseFrom(ctx); held != nil; held = held.outer {
		if held.name != name {
			continue
		}
		for _, f := range held.fences {
			if f.label == key {
				return f.token, true
			}
		}
	}
	return 0, false
}

// EachToken calls yield with every token of ctx's locks. The label is that of [TokenFor].
func EachToken(ctx context.Context, yield func(name, label string, token int64)) {
	for held := leaseFrom(ctx); held != nil; held = held.outer {
		for _, f := range held.fences {
			yield(held.name, f.label, f.token)
		}
	}
}
