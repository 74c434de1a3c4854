package claims

import (
	"encoding/binary"
	"strconv"
	"strings"
	"time"
)

// A record in Redis is one string, which redis.lua reads too:
//
//	version              1 byte    '2'
//	state                1 byte    one of the tags below
//	watched              1 byte    'w' if a duplicate waits for a notification, else '-'
//	token                16 bytes
//	fingerprint          16 bytes
//	attempt              6 digits
//	fingerprint version  4 bytes, big-endian
//	tail                 running, abandoned: the lease's end, in decimal microseconds
//	                     completed: the result
//
// redis.lua converts a record of version 1 as it reads it.
const (
	recordVersion = '2'

	tagRunning   = 'r'
	tagAbandoned = 'a'
	tagCompleted = 'c'
	tagDropped   = 'd'

	tokenAt       = 3
	fingerprintAt = 19
	attemptAt     = 35
	versionAt     = 41
	tailAt        = 45
)

func encodeRecord(tag byte, t *Ticket, attempt int, tail []byte) string {
	head := [tailAt]byte{recordVersion, tag, '-'}
	copy(head[tokenAt:], t.Token[:])
	binary.BigEndian.PutUint32(head[versionAt:], t.FingerprintVersion)
	copy(head[fingerprintAt:], t.Fingerprint[:])
	for i := versionAt - 1; i >= attemptAt; i, attempt = i-1, attempt/10 {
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
	attempt, err := strconv.ParseUint(stored[attemptAt:versionAt], 10, 31)
	if err != nil {
		return unreadable
	}
	r, tail := Record{Attempt: int(attempt)}, stored[tailAt:]
	copy(r.Fingerprint[:], stored[fingerprintAt:])
	r.FingerprintVersion = binary.BigEndian.Uint32([]byte(stored[versionAt:tailAt]))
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
