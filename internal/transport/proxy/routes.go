package proxy

import (
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/policy"
	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

// A route is a method that has rules.
type route struct {
	*policy.Plan
	method *engine.Method
	unary  bool
	// These say which messages the rules read. No other is decoded.
	readsFirst, readsEach, readsResponses bool
}

// routes tells which rules a path has. Servers differ in how they read a path: some ignore
// its case, decode it or clean it. So a path passes only if no server can take it for another.
type routes struct {
	// exact has every known method of the services with rules. Those without rules are nil.
	exact map[string]*route
	// folded has the paths of the methods with rules, in lower case.
	folded map[string]bool
	// closed has the services, in lower case, whose unknown methods may not be called.
	closed map[string]string
}

func newRoutes(e *engine.Engine) *routes {
	all := &routes{exact: map[string]*route{}, folded: map[string]bool{}, closed: map[string]string{}}
	for _, plan := range e.Rules.Plans() {
		service := plan.Method.Parent().(protoreflect.ServiceDescriptor)
		if _, seen := all.exact[plan.FullMethod]; !seen {
			for i := range service.Methods().Len() {
				all.exact["/"+string(service.FullName())+"/"+string(service.Methods().Get(i).Name())] = nil
			}
		}
		all.exact[plan.FullMethod], all.folded[strings.ToLower(plan.FullMethod)] = newRoute(e.Method(plan.FullMethod)), true
		if plan.Inherits { // a method that is newer than the rules would miss those of its service
			all.closed[strings.ToLower(string(service.FullName()))] = "the proxy's rules for this service do not know this method"
		}
	}
	delete(all.exact, identityv1.IdentityService_Identify_FullMethodName)
	all.closed[strings.ToLower(identityv1.IdentityService_ServiceDesc.ServiceName)] = "this service is not for callers"
	return all
}

func newRoute(m *engine.Method) *route {
	r := &route{Plan: m.Plan, method: m, unary: !m.Method.IsStreamingClient() && !m.Method.IsStreamingServer()}
	r.readsEach = slices.ContainsFunc(m.RateLimits, func(l *policy.RateLimit) bool { return l.EachMessage && l.Reads.Request })
	r.readsFirst = r.readsEach || m.Reads.Request || m.Idempotency != nil
	r.readsResponses = m.Reads.Response || m.Idempotency != nil
	return r
}

// find returns nil for a method without rules.
func (all *routes) find(path string) (*route, error) {
	if r, known := all.exact[path]; known {
		return r, nil
	}
	rest, rooted := strings.CutPrefix(path, "/")
	service, method, _ := strings.Cut(rest, "/")
	if !rooted || !protoreflect.FullName(service).IsValid() || !protoreflect.Name(method).IsValid() {
		return nil, status.Error(codes.Unimplemented, "the path is not of the form /package.Service/Method")
	}
	if all.folded[strings.ToLower(path)] {
		return nil, status.Error(codes.Unimplemented, "the method's name is in the wrong case")
	}
	if why, closed := all.closed[strings.ToLower(service)]; closed {
		return nil, status.Error(codes.Unimplemented, why)
	}
	return nil, nil
}

// locksEach reports whether the lock of that name has for_each.
func (r *route) locksEach(name string) bool {
	return slices.ContainsFunc(r.Locks, func(l *policy.Lock) bool { return l.Name == name && l.ForEach })
}
