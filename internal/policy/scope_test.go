package policy_test

import (
	"testing"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestIdempotencyNeedsAUserOrAScope(t *testing.T) {
	unscoped := prototest.File(t, service(`idempotency: {}`))
	wantOne(t, "neither", mistakes(unscoped, policy.Config{}), `set scope: "''"`)

	// The remedy must find the records that were made without a user.
	before := compileFiles(t, unscoped, policy.Config{Offline: true}).Plans()[0].Idempotency
	after := compileFiles(t, prototest.File(t, service(`idempotency: {scope: "''"}`)), policy.Config{}).Plans()[0].Idempotency
	expect.Equal(t, "scope", must(after.Scope(&call{})), must(before.Scope(&call{})))
}
