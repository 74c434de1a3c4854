//go:build unix

package soak_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const (
	meteredMethod = "StreamTokens"
	streamHeader  = "stream" // its name

	streamers, streamsPerKey = 4, 10
	// A Spend is of 1 or 2 units, so every reservation is at most the cost.
	budget, reservation = 150, 16
)

var meteredPolicy = fmt.Sprintf(`rate_limit: {name: "tokens" key: "request.phone" metered: true cost: "%d" wait: "100ms"
	limit: {count: %d, per: "1d"} on_store_error: ON_STORE_ERROR_REFUSE}`, reservation, budget)

// The kinds of event for metered streams.
const (
	opened    = "opened"
	spent     = "spent"
	abandoned = "abandoned"
	ranOut    = "ran out"
	returned  = "returned" // from its handler
	billed    = "billed"
	inDoubt   = "in doubt" // the store failed a reservation or a settlement
)

func streamName(ctx context.Context) string {
	return fmt.Sprint(os.Getpid(), "/", rig.Header(ctx, streamHeader))
}

// generate spends on N messages.
func (w *witness) generate(ctx context.Context, req *rig.Request) error {
	run := streamName(ctx)
	w.write(event{Kind: opened, Run: run, Phone: req.GetPhone()})
	defer w.write(event{Kind: returned, Run: run})
	for i := range req.GetN() {
		units := 1 + i%2
		if err := interceptor.Spend(ctx, "tokens", units); err != nil {
			if r, ok := err.(*interceptor.Refusal); ok && r.Reason == interceptor.ReasonRateLimited { //nolint:errorlint // it is bare
				w.write(event{Kind: ranOut, Run: run})
			} else {
				w.write(event{Kind: inDoubt, Run: run})
			}
			return err
		}
		w.write(event{Kind: spent, Run: run, Units: units})
		if err := rig.Send(ctx); err != nil {
			w.write(event{Kind: abandoned, Run: run})
			return err
		}
		time.Sleep(pause / 2)
	}
	return nil
}

func (w *witness) billed(ctx context.Context, e interceptor.UsageEvent) {
	if e.Rule == "tokens" {
		w.write(event{Kind: billed, Run: streamName(ctx), Units: e.Units})
	}
}

// incidents is a meter provider that writes down the incidents of metered streams.
// The log has only one a minute.
type incidents struct {
	noop.MeterProvider
	*witness
}

type incidentMeter struct {
	noop.Meter
	*witness
}

type incidentCounter struct {
	noop.Int64Counter
	*witness
}

func (p incidents) Meter(string, ...metric.MeterOption) metric.Meter {
	return incidentMeter{witness: p.witness}
}

func (m incidentMeter) Int64Counter(name string, _ ...metric.Int64CounterOption) (metric.Int64Counter, error) {
	if name == "protoguard.incidents" {
		return incidentCounter{witness: m.witness}, nil
	}
	if name == "protoguard.prefetch.returned" {
		return returnCounter{witness: m.witness}, nil
	}
	return noop.Int64Counter{}, nil
}

func (c incidentCounter) Add(ctx context.Context, _ int64, _ ...metric.AddOption) {
	if rig.Header(ctx, streamHeader) != "" {
		c.write(event{Kind: inDoubt, Run: streamName(ctx)})
	}
}

// streams is the callers of the metered method. Half of them leave early.
type streams struct {
	*fleet
	running sync.WaitGroup
	stop    func()
	serial  atomic.Int64

	mu sync.Mutex
	// unanswered counts, by key, the streams whose server may have died as it admitted them.
	unanswered map[string]int64
}

func (f *fleet) startStreams() *streams {
	s := &streams{fleet: f, unanswered: map[string]int64{}}
	ctx, cancel := context.WithCancel(f.t.Context())
	for i := range streamers {
		s.running.Go(func() {
			for dice := rand.New(rand.NewPCG(uint64(i), 1)); ctx.Err() == nil; time.Sleep(pause) {
				n, length := s.serial.Add(1), 1+dice.IntN(40)
				s.read(dice.IntN(serverCount), fmt.Sprint(n), &rig.Request{Phone: fmt.Sprint(n / streamsPerKey), N: int64(length)}, 1+dice.IntN(2*length))
			}
		})
	}
	s.stop = func() { cancel(); s.running.Wait() }
	f.t.Cleanup(s.stop)
	return s
}

func (s *streams) read(server int, name string, req *rig.Request, most int) {
	r, received := s.client(server).Stream(s.t.Context(), meteredMethod, req, most, streamHeader, name)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unanswered[req.GetPhone()] += int64(one(received == 0 && r.Outcome == "Unavailable"))
}

// occupy starts a long stream on a budget of its own, for a kill to strike.
func (s *streams) occupy(server int) {
	name := fmt.Sprint("long-", s.serial.Add(1))
	var over atomic.Bool
	s.running.Go(func() {
		s.read(server, name, &rig.Request{Phone: name, N: budget}, -1)
		over.Store(true)
	})
	expect.Await(s.t, "a long stream", func() bool {
		time.Sleep(pause)
		text, err := os.ReadFile(s.config.Ledger)
		return err != nil || over.Load() || bytes.Count(text, []byte("/"+name+`"`)) > 1 // it has spent
	})
}

