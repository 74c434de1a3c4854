package expiry_test

import (
	"math/rand/v2"
	"testing"

	"github.com/protoguard/protoguard/internal/ground/expiry"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

type entry struct {
	expiry.Index
	at int
}

func (e *entry) ExpiresBefore(other *entry) bool { return e.at < other.at }

func TestTheFirstToExpireIsOnTop(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var h expiry.Heap[*entry]
	var entries [50]entry
	model := map[*entry]bool{}
	for range 5000 {
		e := &entries[random.IntN(len(entries))]
		if model[e] && random.IntN(3) == 0 {
			h.Remove(e)
			delete(model, e)
		} else {
			e.at, model[e] = random.IntN(1000), true
			h.Put(e)
		}
		expect.Equal(t, "in the heap", e.InHeap(), model[e])
		expect.Equal(t, "entries", len(h), len(model))
		for other := range model {
			if other.at < h[0].at {
				t.Fatalf("%d is on top of %d", h[0].at, other.at)
			}
		}
	}
}
