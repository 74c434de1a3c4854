// Package billing tests what an invoice rests on, with two replicas on a real Redis and a real PostgreSQL.
package billing

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
	"github.com/protoguard/protoguard/ledger"
)

func TestMain(m *testing.M) { redistest.Main(m) }

// budget is a shared, metered quota by the year, for each user.
func budget(name, limit, more string) string {
	return fmt.Sprintf(`rate_limit: {name: %q key: "user" shared: true metered: true limit: {%s calendar: CALENDAR_YEAR} %s} `, name, limit, more)
}

// A service is two replicas, and what their hooks have heard.
type service struct {
	t        *testing.T
	replicas [2]rig.Replica
	db       *sql.DB

	mu      sync.Mutex
	vars    map[string]string
	events  []interceptor.UsageEvent
	notices []int
}

func start(t *testing.T, redis redistest.Endpoint, methods rig.Methods, handle rig.Handler, opts ...interceptor.Option) *service {
	t.Helper()
	s, namespace := &service{t: t, vars: map[string]string{}}, redistest.Namespace(t)
	for _, name := range []string{"count", "start", "end"} {
		opts = append(opts, interceptor.WithVar(name, func(context.Context, proto.Message) (string, error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.vars[name] == "down" {
				return "", errors.New("the database of plans is down")
			}
			return s.vars[name], nil
		}))
	}
	opts = append(opts, interceptor.WithNamespace(namespace),
		interceptor.WithUsageHook(func(_ context.Context, e interceptor.UsageEvent) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.events = append(s.events, e)
		}),
		interceptor.WithThresholdHook(func(_ context.Context, e interceptor.ThresholdEvent) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.notices = append(s.notices, e.Percent)
		}))
	for i := range s.replicas {
		s.replicas[i] = rig.Start(t, methods, handle, append(opts, interceptor.WithRedis(redis.Client(t)))...)
	}
	return s
}

// startRecorded is start with a ledger.
func startRecorded(t *testing.T, redis redistest.Endpoint, methods rig.Methods, handle rig.Handler, opts ...interceptor.Option) *service {
	t.Helper()
	db := pgtest.Open(t, pgtest.Start(t).NewDatabase(t))
	l, err := ledger.NewPostgres(db, ledger.Options{})
	expect.NoError(t, err)
	expect.NoError(t, l.Migrate(t.Context()))
	s := start(t, redis, methods, handle, append(opts, interceptor.WithLedger(l))...)
	s.db = db
	return s
}

func (s *service) setVar(name, value string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vars[name] = value
}

// call has ann call replica i.
func (s *service) call(i int, method string, n int64) rig.Result {
	return s.replicas[i%2].Call(method, &rig.Request{N: n, Id: "gpt"}, "user", "ann")
}

func (s *service) admin() *admin.Admin { return s.replicas[0].Guard.Admin() }

func ann(rule string) admin.Target { return admin.Target{Rule: rule, Key: []string{"ann"}} }

func (s *service) usage(rule string) admin.LimitUsage {
	s.t.Helper()
	usages, err := s.admin().Usage(s.t.Context(), ann(rule))
	expect.NoError(s.t, err)
	return usages[0].Limits[0]
}

// reported sums the usage events of a rule.
func (s *service) reported(rule string) (units, overage int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, e := range s.events {
		if e.Rule == rule {
			units, overage = units+e.Units, overage+e.Overage
		}
	}
	return units, overage
}

func (s *service) announced() []int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(slices.Values(s.notices))
}

// billed sums the ledger's rows of a rule.
func (s *service) billed(rule string) (units, overage int64) {
	s.t.Helper()
	expect.NoError(s.t, s.db.QueryRowContext(s.t.Context(),
		`SELECT coalesce(sum(units), 0), coalesce(sum(overage), 0) FROM protoguard_usage WHERE rule = $1`, rule).Scan(&units, &overage))
	return units, overage
}

// wantSum fails unless the counter, the events and the ledger all have these units.
func (s *service) wantSum(rule string, units int64) {
	s.t.Helper()
	expect.NoError(s.t, expect.Retry("one sum", func(context.Context) error {
		reported, _ := s.reported(rule)
		sums := []int64{s.usage(rule).Used, reported}
		if s.db != nil {
			billed, _ := s.billed(rule)
			sums = append(sums, billed)
		}
		if slices.Min(sums) != units || slices.Max(sums) != units {
			return fmt.Errorf("%s: counted, reported and billed are %v, want %d", rule, sums, units)
		}
		return nil
	}))
}

// spending returns a handler that spends the request's number from the rules, all or none.
func spending(rules ...string) rig.Handler {
	return func(ctx context.Context, req *rig.Request) (*rig.Response, error) {
		units := map[string]int64{}
		for _, rule := range rules {
			units[rule] = req.GetN()
		}
		return &rig.Response{}, interceptor.SpendAll(ctx, units)
	}
}

// A stream is a running call that spends from the rule "tokens" when it is told to.
type stream struct {
	units   chan int64
	answers chan error
	ended   func() rig.Result
}

func newStream() *stream { return &stream{units: make(chan int64), answers: make(chan error)} }

func (st *stream) handle(ctx context.Context, req *rig.Request) (*rig.Response, error) {
	if req.GetId() != "stream" {
		return &rig.Response{}, interceptor.Spend(ctx, "tokens", req.GetN())
	}
	for units := range st.units {
		st.answers <- interceptor.Spend(ctx, "tokens", units)
	}
	return &rig.Response{}, nil
}

func (st *stream) open(s *service) {
	st.ended = s.replicas[0].Go("Chat", &rig.Request{Id: "stream"}, "user", "ann")
}

func (st *stream) spend(units int64) error {
	st.units <- units
	return <-st.answers
}

func (st *stream) close() {
	close(st.units)
	st.ended().Is(rig.OK)
}

func number(n int) string { return strconv.Itoa(n) }

func wantRefusal(t *testing.T, err error, text string) {
	t.Helper()
	if refusal, ok := errors.AsType[*interceptor.Refusal](err); !ok || !strings.Contains(refusal.Message, text) {
		t.Fatalf("got %v, want a refusal that says %q", err, text)
	}
}