// finish stops the streams, and waits for the settlements that are still on their way.
func (s *streams) finish() (b books) {
	s.stop()
	reader, err := rig.Serve(s.config.Descriptors, nil, nil, interceptor.WithRedis(s.config.Redis.Client(s.t)), interceptor.WithPartitions(s.config.Partitions))
	expect.NoError(s.t, err)
	defer reader.Guard.Close()
	defer reader.GRPC.Stop()
	err = expect.Retry("the books to balance", func(ctx context.Context) error {
		counters := map[string]int64{}
		for key := range s.unanswered {
			usage, err := reader.Guard.Admin().Usage(ctx, admin.Target{Rule: "tokens", Key: []string{key}})
			if err != nil {
				return err
			}
			counters[key] = usage[0].Limits[0].Used
		}
		if b = auditStreams(s.ledger(), counters, s.unanswered); b.wrong != (wrong{}) {
			return fmt.Errorf("%+v", b)
		}
		return nil
	})
	if err != nil {
		s.t.Error(err)
	}
	return b
}

// wrong counts what metering rules out: streams whose events differ from what they
// spent, and keys with more spent than their budget, or with a counter that is off.
type wrong struct{ Misbilled, Overspent, Undercharged, Overcharged int }

// books is what the ledger and the counters show of metered streams.
type books struct {
	wrong                               wrong
	Streams, Abandoned, Refused, Killed int
	Keys, ExactKeys                     int
	Spent, Billed, Charged              int64
}

// auditStreams compares units spent, billed and charged. They are equal whatever the store
// has done, unless a server was killed. Then a counter may lack what that had yet to report,
// and has its reservations until their lease ends.
func auditStreams(ledger []event, counters, unanswered map[string]int64) (b books) {
	type stream struct {
		key           string
		spent, billed int64
		unsettled     bool // the store failed it, so its process had more to report
		returned      bool
		complete      bool // its last event has been sent
		killed        bool
	}
	all := map[string]*stream{}
	for _, e := range ledger {
		switch s := all[e.Run]; {
		case e.Kind == opened:
			all[e.Run] = &stream{key: e.Phone}
		case e.Kind == killed:
			for run, s := range all {
				s.killed = s.killed || (!s.complete || s.unsettled) && strings.HasPrefix(run, e.Run)
			}
		case s == nil:
		case e.Kind == spent:
			s.spent += e.Units
		case e.Kind == billed:
			s.billed, s.complete = s.billed+e.Units, s.returned
		case e.Kind == returned:
			s.returned = true
		default:
			s.unsettled = s.unsettled || e.Kind == inDoubt
			b.Abandoned += one(e.Kind == abandoned)
			b.Refused += one(e.Kind == ranOut)
		}
	}
	spentOn, killedOn, unreportedOn := map[string]int64{}, map[string]int64{}, map[string]int64{}
	for _, s := range all {
		spentOn[s.key] += s.spent
		killedOn[s.key] += int64(one(s.killed))
		unreportedOn[s.key] += s.spent * int64(one(s.killed))
		b.Streams, b.Spent, b.Billed = b.Streams+1, b.Spent+s.spent, b.Billed+s.billed
		b.Killed += one(s.killed && s.spent > 0)
		b.wrong.Misbilled += one(!s.killed && s.billed != s.spent)
	}
	for key, charged := range counters {
		b.Keys, b.ExactKeys, b.Charged = b.Keys+1, b.ExactKeys+one(charged == spentOn[key]), b.Charged+charged
		b.wrong.Overspent += one(spentOn[key]-unreportedOn[key] > budget)
		b.wrong.Undercharged += one(charged < spentOn[key]-unreportedOn[key])
		b.wrong.Overcharged += one(charged > spentOn[key]+(killedOn[key]+unanswered[key])*reservation)
	}
	return b
}

func TestAuditFindsEachWrongCharge(t *testing.T) {
	stream := func(units int64, more ...event) []event {
		return append([]event{{Kind: opened, Run: "1/a", Phone: "k"}, {Kind: spent, Run: "1/a", Units: units}}, more...)
	}
	bill := func(units int64) event { return event{Kind: billed, Run: "1/a", Units: units} }
	end, kill := event{Kind: returned, Run: "1/a"}, event{Kind: killed, Run: "1/"}
	for name, tc := range map[string]struct {
		ledger  []event
		counter int64
		want    wrong
	}{
		"exact":                 {stream(5, bill(5)), 5, wrong{}},
		"not billed":            {stream(5), 5, wrong{Misbilled: 1}},
		"billed twice":          {stream(5, bill(5), bill(5)), 5, wrong{Misbilled: 1}},
		"free":                  {stream(5, bill(5)), 0, wrong{Undercharged: 1}},
		"charged its maximum":   {stream(5, end, bill(5), kill), reservation, wrong{Overcharged: 1}},
		"billed in part":        {stream(5, bill(2), end, bill(2), kill), 5, wrong{Misbilled: 1}},
		"killed between events": {stream(5, bill(2), kill), 5, wrong{}},
		"one reservation lost":  {stream(5, kill), 5 + reservation, wrong{}},
		"two reservations lost": {stream(5, kill), 2 * reservation, wrong{Overcharged: 1}},
		"off after a fault":     {stream(5, event{Kind: inDoubt, Run: "1/a"}, bill(5)), 6, wrong{Overcharged: 1}},
		"beyond the budget":     {stream(budget+1, bill(budget+1)), budget + 1, wrong{Overspent: 1}},
	} {
		expect.Equal(t, name, auditStreams(tc.ledger, map[string]int64{"k": tc.counter}, nil).wrong, tc.want)
	}
}
