package claims

import (
	"bytes"
	"testing"
)

func FuzzDecodeRecord(f *testing.F) {
	ticket := &Ticket{Token: [16]byte{1}, Fingerprint: [16]byte{2}}
	for _, tag := range []byte{tagRunning, tagAbandoned, tagCompleted, tagDropped, 'v'} {
		f.Add(encodeRecord(tag, ticket, 12, []byte("1700000000000000")), uint32(7))
	}
	f.Add("", uint32(0))
	f.Fuzz(func(t *testing.T, stored string, attempt uint32) {
		r := decodeRecord(stored, 1_600_000_000_000_000)
		if r.State == Absent || r.State == Running && r.LeaseLeft <= 0 {
			t.Fatalf("%q reads as %+v", stored, r)
		}
		if r.State == Completed {
			if again := encodeRecord(tagCompleted, &Ticket{Fingerprint: r.Fingerprint, FingerprintVersion: r.FingerprintVersion}, r.Attempt, r.Result); again[fingerprintAt:] != stored[fingerprintAt:] {
				t.Fatalf("%q is written back as %q", stored, again)
			}
		}
		want := int(attempt % 1_000_000)
		r = decodeRecord(encodeRecord(tagCompleted, ticket, want, []byte(stored)), 0)
		if r.State != Completed || r.Attempt != want || r.Fingerprint != ticket.Fingerprint || !bytes.Equal(r.Result, []byte(stored)) {
			t.Fatalf("the result %q comes back as %+v", stored, r)
		}
	})
}
