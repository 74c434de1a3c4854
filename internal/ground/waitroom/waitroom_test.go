package waitroom_test

import (
	"testing"

	"github.com/protoguard/protoguard/internal/ground/waitroom"
)

func fill(t *testing.T, r *waitroom.Room[int], key, most int) (n int) {
	t.Helper()
	for ; n < most; n++ {
		has := r.HasPlace(key)
		if entered := r.Enter(key); entered != has {
			t.Fatalf("HasPlace said %t, and Enter %t", has, entered)
		} else if !entered {
			break
		}
	}
	return n
}

func TestBusyKeysLeavePlacesForOthers(t *testing.T) {
	const size = 10_000
	r := waitroom.New[int](size)
	total := fill(t, r, 0, size)
	if total != size*4/5 {
		t.Errorf("one key took %d places", total)
	}
	for key := 1; key <= 100; key++ {
		n := fill(t, r, key, size)
		if total += n; n == 0 {
			t.Fatalf("key %d found no place", key)
		}
	}
	for key := 101; key <= size; key++ {
		total += fill(t, r, key, 1)
	}
	if total != size {
		t.Errorf("%d calls wait in a room for %d", total, size)
	}
	r.Leave(0)
	if r.Enter(0) || !r.Enter(-1) {
		t.Error("a place that came free did not go to the key without one")
	}
}
