package canonical

import (
	"bytes"
	"cmp"
	"slices"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
)

// Unknown fields come without a schema, so their shape is guessed. A guess only
// ever reorders bytes, and only those of fields that this build cannot read.

// maxGuessDepth bounds how often one byte is looked at. Deeper unknown messages
// count as they arrived.
const maxGuessDepth = 16

// record is one occurrence of a field on the wire.
type record struct {
	number protowire.Number
	wire   protowire.Type
	// whole includes the tag.
	whole []byte
}

// payload returns the content of a length-delimited record.
func (r record) payload() []byte {
	_, _, n := protowire.ConsumeTag(r.whole)
	payload, _ := protowire.ConsumeBytes(r.whole[n:])
	return payload
}

// splitRecords returns the records in b, ordered by number. When it is a guess
// that b is a message, groups are taken as a sign that it is not.
func splitRecords(b []byte, guess bool) (records []record, ok bool) {
	count := 0
	for rest := b; len(rest) > 0; count++ {
		if _, wire, _ := protowire.ConsumeTag(rest); guess && wire == protowire.StartGroupType {
			return nil, false
		}
		_, _, n := protowire.ConsumeField(rest)
		if n < 0 {
			return nil, false
		}
		rest = rest[n:]
	}
	records = make([]record, count)
	for i := range records {
		number, wire, n := protowire.ConsumeField(b)
		records[i], b = record{number, wire, b[:n]}, b[n:]
	}
	// Capacity falls along b, so it keeps a repeated field's order without the
	// cost of a stable sort.
	slices.SortFunc(records, func(x, y record) int {
		return cmp.Or(cmp.Compare(x.number, y.number), cmp.Compare(cap(y.whole), cap(x.whole)))
	})
	return records, true
}

// records writes the records numbered from and above, and returns the others.
func (w *writer) records(records []record, from protowire.Number, depth int) []record {
	for len(records) > 0 && records[len(records)-1].number >= from {
		start := len(records) - 1
		for start > 0 && records[start-1].number == records[start].number {
			start--
		}
		sortIfMap(records[start:])
		for _, r := range slices.Backward(records[start:]) {
			w.record(r, depth)
		}
		records = records[:start]
	}
	return records
}

func (w *writer) record(r record, depth int) {
	if r.wire == protowire.BytesType && depth < maxGuessDepth {
		if payload := r.payload(); !isText(payload) {
			if inner, ok := splitRecords(payload, true); ok {
				w.records(inner, 0, depth+1)
				w.raw(r.whole[:len(r.whole)-len(payload)])
				return
			}
		}
	}
	w.raw(r.whole)
}

// isText keeps strings that happen to parse as messages from being reordered.
func isText(b []byte) bool {
	for _, c := range b {
		if c < ' ' && c != '\t' && c != '\n' && c != '\r' {
			return false
		}
	}
	return utf8.Valid(b)
}

// sortIfMap sorts one field's records if they could be the entries of a map.
func sortIfMap(records []record) {
	if len(records) < 2 {
		return
	}
	type entry struct {
		key    []byte
		record record
	}
	var entries []entry
	for _, r := range records {
		key, ok := entryKey(r)
		if !ok {
			return
		}
		entries = append(entries, entry{key, r})
	}
	slices.SortFunc(entries, func(a, b entry) int { return bytes.Compare(a.key, b.key) })
	if len(slices.CompactFunc(entries, func(a, b entry) bool { return bytes.Equal(a.key, b.key) })) < len(records) {
		return // a map has no key twice
	}
	for i, e := range entries {
		records[i] = e.record
	}
}

// entryKey returns the encoded field 1 of a record that holds fields 1 and 2 and
// nothing else.
func entryKey(r record) (key []byte, ok bool) {
	if r.wire != protowire.BytesType {
		return nil, false
	}
	payload := r.payload()
	first, _, n := protowire.ConsumeField(payload)
	if n < 0 || first != 1 {
		return nil, false
	}
	second, _, m := protowire.ConsumeField(payload[n:])
	return payload[:n], second == 2 && n+m == len(payload)
}
