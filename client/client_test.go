package client_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/protoguard/protoguard/client"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

const (
	pay      = "/test.v1.Bank/Pay"
	pushback = "grpc-retry-pushback-ms"
)

// bank compiles the service. Each argument is the text of a level's options.
func bank(t *testing.T, file, service, method string) *protoregistry.Files {
	return prototest.File(t, file+`
		message Request { string request_id = 1; string order_id = 2; optional int64 number = 3; Request inner = 4;
			oneof choice { string idempotency_key = 5; string other = 6; } }
		service Bank { `+service+` rpc Pay(Request) returns (Request) { `+method+` } }`)
}

func option(level, policy string) string {
	return "option (protoguard.v1." + level + ") = {" + policy + "};"
}
func rule(fields string) string { return option("method", "idempotency {"+fields+"}") }

// An answer is how the scripted server fails one attempt.
type answer struct {
	err     error
	trailer metadata.MD
}

var cut = answer{err: status.Error(codes.Unavailable, "connection reset")}

func refusal(method, reason string, wait time.Duration, trailer ...string) answer {
	st, _ := status.New(codes.ResourceExhausted, reason).WithDetails(
		&errdetails.ErrorInfo{Domain: "protoguard", Reason: reason, Metadata: map[string]string{"method": method}},
		&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)})
	return answer{st.Err(), metadata.Pairs(trailer...)}
}

func limited(wait time.Duration) answer {
	return refusal(pay, "RATE_LIMITED", wait, pushback, fmt.Sprint(wait.Milliseconds()))
}

type attempt struct {
	at  time.Duration
	md  metadata.MD
	req *dynamicpb.Message
}

// A script is one call on a fake clock, to a server that succeeds after its answers.
type script struct {
	files            *protoregistry.Files
	request          string
	header           []string
	deadline, cancel time.Duration
	options          []client.Option
	answers          []answer
}

func (s script) run(t *testing.T) (attempts []attempt, took time.Duration, err error) {
	req := prototest.Message(t, s.files, "test.v1.Request", s.request)
	original := proto.Clone(req)
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(t.Context(), s.header...))
		defer cancel()
		if s.cancel > 0 {
			time.AfterFunc(s.cancel, cancel)
		}
		if s.deadline > 0 {
			var stop func()
			ctx, stop = context.WithTimeout(ctx, s.deadline)
			defer stop()
		}
		start := time.Now()
		invoke := func(ctx context.Context, _ string, req, _ any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
			md, _ := metadata.FromOutgoingContext(ctx)
			if attempts = append(attempts, attempt{time.Since(start), md, req.(*dynamicpb.Message)}); len(attempts) > len(s.answers) {
				return nil
			}
			next := s.answers[len(attempts)-1]
			*opts[0].(grpc.TrailerCallOption).TrailerAddr = next.trailer
			return next.err
		}
		err = client.UnaryClientInterceptor(append(s.options, client.WithFiles(s.files))...)(ctx, pay, req, nil, nil, invoke)
		took = time.Since(start)
	})
	if !proto.Equal(req, original) {
		t.Errorf("the caller's request became %v", req)
	}
	return attempts, took, err
}

