package claims

import (
	"encoding/binary"
	"strconv"
	"strings"
	"time"
)

// A record in Redis is one string, which redis.lua reads too:
//
//	version      1 byte    '1'
//	state        1 byte    one of the tags below
//	watched      1 byte    'w' if a duplicate waits for a notification, else '-'
//	token        16 bytes  random, or 9 random, versionMark and the fingerprint's version
//	fingerprint  16 bytes
//	attempt      6 digits
//	tail         running, abandoned: the lease's end, in decimal microseconds
//	             completed: the result
const (
	recordVersion = '1'

	tagRunning   = 'r'
	tagAbandoned = 'a'
	tagCompleted = 'c'
	tagDropped   = 'd'

	// The format has no spare byte, and older readers only compare a token.
	versionMark = "\xf1\x9e\x01"

	markAt        = 12
	versionAt     = 15
	fingerprintAt = 19
	attemptAt     = 35
	tailAt        = 41
)

func encodeRecord(tag byte, t *Ticket, attempt int, tail []byte) string {
	head := [tailAt]byte{recordVersion, tag, '-'}
	copy(head[3:], t.Token[:])
	if t.FingerprintVersion != 0 {
		copy(head[markAt:], versionMark)
		binary.BigEndian.PutUint32(head[versionAt:], t.FingerprintVersion)
	}
	copy(head[fingerprintAt:], t.Fingerprint[:])
	for i := tailAt - 1; i >= attemptAt; i, attempt = i-1, attempt/10 {
		head[i] = "0123456789"[attempt%10]
	}
	var b strings.Builder
	b.Grow(tailAt + len(tail))
	b.Write(head[:])
	b.Write(tail)
	return b.String()
}

// decodeRecord reads a record at Redis's time now, in microseconds.
func decodeRecord(stored string, now int64) Record {
	unreadable := Record{State: Unreadable}
	if len(stored) < tailAt || stored[0] != recordVersion {
		return unreadable
	}
	attempt, err := strconv.ParseUint(stored[attemptAt:tailAt], 10, 31)
	if err != nil {
		return unreadable
	}
	r, tail := Record{Attempt: int(attempt)}, stored[tailAt:]
	copy(r.Fingerprint[:], stored[fingerprintAt:])
	if stored[markAt:versionAt] == versionMark {
		r.FingerprintVersion = binary.BigEndian.Uint32([]byte(stored[versionAt:fingerprintAt]))
	}
	switch tag := stored[1]; tag {
	case tagCompleted:
		r.State, r.Result = Completed, []byte(tail)
	case tagDropped:
		r.State = ResultDropped
	case tagRunning, tagAbandoned:
		leaseEnd, err := strconv.ParseUint(tail, 10, 53)
		if err != nil {
			return unreadable
		}
		r.State = Abandoned
		if left := int64(leaseEnd) - now; tag == tagRunning && left > 0 {
			r.State, r.LeaseLeft = Running, time.Duration(left)*time.Microsecond
		}
	default:
		return unreadable
	}
	return r
}
