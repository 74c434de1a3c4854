package expr

import (
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/internal/expr/budget"
)

// baseEnv declares all that is the same for every method.
var baseEnv = sync.OnceValues(func() (*cel.Env, error) {
	options, err := budget.Library()
	if err != nil {
		return nil, err
	}
	options = append(options,
		cel.CrossTypeNumericComparisons(true),
		cel.ASTValidators(cel.ValidateRegexLiterals(), cel.ValidateDurationLiterals(), cel.ValidateTimestampLiterals()),
		cel.Variable("client_ip", cel.StringType),
		cel.Variable("user", cel.StringType),
		cel.Variable("metadata", cel.MapType(cel.StringType, cel.StringType)),
		cel.Variable("vars", cel.MapType(cel.StringType, cel.StringType)),
	)
	for name, number := range code.Code_value {
		options = append(options, cel.Constant(name, cel.IntType, types.Int(number)))
	}
	return cel.NewEnv(options...)
})

// A Server says what the variables of expressions can hold.
type Server struct {
	// Vars holds the names that expressions may read from vars.
	Vars []string
	// HasUser says that the server identifies users.
	HasUser bool
	// ProxiesUnknown makes it a mistake to read client_ip.
	ProxiesUnknown bool
	// IPv6Prefix is how many bits of an IPv6 client_ip count in a key.
	IPv6Prefix int
	// Offline accepts every variable, for a tool that cannot see the server.
	Offline bool
}

// A Compiler holds what the methods of one server share. It is not safe for concurrent use.
type Compiler struct {
	server   Server
	registry func() (*registry, error)
}

// NewCompiler returns a Compiler for the expressions that server will evaluate.
func NewCompiler(server Server) *Compiler {
	return &Compiler{server, sync.OnceValues(func() (*registry, error) { return newRegistry(true) })}
}

// An Env compiles the expressions of one method.
type Env struct {
	server            *Server
	method            protoreflect.MethodDescriptor
	request, response protoreflect.Message
	// Only after declares response and status, so it is a mistake to read them before the handler.
	before, after func() (*cel.Env, error)
}

// Env returns the Env of a method. It sets CEL up only once an expression needs it.
func (c *Compiler) Env(method protoreflect.MethodDescriptor) *Env {
	request, response := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	before := sync.OnceValues(func() (*cel.Env, error) {
		base, err := baseEnv()
		if err != nil {
			return nil, err
		}
		all, err := c.registry()
		if err != nil {
			return nil, err
		}
		imported, err := all.typesOf(method)
		if err != nil {
			return nil, err
		}
		return base.Extend(
			cel.CustomTypeProvider(imported),
			cel.CustomTypeAdapter(imported),
			cel.Container(string(method.ParentFile().Package())),
			cel.Variable("request", cel.ObjectType(string(method.Input().FullName()))),
			cel.Constant("method", cel.StringType, types.String(FullMethod(method))),
		)
	})
	after := sync.OnceValues(func() (*cel.Env, error) {
		env, err := before()
		if err != nil {
			return nil, err
		}
		return env.Extend(
			cel.Variable("response", cel.ObjectType(string(method.Output().FullName()))),
			cel.Variable("status.code", cel.IntType),
			cel.Variable("status.message", cel.StringType),
		)
	})
	return &Env{server: &c.server, method: method, request: request, response: response, before: before, after: after}
}

// FullMethod returns a name of the form "/shop.v1.Orders/Create".
func FullMethod(method protoreflect.MethodDescriptor) string {
	return "/" + string(method.Parent().FullName()) + "/" + string(method.Name())
}

// IsStream reports whether either side of the method is a stream.
func IsStream(method protoreflect.MethodDescriptor) bool {
	return method.IsStreamingClient() || method.IsStreamingServer()
}
