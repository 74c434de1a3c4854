package proxy_test

import (
	"context"
	"fmt"
	"net/url"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

type (
	question = identityv1.IdentifyRequest
	identity = identityv1.IdentifyResponse
)

const auth = "authorization"

func TestARefusedCallerGetsNoReplayAndIsNotCounted(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Pay": `idempotency: {scope: "request.id"} rate_limit: {name: "r" limit: {count: 2 per: "1h"}}`}, "--identify", "upstream")
	req := &request{Id: "account"}
	f.Call("Pay", req, key, "k", auth, "ann").Is(rig.OK)
	f.Call("Pay", req, key, "k").Is("Unauthenticated")
	for outcome, answer := range map[string]func(*question) (*identity, error){
		"Unauthenticated": func(*question) (*identity, error) {
			return &identity{User: "ann", Refusal: &identityv1.IdentifyResponse_Refusal{}}, nil
		},
		"PermissionDenied": func(*question) (*identity, error) {
			return &identity{Refusal: &identityv1.IdentifyResponse_Refusal{Code: uint32(codes.PermissionDenied)}}, nil
		},
		"Unavailable": func(*question) (*identity, error) { return nil, status.Error(codes.Internal, "a bug") },
	} {
		f.identifyWith(answer)
		f.Call("Pay", req, key, "k", auth, "ann").Is(outcome)
	}
	f.identifyWith(nil)
	f.Call("Pay", req, key, "k", auth, "ann with a new token").Is(rig.Replayed).Says("run 1")
}

func TestAnIdentityServiceThatIsSetUpWrongly(t *testing.T) {
	t.Parallel()
	rules := image(t, rig.Methods{"Get": plenty})
	for code, advice := range map[codes.Code]string{codes.Unauthenticated: "exempt", codes.PermissionDenied: "exempt", codes.Unimplemented: "does not implement"} {
		var wrong atomic.Bool
		u := newUpstream(t, grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if wrong.Load() {
				return nil, status.Error(code, "middleware")
			}
			return next(ctx, req)
		}))
		flags := []string{"--image", rules, "--upstream", u.serve(proxytest.Listen(t)), "--identify", "upstream", "--timeout", "1m"}
		p := proxytest.Start(t, binary, flags...)
		c := rig.Dial(t, p.Addr)

		wrong.Store(true)
		contains(t, refusal(t, flags...), "--identify", advice)
		c.Call("Get", &request{}, auth, "ann").Is("Unavailable")
		contains(t, p.Log(), advice, "middleware")
		_, err := p.Get("/readyz")
		contains(t, fmt.Sprint(err), "503", advice)

		wrong.Store(false)
		p.AwaitReady()
		c.Call("Get", &request{}, auth, "ann").Is(rig.OK)
	}
}

func TestRulesReadTheUserAndVars(t *testing.T) {
	t.Parallel()
	const perUser = `rate_limit: {name: "r" key: "user" limit: {count_from: "int(vars.calls)" per: "1h"}}`
	f := start(t, rig.Methods{"Get": perUser, "Stream": perUser, "Free": ""}, "--identify", "upstream")
	f.identifyWith(func(q *question) (*identity, error) {
		expect.Equal(t, "the address", q.GetClientIp(), "127.0.0.1")
		user := q.GetHeaders()[auth]
		return &identity{User: user, Vars: map[string]map[string]string{"ann": {"calls": "2"}, "bob": {"calls": "1"}}[user]}, nil
	})
	for user, calls := range map[string]int{"ann": 2, "bob": 1} {
		for i := range calls + 1 {
			want := map[bool]string{true: rig.OK, false: rig.Limited}[i < calls]
			f.Call("Get", &request{}, auth, user).Is(want)
			r, _ := f.Stream(t.Context(), "Stream", &request{}, 9, auth, user)
			r.Is(want)
		}
	}
	f.Call("Get", &request{}, auth, "no vars").Is("RULE_EVALUATION_FAILED")
	asked := f.asked()
	f.Call("Free", &request{}).Is(rig.OK)
	expect.Equal(t, "questions about a method without rules", f.asked(), asked)
}

func TestIdentitiesAreCachedAsTheServiceSays(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"A": plenty, "B": plenty}, "--identify", "upstream")
	f.identifyWith(func(q *question) (*identity, error) {
		answer := &identity{User: q.GetHeaders()[auth]}
		if answer.GetUser() != "once" {
			answer.CacheFor, answer.CacheBy = durationpb.New(time.Hour), []string{"Authorization"}
		}
		return answer, nil
	})
	for i, c := range []struct {
		method, user string
		asked        int
	}{{"A", "ann", 1}, {"A", "ann", 1}, {"A", "bob", 2}, {"B", "ann", 3}, {"A", "ann", 3}, {"A", "once", 4}, {"A", "once", 5}} {
		f.Call(c.method, &request{}, auth, c.user, "traceparent", strconv.Itoa(i)).Is(rig.OK)
		expect.Equal(t, "the user", f.header("protoguard-user"), c.user)
		expect.Equal(t, "questions", f.asked(), c.asked)
	}
}

