package ratelimit

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math"
	"strings"
)

// A stored value is a run of fixed-width records, which docs/formats.md lists: a head, the
// holds and the grants if there are any, the counters, and last a queue or a ban.
//
// Numbers are little-endian doubles, which Lua reads and writes fastest. All are whole,
// and small enough to be exact.

const (
	formatVersion = 2
	// textPrefix begins a value in a user's store, which may hold only text. Base64 follows.
	textPrefix = "r2:"

	// The head has a bit for each optional section. The script leaves a key to Go if
	// hasQueue or any higher bit is set.
	hasHolds, hasGrants, hasQueue = 1, 2, 4
	// followsMark, with a time, comes before a counter that follows the rule's own.
	followsMark = 255

	maxTime = 6_000_000_000_000_000 // the year 2160
)

var errCorrupt = errors.New("ratelimit: the stored value is not a counter; Reset clears it")

// counterKind numbers the algorithms, and then the kinds of period.
func counterKind(algorithm Algorithm, period Calendar) byte {
	if period != 0 {
		return byte(LeakyBucket) + byte(period)
	}
	return byte(algorithm)
}

func bit(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

func appendNumbers(out []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		out = binary.LittleEndian.AppendUint64(out, math.Float64bits(float64(n)))
	}
	return out
}

func appendCount(out []byte, n int) []byte { return binary.LittleEndian.AppendUint16(out, uint16(n)) }

// encode appends the state, for a key that is kept until expires.
func (s *state) encode(out []byte, expires int64) []byte {
	queued := s.at > s.now || s.bannedUntil > s.now || len(s.freePlaces) > 0
	sections := hasHolds*bit(len(s.holds) > 0) + hasGrants*bit(s.grants != nil) + hasQueue*bit(queued)
	out = appendNumbers(append(out, formatVersion, byte(len(s.counters)), byte(sections)), s.at)
	if len(s.holds) > 0 {
		out = appendCount(appendNumbers(out, s.wantedAt), len(s.holds))
		for _, h := range s.holds {
			out = appendNumbers(out, h.owner, h.leaseEnd, h.taken, h.released, h.spent)
		}
	}
	if s.grants != nil {
		for _, field := range s.grants.fields(&expires) {
			out = appendNumbers(out, *field)
		}
	}
	for i := range s.counters {
		out = s.counters[i].encode(out, expires)
	}
	if queued {
		out = appendCount(appendNumbers(out, s.now, s.bannedUntil), len(s.freePlaces))
		for _, place := range s.freePlaces {
			out = appendNumbers(out, place.at, place.units)
		}
	}
	return out
}

func (c *counter) encode(out []byte, expires int64) []byte {
	if c.followsUntil > 0 {
		out = appendNumbers(append(out, followsMark), c.followsUntil)
	}
	out = appendNumbers(append(out, counterKind(c.algorithm, c.period)), c.per)
	if c.algorithm == FixedWindow {
		var e entry
		if len(c.entries) > 0 {
			e = c.entries[0]
		}
		return appendNumbers(out, c.ends, e.from, e.to, e.used, e.held)
	}
	refundable := (c.used - c.nonRefundable()) * bit(c.algorithm.isBucket())
	out = appendNumbers(append(out, byte(len(c.entries)), byte(bit(c.partlyRepaid))), c.used, c.rate, c.credit, refundable, expires)
	for _, e := range c.entries {
		out = appendNumbers(out, e.from, e.to, e.used, e.held)
	}
	return out
}

// A reader takes fields from the front of a value. A field that is missing or out of range
// reads as its least value.
type reader struct {
	rest   string
	failed bool // some field was missing or out of range
	short  bool // some field was missing
}

func (r *reader) take(n int) (field string) {
	if len(r.rest) < n {
		r.rest, r.failed, r.short = "", true, true
		return ""
	}
	field, r.rest = r.rest[:n], r.rest[n:]
	return field
}

func (r *reader) byte() byte {
	if field := r.take(1); field != "" {
		return field[0]
	}
	return 0
}

