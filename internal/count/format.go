package count

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math"
	"strings"
)

// A stored value is a run of fixed-width records, which docs/formats.md lists: a head; the
// billing, the holds and the grants, if there are any; the counters, and last a queue or a ban.
//
// Numbers are little-endian doubles, which Lua reads and writes fastest. All are whole,
// and small enough to be exact.

const (
	formatVersion = 2
	// textPrefix begins a value in a user's store, which may hold only text. Base64 follows.
	textPrefix = "r2:"

	// The head has a bit for each optional section. The script leaves a key to Go if
	// hasQueue or any higher bit is set.
	hasHolds, hasGrants, hasBilling, hasQueue = 1, 2, 4, 8
	// followsMark, with a time, comes before a counter that follows the rule's own.
	followsMark = 255

	// MaxTime is in the year 2160.
	MaxTime = 6_000_000_000_000_000
)

// ErrCorrupt is the error of a value in no known format.
var ErrCorrupt = errors.New("ratelimit: the stored value is not a counter; Reset clears it")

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

// AppendNumbers appends fields of 8 bytes.
func AppendNumbers(out []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		out = binary.LittleEndian.AppendUint64(out, math.Float64bits(float64(n)))
	}
	return out
}

// AppendCount appends a field of 2 bytes.
func AppendCount(out []byte, n int) []byte { return binary.LittleEndian.AppendUint16(out, uint16(n)) }

// Encode appends the state, for a key that is kept until expires.
func (s *State) Encode(out []byte, expires int64) []byte {
	queued := s.at > s.Now || s.bannedUntil > s.Now || len(s.freePlaces) > 0
	sections := hasHolds*bit(len(s.holds) > 0) + hasGrants*bit(s.grants != nil) + hasBilling*bit(s.billing != nil) + hasQueue*bit(queued)
	out = AppendNumbers(append(out, formatVersion, byte(len(s.counters)), byte(sections)), s.at)
	if s.billing != nil {
		for _, field := range s.billing.fields(&expires) {
			out = AppendNumbers(out, *field)
		}
	}
	if len(s.holds) > 0 {
		out = AppendCount(AppendNumbers(out, s.wantedAt), len(s.holds))
		for _, h := range s.holds {
			out = AppendNumbers(out, h.owner, h.leaseEnd, h.Taken, h.Released, h.Spent, h.Overage)
		}
	}
	if s.grants != nil {
		for _, field := range s.grants.fields(&expires) {
			out = AppendNumbers(out, *field)
		}
		out = append(out, byte(len(s.grants.lots)))
		for _, l := range s.grants.lots {
			out = AppendNumbers(out, l.id, l.expires, l.units, l.left)
		}
	}
	for i := range s.counters {
		out = s.counters[i].encode(out, expires)
	}
	if queued {
		out = AppendCount(AppendNumbers(out, s.Now, s.bannedUntil), len(s.freePlaces))
		for _, place := range s.freePlaces {
			out = AppendNumbers(out, place.at, place.units)
		}
	}
	return out
}

func (c *counter) encode(out []byte, expires int64) []byte {
	if c.followsUntil > 0 {
		out = AppendNumbers(append(out, followsMark), c.followsUntil)
	}
	out = AppendNumbers(append(out, counterKind(c.algorithm, c.period)), c.per, c.seenPlusOne)
	if c.algorithm == FixedWindow {
		var e entry
		if len(c.entries) > 0 {
			e = c.entries[0]
		}
		return AppendNumbers(out, c.ends, e.from, e.to, e.used, e.held)
	}
	refundable := (c.used - c.nonRefundable()) * bit(c.algorithm.isBucket())
	out = AppendNumbers(append(out, byte(len(c.entries)), byte(bit(c.partlyRepaid))), c.used, c.rate, c.credit, refundable, expires)
	for _, e := range c.entries {
		out = AppendNumbers(out, e.from, e.to, e.used, e.held)
	}
	return out
}

// A Reader takes fields from the front of a value. A field that is missing or out of range
// reads as its least value.
type Reader struct {
	Rest   string
	Failed bool // some field was missing or out of range
	short  bool // some field was missing
}

// Take reads n bytes.
func (r *Reader) Take(n int) (field string) {
	if len(r.Rest) < n {
		r.Rest, r.Failed, r.short = "", true, true
		return ""
	}
	field, r.Rest = r.Rest[:n], r.Rest[n:]
	return field
}

// Byte reads a field of 1 byte.
func (r *Reader) Byte() byte {
	if field := r.Take(1); field != "" {
		return field[0]
	}
	return 0
}

// Count reads what [AppendCount] wrote.
func (r *Reader) Count() int { return int(r.Byte()) | int(r.Byte())<<8 }

// Number reads a field of [AppendNumbers], which must lie within these bounds.
func (r *Reader) Number(least, most int64) int64 {
	if field := r.Take(8); field != "" {
		f := math.Float64frombits(binary.LittleEndian.Uint64([]byte(field[:8])))
		if n := int64(f); float64(n) == f && n >= least && n <= most {
			return n
		}
	}
	r.Failed = true
	return least
}

