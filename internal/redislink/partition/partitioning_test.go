package partition

import (
	"fmt"
	"slices"
	"testing"

	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestPartitionsAreSpreadEvenlyOverTheSlots(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ partitions, masters int }{{1, 1}, {3, 3}, {12, 3}, {12, 4}, {35, 7}, {Max, 4}} {
		shares := make([]int, c.masters)
		for _, tag := range partitionTags(c.partitions) {
			shares[deployment.HashSlot(tag)*c.masters/deployment.SlotCount]++
			expect.Equal(t, "the number in "+tag, partitionsOf("pg:r1:rule:hash"+tag), c.partitions)
		}
		expect.Equal(t, fmt.Sprint(c), shares, slices.Repeat([]int{c.partitions / c.masters}, c.masters))
	}
	expect.Equal(t, "an adjustment's ID", partitionsOf("12-a:r1:rule:id{12-a:r1:rule:hash}"), 0)
}

// Stored keys depend on these.
func TestPartitionTagsNeverChange(t *testing.T) {
	t.Parallel()
	p, err := parsePartitioning("1 3")
	expect.NoError(t, err)
	expect.Equal(t, "tags", p.tags, []string{"{3-7pu}", "{3-9i1}", "{3-frv}"})
	expect.Equal(t, "the hash", ValueHash("alice"), 1596874825)
}

func TestAnUnreadableRecordOfPartitionsIsAnError(t *testing.T) {
	t.Parallel()
	for _, record := range []string{"6", "1 six", "1 -6", "1 6 three", "1 16385", "1 6 16385 1", " "} {
		if _, err := parsePartitioning(record); err == nil {
			t.Errorf("%q was read", record)
		}
	}
}
