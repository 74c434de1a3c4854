package deployment

import (
	"strconv"
	"strings"
	"sync"
)

// SlotCount is the number of a Cluster's slots.
const SlotCount = 16384

// Slot returns a number that is equal for keys which one script may touch
// together: the hash slot on Cluster, and 0 elsewhere.
func (d *Deployment) Slot(key string) int {
	if !d.Clustered() {
		return 0
	}
	return HashSlot(key)
}

// InSlot returns key with a hash tag that puts it in a slot, where slots matter.
func (d *Deployment) InSlot(key string, slot int) string {
	if d.Clustered() {
		return key + SlotTag(slot)
	}
	return key
}

// HashSlot follows the Cluster specification; go-redis keeps its own internal.
func HashSlot(key string) int {
	if _, rest, ok := strings.Cut(key, "{"); ok {
		if tag, _, ok := strings.Cut(rest, "}"); ok && tag != "" {
			key = tag
		}
	}
	var crc uint16 // CRC-16/XMODEM, a byte at a time
	for i := range len(key) {
		x := crc>>8 ^ uint16(key[i])
		x ^= x >> 4
		crc = crc<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return int(crc % SlotCount)
}

// SlotTag returns a hash tag that lies in a slot.
func SlotTag(slot int) string { return slotTags()[slot] }

var slotTags = sync.OnceValue(func() []string {
	tags := make([]string, SlotCount)
	for n, missing := int64(0), SlotCount; missing > 0; n++ {
		tag := strconv.FormatInt(n, 36)
		if slot := HashSlot(tag); tags[slot] == "" {
			tags[slot] = "{" + tag + "}"
			missing--
		}
	}
	return tags
})
