package override_test

import (
	"testing"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestATrialThatWasSetAgainIsAnother(t *testing.T) {
	store, _, _, _ := seeded(t)
	try := func(count int64) *override.Override {
		l, err := store.Set(t.Context(), override.Override{
			Target: override.Target{Rule: "tried", Trial: true}, Counts: []override.Count{{PerMillis: 1000, Count: count}},
		}, 0)
		expect.NoError(t, err)
		return l.Overrides[0]
	}
	old, current := try(1), try(2)
	expect.NoError(t, store.AddTallies(t.Context(), map[override.Run]override.Tally{old.Run(): {Refused: 5}, current.Run(): {Allowed: 3}}))
	promoted, err := store.Promote(t.Context(), old, 0)
	expect.NoError(t, err)
	expect.Equal(t, "promoted", len(promoted.Overrides), 0)

	cleared, err := store.Clear(t.Context(), current.ID)
	expect.NoError(t, err)
	if len(cleared.Overrides) != 1 {
		t.Fatal("the current trial is gone")
	}
	expect.Equal(t, "its tally", cleared.Overrides[0].Tally, override.Tally{Allowed: 3})
}