func TestWithoutIdentityAReplayNeedsTheSameCredentials(t *testing.T) {
	t.Parallel()
	methods, namespace := rig.Methods{"Pay": `idempotency: {scope: "request.id"}`}, redistest.Namespace(t)
	f, req := start(t, methods, onRedis(t, namespace)...), &request{Id: "account"}
	f.Call("Pay", req, key, "k", auth, "ann").Is(rig.OK)
	f.Call("Pay", req, key, "k").Is(unknown)
	f.Call("Pay", req, key, "k", auth, "bob").Is(unknown)
	f.Call("Pay", req, key, "k", auth, "ann").Is(rig.Replayed)

	// A server in Go has authenticated its caller, and so has kept no credentials.
	inGo := rig.Start(t, methods, f.Handle, interceptor.WithRedis(redistest.Shared(t, "redis").Client(t)), interceptor.WithNamespace(namespace))
	inGo.Call("Pay", req, key, "go", auth, "ann").Is(rig.OK)
	f.Call("Pay", req, key, "go").Is(unknown)
	expect.Equal(t, "runs", f.Runs(), 2)
}

func TestOnlyATrustedProxyNamesTheUser(t *testing.T) {
	t.Parallel()
	methods := rig.Methods{"Get": `rate_limit: {name: "r" key: "user" limit: {count: 1 per: "1h"}}`}
	f := start(t, methods, "--user-header", "X-User", "--trusted-proxy", "127.0.0.1")
	f.Call("Get", &request{}, "x-user", "ann").Is(rig.OK)
	f.Call("Get", &request{}, "x-user", "ann").Is(rig.Limited)
	f.Call("Get", &request{}, "x-user", "forged", "x-user", "ann").Is("InvalidArgument")
	f.Call("Get", &request{}, "x-user", "bob").Is(rig.OK)

	f = start(t, methods, "--user-header", "X-User", "--trusted-proxy", "192.0.2.0/24")
	f.Call("Get", &request{}, "x-user", "ann").Is(rig.OK)
	expect.Equal(t, "what the upstream learns", f.header("x-user")+f.header("protoguard-user"), "")
	f.Call("Get", &request{}, "x-user", "bob").Is(rig.Limited)
}

func TestTheUpstreamGetsWhatAHandlerWould(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Free": "", "Get": plenty, "Pay": `idempotency: {key: "request.id" rerun_abandoned: true}
		lock: {name: "all" key: "request.n"} lock: {name: "account" for_each: "request.list"}
		rate_limit: {name: "r" limit: {count: 9 per: "1d"} limit: {count: 5 per: "1h"}}`}, "--identify", "upstream")
	own := []string{"protoguard-user", "protoguard-idempotency-key", "protoguard-idempotency-attempt", "protoguard-lock-tokens", "protoguard-remaining", "protoguard_user"}
	forged := []string{auth, "ann b+c"}
	for _, name := range own {
		forged = append(forged, name, "forged")
	}
	var last int64
	for attempt := 1; attempt <= 2; attempt++ {
		f.Call("Pay", &request{Id: "clé 1", List: []string{"a&b", "c"}, N: int64(codes.Unavailable)}, forged...).Is("Unavailable")
		expect.Equal(t, "the user", f.header("protoguard-user"), "ann%20b%2Bc")
		expect.Equal(t, "the key", f.header("protoguard-idempotency-key"), "cl%C3%A9%201")
		expect.Equal(t, "the attempt", f.header("protoguard-idempotency-attempt"), strconv.Itoa(attempt))
		expect.Equal(t, "the quota", f.header("protoguard-remaining"), "r="+strconv.Itoa(5-attempt))
		tokens, err := url.ParseQuery(f.header("protoguard-lock-tokens"))
		expect.NoError(t, err)
		expect.Equal(t, "the locks", len(tokens) == 3 && tokens.Has("all") && tokens.Has("account/c"), true)
		token, _ := strconv.ParseInt(tokens.Get("account/a&b"), 10, 64)
		expect.Equal(t, "the token has risen", token > last, true)
		last = token
	}
	f.Call("Get", &request{}, forged...).Is(rig.OK)
	expect.Equal(t, "headers that do not apply", f.header(own[1])+f.header(own[2])+f.header(own[3]), "")
	f.Call("Free", &request{}, forged...).Is(rig.OK)
	for _, name := range own {
		expect.Equal(t, name+" without rules", f.header(name), "")
	}
}

func TestStateIsSharedWithServersInGo(t *testing.T) {
	t.Parallel()
	methods, namespace := rig.Methods{
		"Get":  `rate_limit: {name: "r" key: ["user", "request.list"] limit: {count: 2 per: "1h"}}`,
		"Pay":  `idempotency: {}`,
		"Edit": `lock: {name: "l" key: "request.id" wait: "0s"}`,
	}, redistest.Namespace(t)
	f := start(t, methods, append(onRedis(t, namespace), "--identify", "upstream")...)
	inGo := rig.Start(t, methods, f.Handle, interceptor.WithRedis(redistest.Shared(t, "redis").Client(t)), interceptor.WithNamespace(namespace))
	req, ann := &request{Id: "1", List: []string{"a", "b"}}, []string{auth, "ann", "user", "ann"}
	for i, pair := range [][2]*rig.Client{{f.Client, inGo.Client}, {inGo.Client, f.Client}} {
		pair[0].Call("Get", req, ann...).Is(rig.OK)
		keyed := append([]string{key, strconv.Itoa(i)}, ann...)
		first := pair[0].Call("Pay", req, keyed...).Is(rig.OK)
		pair[1].Call("Pay", req, keyed...).Is(rig.Replayed).Says(first.Text)

		runs := f.Runs()
		holder := pair[0].Go("Edit", req, append([]string{"hold", "1"}, ann...)...)
		f.AwaitRuns(t, runs+1)
		pair[1].Call("Edit", req, ann...).Is(rig.Busy)
		f.Release(t)
		holder().Is(rig.OK)
	}
	f.Call("Get", req, ann...).Is(rig.Limited)
}
