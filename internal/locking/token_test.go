package locking_test

import (
	"errors"
	"testing"

	"github.com/protoguard/protoguard/internal/locking"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/lock"
)

func TestALabelFindsTheTokenOfAnEncodedKey(t *testing.T) {
	locker := locking.New(lock.NewMemoryStore(lock.MemoryOptions{}), locking.Options{})
	defer locker.Close()
	req := locking.Request{Name: "order", Keys: []string{"\x00a", "\x00b"}, Labels: []string{"7", "8"}}
	held, err := locker.Acquire(t.Context(), req)
	expect.NoError(t, err)
	for i, key := range req.Keys {
		state, err := locker.Inspect(t.Context(), req.Name, key)
		expect.NoError(t, err)
		token, _ := lock.TokenFor(held.Context(), req.Name, req.Labels[i])
		expect.Equal(t, "the token of "+req.Labels[i], token, state.Holders[0].Token)
	}
	expect.NoError(t, held.Release())

	req.Labels = req.Labels[:1]
	if err := req.Validate(); !errors.Is(err, lock.ErrInvalid) {
		t.Errorf("one label for two keys: %v", err)
	}
}
