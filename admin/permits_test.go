package admin_test

import (
	"testing"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestPermitsThatCannotApply(t *testing.T) {
	s := newSite(t, sharedRedis(t), `lock: {name: "items" for_each: "request.list" permits: 2}`)
	four := admin.Change{Permits: new(4)}
	_, _, err := s.SetOverride(t.Context(), admin.Target{Rule: "items", Key: []string{"a"}}, four)
	fails(t, err, admin.ErrInvalid, "set it for everyone")
	expect.Equal(t, "the problem", s.set(admin.Target{Rule: "items"}, four).Problem, "")

	all, err := s.with(service(t, perPhone)).Overrides(t.Context())
	expect.NoError(t, err)
	expect.Equal(t, "after a deploy without the lock", all[0].Problem, "the rules have no such lock")
}
