package idempotencytest

import (
	"time"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/testing/conformance"
)

func (s *suite) lapsedLeaseIsAbandoned() {
	t := s.lapsed()
	record := s.refused(rival(t), idempotency.Abandoned)
	if record.Fingerprint != t.Fingerprint || record.Attempt != 1 {
		s.Errorf("fingerprint %x, attempt %d; want %x, 1", record.Fingerprint, record.Attempt, t.Fingerprint)
	}
	s.delete(t, true)
	s.renew(t, false)
	s.granted(rival(t), 1)
}

func (s *suite) renewalExtends() {
	for wait := brief; ; wait *= 2 {
		t := s.ticket()
		t.Lease, t.TTL = wait, wait
		s.granted(t, 1)
		t.Lease = time.Hour
		held, err := s.store.Renew(s.Context(), t)
		s.Must(err)
		if held {
			time.Sleep(3 * wait)
			s.refused(rerun(t), idempotency.Running)
			return
		}
		if wait > conformance.Timeout { // until then, the machine may just be slow
			s.Fatal("a fresh claim cannot be renewed")
		}
	}
}

// A process that dies after a renewal must leave the key abandoned, and not free.
func (s *suite) recordOutlastsARenewedLease() {
	t := s.ticket()
	s.granted(t, 1)
	t.Lease = brief
	s.renew(t, true)
	s.await(t, idempotency.Abandoned)
	time.Sleep(brief)
	s.refused(rival(t), idempotency.Abandoned)
}

func (s *suite) concurrentClaimsKeepTheirOwnLeases() {
	conformance.AtOnce(16, func(i int) {
		t := s.ticket()
		t.Lease = time.Duration(i+1) * time.Hour
		if _, _, err := s.store.Claim(s.Context(), t); err != nil {
			s.Error(err)
		}
		record, err := s.store.Get(s.Context(), t.ID)
		if err != nil || record.LeaseLeft != 0 && (t.Lease-record.LeaseLeft).Abs() > conformance.Timeout {
			s.Errorf("a lease of %v has %v left, %v", t.Lease, record.LeaseLeft, err)
		}
	})
}

func (s *suite) renewalNeverRevives() {
	t := s.ticket()
	s.granted(t, 1)
	s.finish(t, abandoned, true)
	s.renew(t, false)
	s.refused(t, idempotency.Abandoned)
}

func (s *suite) takeover() {
	t := s.lapsed()
	other := rerun(t)
	other.Fingerprint = random()
	s.refused(other, idempotency.Abandoned)

	second := rerun(t)
	s.granted(second, 2)
	s.granted(second, 2) // sent twice
	s.refused(rerun(t), idempotency.Running)
	s.renew(t, false)
	s.finish(second, abandoned, true)
	s.granted(rerun(t), 3)
}

func (s *suite) releasedRerunStaysAbandoned() {
	t := s.lapsed()
	second := rerun(t)
	s.granted(second, 2)
	s.finish(second, released, true)
	s.refused(rival(t), idempotency.Abandoned)
}

func (s *suite) lateFinisherNeverOverwrites() {
	late := s.lapsed()
	second := rerun(late)
	s.granted(second, 2)
	for _, end := range []idempotency.Ending{completed(1, "late"), released, abandoned} {
		s.finish(late, end, false)
	}
	s.finish(second, completed(2, "newer"), true)
	s.finish(late, completed(1, "late"), false)
	s.holds(late, 2, "newer")
}

func (s *suite) lateFinisherFillsIn() {
	own := s.lapsed()
	s.finish(own, completed(1, "own record"), true)
	s.finish(own, completed(1, "own record"), true) // sent twice
	s.holds(own, 1, "own record")

	late := s.lapsed()
	second := rerun(late)
	s.granted(second, 2)
	s.finish(second, abandoned, true)
	other := rival(late)
	other.Fingerprint = random()
	s.finish(other, completed(1, "another request"), false)
	s.finish(late, completed(1, "abandoned twice"), true)
	s.holds(late, 1, "abandoned twice")

	lost := s.ticket()
	s.finish(lost, completed(1, "no record"), true)
	s.holds(lost, 1, "no record")
}

func (s *suite) abandonedRecordsExpire() {
	crashed, panicked := s.ticket(), s.ticket()
	crashed.Lease, crashed.TTL, panicked.TTL = brief, brief, brief
	s.granted(crashed, 1)
	s.granted(panicked, 1)
	s.finish(panicked, abandoned, true)
	s.await(crashed, idempotency.Absent)
	s.await(panicked, idempotency.Absent)
}