func TestACutCallIsRepeatedOnlyWhereTheDescriptorProvesItSafe(t *testing.T) {
	const plain = "idempotency {}"
	base := func(policy string) string { return "service Base {" + option("service", policy) + "}" }
	extends := option("service", `extends: "test.v1.Base"`)
	for name, c := range map[string]struct {
		file, service, method, request string
		header                         []string
		safe                           bool
	}{
		"no rule":         {},
		"only a key":      {header: []string{"idempotency-key", "k"}},
		"idempotent":      {method: "option idempotency_level = IDEMPOTENT;", safe: true},
		"no side effects": {method: "option idempotency_level = NO_SIDE_EFFECTS;", safe: true},
		"rule":            {method: rule(""), safe: true},
		"when":            {method: rule(`when: "request.number > 1"`)},
		"allowlist":       {method: rule(`allow {key: "user" values: "root"}`)},
		"short ttl":       {method: rule(`ttl: "150ms"`)},
		"long ttl":        {method: rule(`ttl: " 1D "`), safe: true},
		"memory store":    {method: rule(`store: "memory"`)},
		"file's store":    {file: option("file", `store: "memory"`), method: rule("")},
		"nearer store":    {file: option("file", `store: "memory"`), method: rule(`store: "sql"`), safe: true},

		"from the file":          {file: option("file", plain), safe: true},
		"from the service":       {service: option("service", plain), safe: true},
		"from a base":            {file: base(plain), service: extends, safe: true},
		"disabled base":          {file: base(plain + " disabled: true"), service: extends, safe: true},
		"base drops it":          {file: option("file", plain) + base(`disable_rules: "idempotency"`), service: extends},
		"unlinked base":          {file: option("file", plain), service: extends},
		"cycle":                  {file: option("file", plain) + base(`extends: "test.v1.Bank"`), service: extends},
		"replaced":               {service: option("service", plain), method: rule(`when: "false"`)},
		"dropped":                {service: option("service", plain), method: option("method", `disable_rules: "idempotency"`)},
		"method disabled":        {method: option("method", plain+" disabled: true")},
		"service disabled":       {service: option("service", "disabled: true"), method: rule("")},
		"file disabled":          {file: option("file", "disabled: true"), method: rule("")},
		"filled field":           {method: rule(`key: "request.request_id"`), safe: true},
		"occupied oneof":         {method: rule(`key: "request.idempotency_key"`), request: `other: "x"`},
		"natural key":            {method: rule(`key: "request.order_id"`), request: `order_id: "7"`, safe: true},
		"empty natural key":      {method: rule(`key: "request.order_id"`)},
		"explicit zero":          {method: rule(`key: "request.number"`), request: "number: 0"},
		"nested key":             {method: rule(`key: "request.inner.number"`), request: "inner {number: 4}", safe: true},
		"whole request":          {method: rule(`key: "request"`), request: "number: 1", safe: true},
		"empty request":          {method: rule(`key: "request"`), request: "inner {}"},
		"only the user":          {method: rule(`key: "user"`)},
		"user and key":           {method: rule(`key: ["user", "metadata['Idempotency-Key']"]`), safe: true},
		"other header":           {method: rule(`key: "metadata['order']"`), header: []string{"order", "7"}, safe: true},
		"missing header":         {method: rule(`key: ["request.request_id", "metadata['trace']"]`)},
		"computed key":           {method: rule(`key: ["request.request_id", "vars.day"]`)},
		"scope by address":       {method: rule(`scope: "client_ip"`)},
		"constant scope":         {method: rule(`scope: "''"`), safe: true},
		"scope between literals": {method: rule(`scope: "'a' + client_ip + 'b'"`)},
		"scope by field":         {method: rule(`scope: "request.order_id"`), safe: true},
	} {
		t.Run(name, func(t *testing.T) {
			s := script{files: bank(t, c.file, c.service, c.method), request: c.request, header: c.header, answers: []answer{cut}}
			if attempts, _, err := s.run(t); (len(attempts) == 2) != c.safe || (err == nil) != c.safe {
				t.Errorf("%d attempts, %v; safe is %t", len(attempts), err, c.safe)
			}
		})
	}
}

func TestWhichAnswersAreRetried(t *testing.T) {
	bare, keyed := bank(t, "", "", ""), bank(t, "", "", rule(""))
	replay := limited(time.Second)
	replay.trailer.Set("idempotency-replayed", "true")
	for name, c := range map[string]struct {
		answer      answer
		bare, keyed bool
	}{
		"own refusal":              {limited(time.Second), true, true},
		"passed on":                {refusal("/other.Service/Call", "RATE_LIMITED", time.Second), false, true},
		"passed on with trailers":  {refusal("/other.Service/Call", "RATE_LIMITED", time.Second, pushback, "1000"), false, true},
		"passed on, the same name": {refusal(pay, "RATE_LIMITED", time.Second), false, true},
		"told to stop":             {answer: refusal(pay, "BANNED", time.Second, pushback, "-1")},
		"two pushbacks":            {answer: refusal(pay, "BANNED", time.Second, pushback, "1", pushback, "1")},
		"stored refusal":           {answer: replay},
		"stored UNAVAILABLE":       {answer: answer{cut.err, metadata.Pairs("idempotency-replayed", "true")}},
		"the handler's error":      {answer: answer{err: status.Error(codes.Internal, "broken")}},
		"not a status":             {answer: answer{err: errors.New("broken")}},
	} {
		for files, want := range map[*protoregistry.Files]bool{bare: c.bare, keyed: c.keyed} {
			attempts, _, err := script{files: files, answers: []answer{c.answer}}.run(t)
			if (len(attempts) == 2) != want || !want && !errors.Is(err, c.answer.err) {
				t.Errorf("%s, keyed %t: %d attempts, %v", name, files == keyed, len(attempts), err)
			}
		}
	}
}

