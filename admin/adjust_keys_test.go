package admin_test

import (
	"strings"
	"testing"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestAGrantUnderOtherKeysThanTheServersIsRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t, redistest.Shared(t, "redis").Client(t), yearly)
	s.replica()
	grant := admin.Adjustment{ID: "order-1", Units: 5}
	outdated := s.with(service(t, strings.Replace(yearly, "shared: true", "", 1)))
	fails(t, errorOf(outdated.Grant(t.Context(), on("A", phone("1")), grant)), admin.ErrInvalid, "would reach no caller")
	if s.adjust(s.Grant, grant).Duplicate {
		t.Error("the refused grant has used up its ID")
	}
}
