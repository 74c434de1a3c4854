package policy

import (
	"maps"
	"slices"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/ext"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
)

// baseEnv declares all that is the same for every method.
var baseEnv = sync.OnceValues(func() (*cel.Env, error) {
	extended, err := cel.NewEnv(ext.Strings(), ext.Lists(ext.ListsMaxRangeSize(maxRange)), ext.Sets())
	if err != nil {
		return nil, err
	}
	options := []cel.EnvOption{
		// The extensions come without their cost models, which CEL would rebuild for
		// each method. meteredFunctions does that job.
		cel.FunctionDecls(slices.Collect(maps.Values(extended.Functions()))...),
		cel.Macros(extended.Macros()...),
		cel.ASTValidators(extended.Validators()...),
		cel.CrossTypeNumericComparisons(true),
		cel.ASTValidators(cel.ValidateRegexLiterals(), cel.ValidateDurationLiterals(), cel.ValidateTimestampLiterals()),
		cel.Variable("client_ip", cel.StringType),
		cel.Variable("user", cel.StringType),
		cel.Variable("metadata", cel.MapType(cel.StringType, cel.StringType)),
		cel.Variable("vars", cel.MapType(cel.StringType, cel.StringType)),
	}
	for name, number := range code.Code_value {
		options = append(options, cel.Constant(name, cel.IntType, types.Int(number)))
	}
	return cel.NewEnv(options...)
})

// environment is what one method's expressions are checked against.
type environment struct {
	// headers collects [Plan.Headers].
	headers []string

	method            protoreflect.MethodDescriptor
	request, response protoreflect.Message
	// Only after knows the outcome, so reading it too early does not compile.
	before, after func() (*cel.Env, error)
}

func newEnvironment(method protoreflect.MethodDescriptor, shared func() (*registry, error)) *environment {
	request, response := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	before := sync.OnceValues(func() (*cel.Env, error) {
		base, err := baseEnv()
		if err != nil {
			return nil, err
		}
		all, err := shared()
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
			cel.Constant("method", cel.StringType, types.String(fullMethod(method))),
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
	return &environment{method: method, request: request, response: response, before: before, after: after}
}

func fullMethod(method protoreflect.MethodDescriptor) string {
	return "/" + string(method.Parent().FullName()) + "/" + string(method.Name())
}

func isStream(method protoreflect.MethodDescriptor) bool {
	return method.IsStreamingClient() || method.IsStreamingServer()
}
