package idempotencytest

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/testing/conformance"
)

func (s *suite) firstClaimWins() {
	t := s.ticket()
	if state := s.get(t).State; state != idempotency.Absent {
		s.Fatalf("a new key is %v", state)
	}
	s.granted(t, 1)
	s.granted(t, 1) // sent twice
	s.renew(t, true)
	s.renew(rival(t), false)
	record := s.refused(rerun(t), idempotency.Running)
	if record.Fingerprint != t.Fingerprint && record.Fingerprint != [16]byte{} {
		s.Errorf("fingerprint = %x, want %x", record.Fingerprint, t.Fingerprint)
	}
	if record.LeaseLeft != 0 && (record.LeaseLeft > t.Lease || record.LeaseLeft < t.Lease-conformance.Timeout) {
		s.Errorf("LeaseLeft = %v, want about %v", record.LeaseLeft, t.Lease)
	}
	s.granted(s.ticket(), 1)
}

func (s *suite) oneOfManyWins() {
	t := s.ticket()
	var winners atomic.Int32
	conformance.AtOnce(16, func(int) {
		bid := rerun(t)
		_, granted, err := s.store.Claim(s.Context(), bid)
		if err != nil {
			s.Error(err)
		} else if granted {
			winners.Add(1)
			s.rollBackAtEnd(bid)
		}
	})
	if n := winners.Load(); n != 1 {
		s.Fatalf("%d claims were granted, want 1", n)
	}
}

func (s *suite) resultsComeBackExactly() {
	for _, result := range []string{"", "0", "\x00\xff\r\n'; --", strings.Repeat("large\x00", 50_000)} {
		t := s.ticket()
		s.granted(t, 1)
		end := completed(1, result)
		if result == "" {
			end.Result = nil
		}
		s.finish(t, end, true)
		clear(end.Result) // the store must have its own copy
		s.holds(t, 1, result)
	}
}

func (s *suite) droppedResultKeepsTheKey() {
	t := s.ticket()
	s.granted(t, 1)
	s.finish(t, idempotency.Ending{State: idempotency.ResultDropped, Attempt: 1}, true)
	if record := s.refused(rerun(t), idempotency.ResultDropped); record.Fingerprint != t.Fingerprint {
		s.Errorf("fingerprint = %x, want %x", record.Fingerprint, t.Fingerprint)
	}
}

func (s *suite) releaseFreesTheKeyOnce() {
	t := s.ticket()
	s.granted(t, 1)
	s.finish(rival(t), released, false)
	s.refused(rival(t), idempotency.Running)
	s.finish(t, released, true)
	s.repeat(t, released)
	if state := s.get(t).State; state != idempotency.Absent {
		s.Fatalf("a released key is %v", state)
	}

	next := rival(t)
	next.Fingerprint = random()
	s.granted(next, 1)
	s.finish(t, released, false)
	s.finish(t, abandoned, false)
	s.renew(next, true)
	s.refused(rival(next), idempotency.Running)
}

func (s *suite) finishedRecordIsFinal() {
	t := s.ticket()
	s.granted(t, 1)
	s.finish(rival(t), completed(1, "forged"), false)
	s.finish(t, completed(1, "first"), true)
	s.repeat(t, completed(1, "first"))
	s.repeat(t, idempotency.Ending{State: idempotency.ResultDropped, Attempt: 1})
	s.finish(rival(t), completed(1, "second"), false)
	s.finish(t, released, false)
	s.finish(t, abandoned, false)
	s.renew(t, false)
	s.holds(t, 1, "first")

	other := rerun(t)
	other.Fingerprint = random()
	if record := s.refused(other, idempotency.Completed); record.Fingerprint != t.Fingerprint {
		s.Errorf("another request sees fingerprint %x, want %x", record.Fingerprint, t.Fingerprint)
	}
}

