package policy_test

import (
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestKeyedLocksComeFirst(t *testing.T) {
	var names []string
	for _, l := range compile(t, `lock: {name: "b"} lock: {name: "z" key: "user"} lock: {name: "a"} lock: {name: "y" for_each: "request.ids"}`).plans[0].Locks {
		names = append(names, l.Name)
	}
	expect.Equal(t, "the order", names, []string{"y", "z", "a", "b"})
}

func TestOnlyALockWithSeveralPermitsMayBeOptional(t *testing.T) {
	compile(t, `lock: {name: "a" on_store_error: ON_STORE_ERROR_REFUSE} lock: {name: "b" permits_from: "request.i32" on_store_error: ON_STORE_ERROR_LOCAL}`)
	for _, fields := range []string{"on_store_error: ON_STORE_ERROR_LOCAL", "permits: 1 on_store_error: ON_STORE_ERROR_ALLOW", `permits_from: "1" on_store_error: ON_STORE_ERROR_ALLOW`} {
		wantOne(t, fields, mistakes(prototest.File(t, service(`lock: {name: "l" `+fields+`}`)), config), "on_store_error: is for a lock with several permits")
	}
}

func TestConstantPermitsAreInRange(t *testing.T) {
	for _, n := range []string{"-1", "2147483648"} {
		wantOne(t, n, mistakes(prototest.File(t, service(`lock: {name: "l" permits_from: "`+n+`"}`)), config), "permits_from: must be between 0 and 2147483647")
	}
}
