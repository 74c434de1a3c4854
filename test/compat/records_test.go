package compat_test

import (
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/pgtest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

const (
	unknown = "IDEMPOTENCY_OUTCOME_UNKNOWN"
	reused  = "IDEMPOTENCY_KEY_REUSED"
	header  = "idempotency-key"
	inSQL   = `store: "sql"`
)

func idempotent(store string) rig.Methods {
	rest := ` lease: "1h" timeout: "1h" wait: "0s" ` + store + `}`
	return rig.Methods{
		"Pay":   `idempotency: {key: "request.id"` + rest,
		"Rerun": `idempotency: {key: "request.id" rerun_abandoned: true` + rest,
		// Its key is the default, a header.
		"Narrow": `idempotency: {scope: "client_ip" fingerprint: ["request.phone", "request.list"]` + rest,
	}
}

func payment(id string) *rig.Request {
	return &rig.Request{Id: id, Phone: "+1 ☎", List: []string{"x", ""}}
}

func writeRecords(c *capture) {
	d := c.start("records", idempotent(""), 0)
	for _, d := range []*driver{d, c.start("records", idempotent(inSQL), 0)} {
		d.Call("Pay", payment("done")).Is(rig.OK)
		d.Call("Pay", payment("hers"), "user", "ann").Is(rig.OK)
		d.Call("Pay", payment("large"), "end", "large").Is(rig.OK)
		d.Call("Narrow", payment(""), header, "done").Is(rig.OK)
	}
	d.Call("Pay", payment("failed"), "end", "error").Is("NotFound")
	d.Call("Pay", payment("abandoned"), "end", "panic").Is("Internal")
	d.Call("Rerun", payment("abandoned"), "end", "panic").Is("Internal")
	d.Call("Narrow", payment(""), header, "abandoned", "end", "panic").Is("Internal")
	d.hold("Pay", payment("running"))
}

// reusedUnderNarrow is the answer to a key that is reused where a rule has a fingerprint.
// The first release did not record which fingerprint, so the rule may have changed.
func (u *upgrade) reusedUnderNarrow() string {
	if u.release.has(second) {
		return reused
	}
	return unknown
}

// checkAnswers reads what both stores hold.
func checkAnswers(t *testing.T, u *upgrade, r rig.Replica) {
	t.Helper()
	response, _ := replay(t, r, "done")
	expect.Equal(t, "the response", response.GetText(), "release 1")
	r.Call("Pay", &rig.Request{Id: "done"}).Is(reused)
	r.Call("Pay", payment("hers"), "user", "ann").Is(rig.Replayed).Says("release 1")
	r.Call("Pay", payment("hers"), "user", "bob").Is(rig.OK)
	r.Call("Pay", payment("large")).Is("IDEMPOTENCY_RESULT_NOT_STORED")
	r.Call("Narrow", payment("another id"), header, "done").Is(rig.Replayed).Says("release 1")
	r.Call("Narrow", &rig.Request{}, header, "done").Is(u.reusedUnderNarrow())

	expect.NoError(t, r.Guard.Admin().DeleteRecord(t.Context(), admin.RecordKey{Method: "Pay", Key: []string{"done"}}))
	r.Call("Pay", payment("done")).Is(rig.OK)
	r.Call("Pay", payment("done")).Is(rig.Replayed)
}

// replay checks the metadata of a stored answer, and returns the rest.
func replay(t *testing.T, r rig.Replica, id string) (*rig.Response, *status.Status) {
	t.Helper()
	var response rig.Response
	var header, trailer metadata.MD
	err := r.Conn.Invoke(t.Context(), rig.FullMethod("Pay"), payment(id), &response, grpc.Header(&header), grpc.Trailer(&trailer))
	expect.Equal(t, "the header", header["served-by"], []string{"release"})
	expect.Equal(t, "the trailer", trailer["receipt-bin"], []string{"\x00\xff", "release"})
	return &response, status.Convert(err)
}

func TestRecordsInRedis(t *testing.T) {
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		r := u.start("records", idempotent(""))
		ops, ctx := r.Guard.Admin(), t.Context()
		key := func(method, id string) admin.RecordKey { return admin.RecordKey{Method: method, Key: []string{id}} }
		checkAnswers(t, u, r)

		_, failure := replay(t, r, "failed")
		expect.Equal(t, "the code", failure.Code(), codes.NotFound)
		expect.Equal(t, "the message", failure.Message(), "release")
		expect.Equal(t, "the detail", failure.Details()[0].(*errdetails.ResourceInfo).GetOwner(), "release")

		r.Call("Pay", payment("abandoned")).Is(unknown)
		r.Call("Narrow", &rig.Request{}, header, "abandoned").Is(u.reusedUnderNarrow()) // it has no answer that could tell
		expect.NoError(t, ops.ResolveRecord(ctx, key("Pay", "abandoned"), admin.Answer{Status: status.New(codes.AlreadyExists, "resolved")}))
		expect.Equal(t, "the resolved answer", r.Call("Pay", payment("abandoned")).Is(rig.Replayed).Code, codes.AlreadyExists)

		r.Call("Rerun", payment("abandoned")).Is(rig.OK)
		rerun, err := ops.Record(ctx, key("Rerun", "abandoned"))
		expect.NoError(t, err)
		expect.Equal(t, "the attempt", rerun.Attempt, 2)

		r.Call("Pay", payment("running")).Is("IDEMPOTENCY_IN_PROGRESS")
		running, err := ops.Record(ctx, key("Pay", "running"))
		expect.NoError(t, err)
		expectAbout(t, "the lease", running.LeaseLeft, time.Hour)
		u.later.Store(int64(time.Hour))
		r.Call("Pay", payment("running")).Is(unknown)
	})
}

func TestRecordsInPostgres(t *testing.T) {
	postgres := pgtest.Start(t)
	eachRelease(t, first, func(t *testing.T, u *upgrade) {
		db := pgtest.Open(t, postgres.NewDatabase(t))
		exec := func(statement string, args ...any) {
			_, err := db.ExecContext(t.Context(), statement, args...)
			expect.NoError(t, err)
		}
		exec(u.Postgres.Schema)
		exec(`INSERT INTO protoguard_idempotency SELECT * FROM json_populate_recordset(NULL::protoguard_idempotency, $1::text::json)`, string(u.Postgres.Rows))
		exec(`UPDATE protoguard_idempotency SET expires_at = expires_at + (now() - $1::timestamptz)`, u.Postgres.Time)

		table, err := idempotency.NewPostgresStore(db, idempotency.PostgresOptions{Timeout: expect.Timeout})
		expect.NoError(t, err)
		defer table.Close()
		expect.NoError(t, table.Migrate(t.Context()))
		checkAnswers(t, u, u.start("records", idempotent(inSQL), interceptor.WithIdempotencyStore("sql", table)))
	})
}
