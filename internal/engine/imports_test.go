package engine_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

// The linter's rules see only direct imports.
func TestTransitiveImports(t *testing.T) {
	const module = "github.com/protoguard/protoguard/"
	transports := []string{"google.golang.org/grpc", "connectrpc.com", "net/http"}
	stores := slices.Concat(transports, []string{"google.golang.org/protobuf", "cel.dev"})
	for pkg, banned := range map[string][]string{
		"internal/engine":   transports,
		"ratelimit":         stores,
		"idempotency":       stores,
		"lock":              stores,
		"ledger":            append([]string{"github.com/jackc", "github.com/redis"}, stores...),
		"internal/policy":   {"github.com/redis", module + "ratelimit", module + "idempotency", module + "lock"},
		"adapter/connectv1": {"connectrpc.com/connect/v2", "github.com/grpc-ecosystem/grpc-gateway"},
		"adapter/nethttp":   {"connectrpc.com", "github.com/grpc-ecosystem/grpc-gateway"},
		"adapter/gateway":   {"connectrpc.com", "github.com/redis", "cel.dev"},
		"interceptor": {
			module + "adapter", "connectrpc.com", "github.com/grpc-ecosystem/grpc-gateway", "github.com/jackc",
			"go.opentelemetry.io/otel/exporters", "github.com/prometheus", "github.com/alicebob", module + "internal/testing",
		},
	} {
		out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", module+pkg).Output()
		expect.NoError(t, err)
		for dependency := range strings.FieldsSeq(string(out)) {
			if slices.ContainsFunc(banned, func(root string) bool { return strings.HasPrefix(dependency+"/", root+"/") }) {
				t.Errorf("%s links %s", pkg, dependency)
			}
		}
	}
}