func TestOneKeyForAllAttempts(t *testing.T) {
	header := func(a attempt) string { return strings.Join(a.md.Get("idempotency-key"), ",") }
	field := func(a attempt) string { return a.req.Get(a.req.Descriptor().Fields().ByName("request_id")).String() }
	inHeader, inField := bank(t, "", "", rule("")), bank(t, "", "", rule(`key: "request.request_id"`))
	mine, made := []string{"Idempotency-Key", "mine"}, map[string]bool{}
	for name, c := range map[string]struct {
		script
		read func(attempt) string
		want string // empty for a new key
	}{
		"new header":      {script{files: inHeader}, header, ""},
		"blank header":    {script{files: inHeader, header: []string{"idempotency-key", " "}}, header, ""},
		"caller's header": {script{files: inHeader, header: mine}, header, "mine"},
		"new field":       {script{files: inField}, field, ""},
		"caller's field":  {script{files: inField, request: `request_id: "own"`, header: mine}, field, "own"},
		"header to field": {script{files: inField, header: mine}, field, "mine"},
	} {
		c.answers = []answer{cut, limited(time.Second)}
		attempts, _, err := c.run(t)
		key := c.read(attempts[0])
		if err != nil || len(attempts) != 3 || c.read(attempts[1]) != key || c.read(attempts[2]) != key {
			t.Errorf("%s: %v after %v", name, err, attempts)
		}
		if c.want != "" && key != c.want || c.want == "" && (len(key) != 36 || made[key]) {
			t.Errorf("%s: the key is %q", name, key)
		}
		made[key] = true
	}
}

func TestJitterOnlyAddsAndRespectsTheDeadline(t *testing.T) {
	files := bank(t, "", "", "")
	for deadline, latest := range map[time.Duration]time.Duration{0: 1200 * time.Millisecond, 1010 * time.Millisecond: 1005 * time.Millisecond} {
		waits := map[time.Duration]bool{}
		for range 50 {
			_, took, err := script{files: files, deadline: deadline, answers: []answer{limited(time.Second)}}.run(t)
			if waits[took] = true; err != nil || took < time.Second || took > latest {
				t.Fatalf("deadline %v: waited %v, %v", deadline, took, err)
			}
		}
		if len(waits) < 25 {
			t.Errorf("deadline %v: only %d different waits", deadline, len(waits))
		}
	}
}

func TestGivingUp(t *testing.T) {
	files, second := bank(t, "", "", rule("")), limited(time.Second)
	running := refusal(pay, "IDEMPOTENCY_IN_PROGRESS", time.Hour, pushback, "-1")
	for name, c := range map[string]struct {
		script
		attempts int
		atMost   time.Duration
		code     codes.Code
	}{
		"past the deadline": {script{deadline: time.Second, answers: []answer{second}}, 1, 0, codes.ResourceExhausted},
		"no deadline":       {script{answers: []answer{limited(time.Hour)}}, 1, 0, codes.ResourceExhausted},
		"a long deadline":   {script{deadline: 2 * time.Hour, answers: []answer{limited(time.Hour)}}, 2, 2 * time.Hour, codes.OK},
		"cancelled":         {script{cancel: time.Millisecond, answers: []answer{second}}, 1, time.Millisecond, codes.Canceled},
		"default attempts":  {script{answers: slices.Repeat([]answer{cut}, 9)}, 5, 1800 * time.Millisecond, codes.Unavailable},
		"no attempts":       {script{options: []client.Option{client.WithMaxAttempts(0)}, answers: []answer{cut}}, 1, 0, codes.Unavailable},
		// The first attempt may have run, which "rate limited" would deny.
		"refused after a cut": {script{answers: []answer{cut, limited(time.Hour)}}, 2, time.Second, codes.Unavailable},
		"running after a cut": {script{answers: []answer{cut, running}}, 2, time.Second, codes.ResourceExhausted},
		"record would expire": {script{deadline: 48 * time.Hour, answers: []answer{cut, limited(24 * time.Hour)}}, 2, time.Second, codes.Unavailable},
	} {
		c.files = files
		if attempts, took, err := c.run(t); len(attempts) != c.attempts || took > c.atMost || status.Code(err) != c.code {
			t.Errorf("%s: %d attempts in %v, %v", name, len(attempts), took, err)
		}
	}
}

func TestLinksNeitherCELNorRedis(t *testing.T) {
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	for dep := range strings.Lines(string(deps)) {
		if strings.Contains(dep, "cel-go") || strings.Contains(dep, "redis") {
			t.Errorf("links %s", dep)
		}
	}
}
