// Package idempotencytest checks that an [idempotency.Store] keeps its contract.
package idempotencytest

import (
	"bytes"
	"crypto/rand"
	"testing"
	"time"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/testing/conformance"
)

// brief is a lease or TTL that a test waits out. Nothing has to happen within it.
const brief = 30 * time.Millisecond

// TestStore runs the conformance suite as subtests of t. newStore is called once
// for each. It may return the same store each time, since all keys are random.
// The store must run on real time, and should have a generous timeout. For an
// [idempotency.TxStore], the tests of leases give way to those of transactions.
func TestStore(t *testing.T, newStore func(t *testing.T) idempotency.Store) {
	t.Helper()
	run := func(name string, test func(*suite)) {
		t.Run(name, func(t *testing.T) { test(&suite{conformance.T{T: t}, newStore(t)}) })
	}
	run("FirstClaimWins", (*suite).firstClaimWins)
	run("OneOfManyWins", (*suite).oneOfManyWins)
	run("ResultsComeBackExactly", (*suite).resultsComeBackExactly)
	run("DroppedResultKeepsTheKey", (*suite).droppedResultKeepsTheKey)
	run("ReleaseFreesTheKeyOnce", (*suite).releaseFreesTheKeyOnce)
	run("FinishedRecordIsFinal", (*suite).finishedRecordIsFinal)
	run("FingerprintVersionIsKeptOrZero", (*suite).fingerprintVersionIsKeptOrZero)
	run("RecordsExpire", (*suite).recordsExpire)
	run("DeleteSparesRunningCalls", (*suite).deleteSparesRunningCalls)
	run("WatchersAreWoken", (*suite).watchersAreWoken)
	run("DuplicatesShareOneRun", (*suite).duplicatesShareOneRun)

	if _, ok := newStore(t).(idempotency.TxStore); ok {
		run("AbandonRollsBack", (*suite).abandonRollsBack)
		return
	}
	run("LapsedLeaseIsAbandoned", (*suite).lapsedLeaseIsAbandoned)
	run("RenewalExtendsLeaseAndRecord", (*suite).renewalExtends)
	run("RecordOutlastsARenewedLease", (*suite).recordOutlastsARenewedLease)
	run("ConcurrentClaimsKeepTheirOwnLeases", (*suite).concurrentClaimsKeepTheirOwnLeases)
	run("RenewalNeverRevivesAnEndedClaim", (*suite).renewalNeverRevives)
	run("TakeoverNeedsConsentAndFingerprint", (*suite).takeover)
	run("ReleasedRerunStaysAbandoned", (*suite).releasedRerunStaysAbandoned)
	run("LateFinisherNeverOverwrites", (*suite).lateFinisherNeverOverwrites)
	run("LateFinisherFillsIn", (*suite).lateFinisherFillsIn)
	run("AbandonedRecordsExpire", (*suite).abandonedRecordsExpire)
}

type suite struct {
	conformance.T
	store idempotency.Store
}

// ticket bids for a new key.
func (s *suite) ticket() idempotency.Ticket {
	t := idempotency.Ticket{
		ID:          idempotency.ID{Name: "/shop.v1.Shop/Pay {a}:'\x00\xff", Hash: random()},
		Fingerprint: random(),
		TTL:         time.Hour, Lease: time.Hour, Timeout: time.Hour,
	}
	return rival(t)
}

// rival is another call's bid with the same request.
func rival(t idempotency.Ticket) idempotency.Ticket {
	t.Token, t.Lease, t.TTL = random(), time.Hour, time.Hour
	return t
}

func rerun(t idempotency.Ticket) idempotency.Ticket {
	t.RerunAbandoned = true
	return rival(t)
}

func random() (b [16]byte) {
	_, _ = rand.Read(b[:]) // never fails
	return b
}

func completed(attempt int, result string) idempotency.Ending {
	return idempotency.Ending{State: idempotency.Completed, Attempt: attempt, Result: []byte(result)}
}

var (
	released  = idempotency.Ending{State: idempotency.Absent}
	abandoned = idempotency.Ending{State: idempotency.Abandoned}
)

func (s *suite) granted(t idempotency.Ticket, attempt int) {
	s.Helper()
	record, granted, err := s.store.Claim(s.Context(), t)
	s.Must(err)
	if granted {
		s.rollBackAtEnd(t)
	}
	if !granted || record.State != idempotency.Running || record.Attempt != attempt {
		s.Fatalf("Claim = %v, attempt %d, granted %t; want attempt %d granted", record.State, record.Attempt, granted, attempt)
	}
}

func (s *suite) rollBackAtEnd(t idempotency.Ticket) {
	if txs, ok := s.store.(idempotency.TxStore); ok {
		tx := txs.Tx(t)
		s.Cleanup(func() { _ = tx.Rollback() })
	}
}

func (s *suite) refused(t idempotency.Ticket, want idempotency.State) idempotency.Record {
	s.Helper()
	record, granted, err := s.store.Claim(s.Context(), t)
	s.Must(err)
	if granted || record.State != want {
		s.Fatalf("Claim = %v, granted %t; want it refused as %v", record.State, granted, want)
	}
	return record
}

func (s *suite) finish(t idempotency.Ticket, end idempotency.Ending, want bool) {
	s.Helper()
	applied, err := s.store.Finish(s.Context(), t, end)
	s.answered("Finish("+end.State.String()+")", applied, err, want)
}

// repeat is a Finish that was sent twice, whose answer does not matter.
func (s *suite) repeat(t idempotency.Ticket, end idempotency.Ending) {
	s.Helper()
	_, err := s.store.Finish(s.Context(), t, end)
	s.Must(err)
}

func (s *suite) renew(t idempotency.Ticket, want bool) {
	s.Helper()
	held, err := s.store.Renew(s.Context(), t)
	s.answered("Renew", held, err, want)
}

func (s *suite) delete(t idempotency.Ticket, want bool) {
	s.Helper()
	free, err := s.store.Delete(s.Context(), t.ID)
	s.answered("Delete", free, err, want)
}

func (s *suite) answered(method string, got bool, err error, want bool) {
	s.Helper()
	if err != nil || got != want {
		s.Fatalf("%s = %t, %v; want %t", method, got, err, want)
	}
}

func (s *suite) get(t idempotency.Ticket) idempotency.Record {
	s.Helper()
	record, err := s.store.Get(s.Context(), t.ID)
	s.Must(err)
	return record
}

// holds checks what both Get and a duplicate see.
func (s *suite) holds(t idempotency.Ticket, attempt int, result string) {
	s.Helper()
	for _, r := range []idempotency.Record{s.get(t), s.refused(rerun(t), idempotency.Completed)} {
		if r.State != idempotency.Completed || r.Attempt != attempt || r.Fingerprint != t.Fingerprint || !bytes.Equal(r.Result, []byte(result)) {
			s.Fatalf("record is %v, attempt %d, fingerprint %x, result %.40q; want completed, %d, %x, %.40q",
				r.State, r.Attempt, r.Fingerprint, r.Result, attempt, t.Fingerprint, result)
		}
		clear(r.Result) // must be the caller's own copy
	}
}

func (s *suite) await(t idempotency.Ticket, want idempotency.State) {
	s.Helper()
	s.Await("the record to be "+want.String(), func() bool { return s.get(t).State == want })
}

// lapsed returns a ticket whose lease has run out.
func (s *suite) lapsed() idempotency.Ticket {
	s.Helper()
	t := s.ticket()
	t.Lease = brief
	s.granted(t, 1)
	s.await(t, idempotency.Abandoned)
	return t
}
