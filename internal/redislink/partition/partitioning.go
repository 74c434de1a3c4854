// Package partition spreads a namespace's keys over a fixed number of hash tags, so that a
// batch on a Cluster needs few scripts. A [Partitioning] names the tags. The [Record] in Redis
// says which one is in force, and moves keys when the number changes.
package partition

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
)

// Max is the most partitions: one for each slot.
const Max = deployment.SlotCount

// A Partitioning says which hash tag a namespace's keys end in. It is immutable.
type Partitioning struct {
	// Partitions is 0 where keys have no tag.
	Partitions int
	// Move is nil unless some keys may still have their previous names.
	Move *Move

	changed int64 // when the record was written, by Redis's clock
	before  *int  // the number before the last move, once that is finished
	tags    []string
}

// A Move is a change in the number of partitions. Each key follows when it is next used.
type Move struct {
	From  int
	Began time.Time
	// Left lists the "<kind>:<name>" that still have such keys. Nil stands for all.
	Left []string

	tags []string
}

// New returns the Partitioning of a new namespace with n partitions.
func New(n int) *Partitioning {
	return &Partitioning{Partitions: n, tags: partitionTags(n)}
}

// ValueHash chooses the partition of a key's value. It is part of the stored format.
func ValueHash(value string) uint32 { return uint32(xxhash.Sum64String(value)) }

// Tag returns what follows the name of a key with that [ValueHash]. It is empty without partitions.
func (p *Partitioning) Tag(hash uint32) string { return pickTag(p.tags, hash) }

// Tag is [Partitioning.Tag] before the move.
func (m *Move) Tag(hash uint32) string { return pickTag(m.tags, hash) }

func pickTag(tags []string, hash uint32) string {
	if len(tags) == 0 {
		return ""
	}
	return tags[hash%uint32(len(tags))]
}

// partitionTags returns n tags whose slots are evenly spaced, so that masters with equal
// ranges get equal shares. Each begins with n, so no two partitionings share a key.
func partitionTags(n int) []string {
	tags, partitionAt := make([]string, n), map[int]int{}
	for i := range n {
		partitionAt[(2*i+1)*deployment.SlotCount/(2*n)] = i
	}
	for serial := int64(0); len(partitionAt) > 0; serial++ {
		tag := "{" + strconv.Itoa(n) + "-" + strconv.FormatInt(serial, 36) + "}"
		slot := deployment.HashSlot(tag)
		if i, wanted := partitionAt[slot]; wanted {
			tags[i] = tag
			delete(partitionAt, slot)
		}
	}
	return tags
}

// partitionsOf returns the number of partitions under which a key was named.
func partitionsOf(key string) int {
	_, tag, _ := strings.Cut(key, "{")
	if strings.Contains(tag, ":") { // another key, whose slot this one shares
		return 0
	}
	count, _, _ := strings.Cut(tag, "-")
	if n, _ := strconv.Atoi(count); n <= Max {
		return n
	}
	return 0
}

// familyOf returns the "<kind>:<name>" of a key that begins with a namespace's Prefix.
func familyOf(key string) string {
	parts := strings.SplitN(key, ":", 4)
	return parts[1] + ":" + parts[2]
}

// covers reports whether the key may still have its previous name.
func (m *Move) covers(key string) bool {
	return m.Left == nil || slices.Contains(m.Left, familyOf(key))
}

// parsePartitioning reads a record: "<changed> <partitions>", and during a move also
// "<from> <began>" and what is left. After a move "<from>" stays. An empty record is
// a namespace without partitions.
func parsePartitioning(record string) (*Partitioning, error) {
	if record == "" {
		return &Partitioning{}, nil
	}
	fields := strings.Fields(record)
	var numbers [4]int64
	sound := len(fields) >= 2
	for i, field := range fields[:min(len(fields), len(numbers))] {
		n, err := strconv.ParseInt(field, 10, 64)
		numbers[i], sound = n, sound && err == nil && n >= 0
	}
	changed, to, from, began := numbers[0], numbers[1], numbers[2], numbers[3]
	if !sound || max(to, from) > Max {
		return nil, fmt.Errorf("its record of them is unreadable: %.100q", record)
	}
	p := &Partitioning{Partitions: int(to), changed: changed, tags: partitionTags(int(to))}
	if len(fields) == 3 {
		p.before = new(int(from))
	} else if len(fields) > 3 {
		p.Move = &Move{From: int(from), Began: time.UnixMicro(began), tags: partitionTags(int(from))}
		if len(fields) > len(numbers) {
			p.Move.Left = fields[len(numbers):]
		}
	}
	return p, nil
}

// Tagged returns the keys with their tags. A key's partition depends on what follows its last colon.
func (p *Partitioning) Tagged(keys []string) []string { return tagged(p.tags, keys) }

// Tagged is [Partitioning.Tagged] before the move.
func (m *Move) Tagged(keys []string) []string { return tagged(m.tags, keys) }

func tagged(tags, keys []string) []string {
	if len(tags) == 0 {
		return keys
	}
	placed := make([]string, len(keys))
	for i, key := range keys {
		placed[i] = key + pickTag(tags, ValueHash(key[strings.LastIndexByte(key, ':')+1:]))
	}
	return placed
}

// Slots returns the slot of each partition.
func (p *Partitioning) Slots() []int {
	slots := make([]int, len(p.tags))
	for i, tag := range p.tags {
		slots[i] = deployment.HashSlot(tag)
	}
	return slots
}