func (s *suite) fingerprintVersionIsKeptOrZero() {
	t := s.ticket()
	t.FingerprintVersion = 1<<32 - 2
	other := rival(t)
	other.FingerprintVersion = 1
	s.granted(t, 1)
	running := s.refused(other, idempotency.Running)
	s.renew(rival(t), false)
	s.finish(t, completed(1, "result"), true)
	for _, r := range []idempotency.Record{running, s.refused(other, idempotency.Completed)} {
		if r.FingerprintVersion != t.FingerprintVersion && r.FingerprintVersion != 0 {
			s.Errorf("the %v record has version %d, want %d or 0", r.State, r.FingerprintVersion, t.FingerprintVersion)
		}
	}
}

func (s *suite) recordsExpire() {
	t := s.ticket()
	t.TTL = brief
	s.granted(t, 1)
	time.Sleep(2 * brief) // the TTL counts from the end of the call
	s.refused(rival(t), idempotency.Running)
	s.finish(t, completed(1, "old"), true)
	s.await(t, idempotency.Absent)

	next := rival(t)
	next.Fingerprint = random()
	s.granted(next, 1)
	s.finish(next, completed(1, "new"), true)
	s.holds(next, 1, "new")
}

func (s *suite) deleteSparesRunningCalls() {
	t, other := s.ticket(), s.ticket()
	s.granted(other, 1)
	s.finish(other, completed(1, "another key"), true)
	s.delete(t, true)
	s.granted(t, 1)
	s.delete(t, false)
	if state := s.get(t).State; state != idempotency.Running {
		s.Fatalf("a claimed key is %v", state)
	}
	s.finish(t, completed(1, "result"), true)
	s.delete(t, true)
	s.granted(rival(t), 1)
	s.holds(other, 1, "another key")
}

func (s *suite) watchersAreWoken() {
	for _, end := range []idempotency.Ending{completed(1, "result"), released, abandoned} {
		// A notification may be lost, as while a subscription starts, but not each time.
		s.Await("a watcher to be woken by Finish("+end.State.String()+")", func() bool { return s.woken(end) })
	}
}

func (s *suite) woken(end idempotency.Ending) bool {
	t := s.ticket()
	wake, stop := s.store.Watch(t.ID)
	defer stop()
	if wake == nil {
		return true
	}
	s.granted(t, 1)
	waiter := rival(t)
	waiter.Watching = true
	s.refused(waiter, idempotency.Running)
	s.renew(t, true) // must not forget the waiter
	select {
	case <-wake:
	default:
	}
	s.finish(t, end, true)
	select {
	case <-wake:
		return true
	case <-time.After(time.Second):
		return false
	}
}

func (s *suite) duplicatesShareOneRun() {
	var replicas [2]*idempotency.Runner
	for i := range replicas {
		replicas[i] = idempotency.New(s.store, idempotency.Options{})
		defer replicas[i].Close()
	}
	key := random()
	req := idempotency.Request{Name: "pay", Key: string(key[:]), Wait: conformance.Timeout, Lease: time.Hour}
	var runs, replays atomic.Int32
	conformance.AtOnce(16, func(i int) {
		result, err := replicas[i%2].Do(s.Context(), req, func(context.Context) ([]byte, error) {
			runs.Add(1)
			time.Sleep(brief)
			return []byte("receipt"), nil
		})
		if err != nil || string(result.Value) != "receipt" {
			s.Errorf("Do = %q, %v", result.Value, err)
		} else if result.Replayed {
			replays.Add(1)
		}
	})
	if runs.Load() != 1 || replays.Load() != 15 {
		s.Fatalf("%d runs and %d replays, want 1 and 15", runs.Load(), replays.Load())
	}
}

func (s *suite) abandonRollsBack() {
	t := s.ticket()
	s.granted(t, 1)
	s.finish(t, abandoned, true)
	s.finish(t, completed(1, "late"), false)
	s.granted(rival(t), 1)
}