// Decode reads a value in any format that a release has stored. An empty one is an unused key.
func (s *State) Decode(value string, now int64) error {
	s.Clear()
	ok := true
	if text, isText := strings.CutPrefix(value, textPrefix); isText {
		raw, err := base64.RawStdEncoding.DecodeString(text)
		value, ok = string(raw), err == nil && len(raw) > 0
	}
	switch {
	case value == "":
	case value[0] == formatVersion:
		r := Reader{Rest: value}
		s.read(&r)
		ok = ok && !r.Failed && r.Rest == ""
	default:
		ok = ok && s.decodeR1(value, now)
	}
	if !ok {
		s.Clear()
		return ErrCorrupt
	}
	return nil
}

// DecodeFirst reads the value in the present format that text begins with. It returns the
// value's length, which exceeds text's if the value is cut short.
func (s *State) DecodeFirst(text string) (n int, err error) {
	r := Reader{Rest: text}
	s.Clear()
	if s.read(&r); r.Failed {
		err = ErrCorrupt
	}
	return len(text) - len(r.Rest) + int(bit(r.short)), err
}

// AsText returns an encoded state as a user's store gets it.
func AsText(value []byte) string { return textPrefix + base64.RawStdEncoding.EncodeToString(value) }

// read takes a value in the present format from r, into a state that is clear.
func (s *State) read(r *Reader) {
	version, counters, sections := r.Byte(), r.Byte(), r.Byte()
	r.Failed = r.Failed || version != formatVersion || sections >= 2*hasQueue
	s.at = r.Number(0, MaxTime)
	s.Now = s.at
	if sections&hasBilling != 0 {
		if s.spareBilling == nil {
			s.spareBilling = &billing{}
		}
		s.billing = s.spareBilling
		for _, field := range s.billing.fields(new(int64)) {
			*field = r.Number(0, MaxExact)
		}
	}
	if sections&hasHolds != 0 {
		s.wantedAt = r.Number(0, MaxTime)
		for n := r.Count(); n > 0 && !r.short; n-- {
			s.holds = append(s.holds, hold{
				owner: r.Number(1, MaxExact), leaseEnd: r.Number(0, MaxExact),
				Totals: Totals{Taken: r.Number(0, MaxExact), Released: r.Number(0, MaxExact), Spent: r.Number(0, MaxExact), Overage: r.Number(0, MaxExact)},
			})
		}
	}
	if sections&hasGrants != 0 {
		s.readGrants(r)
	}
	for ; counters > 0 && !r.short; counters-- {
		s.readCounter(r)
	}
	if sections&hasQueue != 0 {
		s.Now, s.bannedUntil = r.Number(0, s.at), r.Number(0, MaxExact)
		for n := r.Count(); n > 0 && !r.short; n-- {
			s.freePlaces = append(s.freePlaces, freePlace{at: r.Number(0, s.at), units: r.Number(0, MaxUsed)})
		}
	}
}

func (s *State) readGrants(r *Reader) {
	if s.spareGrants == nil {
		s.spareGrants = &grants{}
	}
	g := s.spareGrants
	for _, field := range g.fields(new(int64)) {
		*field = r.Number(0, MaxExact)
	}
	s.grants, g.lots = g, g.lots[:0]
	for n := r.Byte(); n > 0 && !r.short; n-- {
		l := lot{id: r.Number(0, MaxExact), expires: r.Number(0, MaxExact), units: r.Number(0, MaxExact)}
		l.left = r.Number(0, l.units)
		g.lots = append(g.lots, l)
	}
}

func (s *State) readCounter(r *Reader) {
	c, kind := s.addCounter(FixedWindow, 0), r.Byte()
	if kind == followsMark {
		c.followsUntil, kind = r.Number(1, MaxExact), r.Byte()
	}
	if kind <= byte(LeakyBucket) {
		c.algorithm = Algorithm(kind)
	} else if c.period = Calendar(kind - byte(LeakyBucket)); c.period > billingPeriod {
		c.period, r.Failed = 0, true
	}
	if c.per, c.seenPlusOne = r.Number(1, MaxSpan.Microseconds()), r.Number(0, MaxUnits); c.algorithm == FixedWindow {
		c.ends = r.Number(0, MaxExact)
		if e := r.entry(MaxUsed); e.from > 0 {
			c.used, c.entries = e.used, append(c.entries, e)
		}
		return
	}
	bucket := c.algorithm.isBucket()
	entries, partlyRepaid := r.Byte(), r.Byte()
	c.used, c.partlyRepaid = r.Number(0, MaxUsed), partlyRepaid == 1
	c.rate, c.credit = r.Number(bit(bucket), MaxUnits), r.Number(0, c.per-1)
	left := r.Number(0, c.used) // what the entries add up to
	r.Number(0, MaxExact)       // when the key expires, which only the script needs
	if !bucket {
		left = c.used
	}
	for ; entries > 0 && !r.short; entries-- {
		e := r.entry(left)
		c.entries, left = append(c.entries, e), left-e.used
	}
	r.Failed = r.Failed || left != 0
}

func (r *Reader) entry(most int64) (e entry) {
	e.from = r.Number(0, MaxTime)
	e.to, e.used = r.Number(e.from, MaxTime), r.Number(0, most)
	e.held = r.Number(0, e.used)
	return e
}
