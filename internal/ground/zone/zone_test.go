package zone

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestEveryListedZoneLoadsAsItself(t *testing.T) {
	for name := range strings.FieldsSeq(names) {
		zone, err := Load(name)
		expect.NoError(t, err)
		expect.Equal(t, "zone", zone.String(), name)
	}
}

// Package time prefers the machine's zone files, so no other test would miss the import.
func TestZonesAreLinkedIn(t *testing.T) {
	imports, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{join .Imports " "}}`).Output()
	expect.NoError(t, err)
	expect.Equal(t, "imports time/tzdata", slices.Contains(strings.Fields(string(imports)), "time/tzdata"), true)
}
