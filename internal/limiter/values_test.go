package limiter

import (
	"encoding/binary"
	"time"
	_ "time/tzdata"
)

// The tests' own copies of what docs/formats.md says of a stored value.
const bucketEntries, maxSpares, freePlaceSize = 4, 16, 16

func countersIn(value string) int { return int(value[1]) }

// hasGrants reports whether a stored value has that section.
func hasGrants(value []byte) bool { return value[2]&2 != 0 }

// endsWithFreePlaces reports whether a stored value's queue has n of them.
func endsWithFreePlaces(value string, n int) bool {
	at := len(value) - n*freePlaceSize - 2
	return at > 0 && int(binary.LittleEndian.Uint16([]byte(value[at:]))) == n
}

func zone(name string) *time.Location {
	location, err := time.LoadLocation(name)
	if err != nil {
		panic(err)
	}
	return location
}

func instant(text string) int64 {
	t, err := time.Parse(time.RFC3339, text)
	if err != nil {
		panic(err)
	}
	return t.UnixMicro()
}