func (r *reader) count() int { return int(r.byte()) | int(r.byte())<<8 }

func (r *reader) number(least, most int64) int64 {
	if field := r.take(8); field != "" {
		f := math.Float64frombits(binary.LittleEndian.Uint64([]byte(field[:8])))
		if n := int64(f); float64(n) == f && n >= least && n <= most {
			return n
		}
	}
	r.failed = true
	return least
}

// decode reads a value in any format that a release has stored. An empty one is an unused key.
func (s *state) decode(value string, now int64) error {
	s.clear()
	ok := true
	if text, isText := strings.CutPrefix(value, textPrefix); isText {
		raw, err := base64.RawStdEncoding.DecodeString(text)
		value, ok = string(raw), err == nil && len(raw) > 0
	}
	switch {
	case value == "":
	case value[0] == formatVersion:
		r := reader{rest: value}
		s.read(&r)
		ok = ok && !r.failed && r.rest == ""
	default:
		ok = ok && s.decodeR1(value, now)
	}
	if !ok {
		s.clear()
		return errCorrupt
	}
	return nil
}

// read takes a value in the present format from r, into a state that is clear.
func (s *state) read(r *reader) {
	version, counters, sections := r.byte(), r.byte(), r.byte()
	r.failed = r.failed || version != formatVersion || sections >= 2*hasQueue
	s.at = r.number(0, maxTime)
	s.now = s.at
	if sections&hasHolds != 0 {
		s.wantedAt = r.number(0, maxTime)
		for n := r.count(); n > 0 && !r.short; n-- {
			s.holds = append(s.holds, hold{
				owner: r.number(1, maxExact), leaseEnd: r.number(0, maxExact),
				totals: totals{taken: r.number(0, maxExact), released: r.number(0, maxExact), spent: r.number(0, maxExact)},
			})
		}
	}
	if sections&hasGrants != 0 {
		s.grants = &grants{}
		for _, field := range s.grants.fields(new(int64)) {
			*field = r.number(0, maxExact)
		}
	}
	for ; counters > 0 && !r.short; counters-- {
		s.readCounter(r)
	}
	if sections&hasQueue != 0 {
		s.now, s.bannedUntil = r.number(0, s.at), r.number(0, maxExact)
		for n := r.count(); n > 0 && !r.short; n-- {
			s.freePlaces = append(s.freePlaces, freePlace{at: r.number(0, s.at), units: r.number(0, maxUsed)})
		}
	}
}

func (s *state) readCounter(r *reader) {
	c, kind := s.addCounter(FixedWindow, 0), r.byte()
	if kind == followsMark {
		c.followsUntil, kind = r.number(1, maxExact), r.byte()
	}
	if kind <= byte(LeakyBucket) {
		c.algorithm = Algorithm(kind)
	} else if c.period = Calendar(kind - byte(LeakyBucket)); c.period > billingPeriod {
		c.period, r.failed = 0, true
	}
	if c.per = r.number(1, maxSpan.Microseconds()); c.algorithm == FixedWindow {
		c.ends = r.number(0, maxExact)
		if e := r.entry(maxUsed); e.from > 0 {
			c.used, c.entries = e.used, append(c.entries, e)
		}
		return
	}
	bucket := c.algorithm.isBucket()
	entries, partlyRepaid := r.byte(), r.byte()
	c.used, c.partlyRepaid = r.number(0, maxUsed), partlyRepaid == 1
	c.rate, c.credit = r.number(bit(bucket), maxUnits), r.number(0, c.per-1)
	left := r.number(0, c.used) // what the entries add up to
	r.number(0, maxExact)       // when the key expires, which only the script needs
	if !bucket {
		left = c.used
	}
	for ; entries > 0 && !r.short; entries-- {
		e := r.entry(left)
		c.entries, left = append(c.entries, e), left-e.used
	}
	r.failed = r.failed || left != 0
}

func (r *reader) entry(most int64) (e entry) {
	e.from = r.number(0, maxTime)
	e.to, e.used = r.number(e.from, maxTime), r.number(0, most)
	e.held = r.number(0, e.used)
	return e
}
