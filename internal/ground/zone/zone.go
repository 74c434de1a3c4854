// Package zone loads time zones by names that mean the same on every machine.
package zone

import (
	_ "embed"
	"fmt"
	"path"
	"regexp"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // for a machine without zone files

	"github.com/protoguard/protoguard/internal/ground/suggest"
)

// names lists the zones that a rule may name. Package time has no such list, and what it
// loads depends on the machine: "localtime", "right/UTC", or another letter case. Old names
// without an area are left out, since "EST" and others ignore summer time. To renew the list:
//
//	unzip -Z1 "$(go env GOROOT)/lib/time/zoneinfo.zip" | grep -E '/|^(UTC|GMT)$' | LC_ALL=C sort >zones.txt
//
//go:embed zones.txt
var names string

var byFolded = sync.OnceValue(func() map[string]string {
	zones := map[string]string{}
	for name := range strings.FieldsSeq(names) {
		zones[fold(name)] = name
	}
	return zones
})

func fold(name string) string {
	return strings.ToLower(strings.Join(strings.Fields(strings.ReplaceAll(name, "_", " ")), ""))
}

var utcOffset = regexp.MustCompile(`^(utc|gmt)?[-+−]\d`)

// Load returns the zone of that name. It ignores case and spaces. The empty name is UTC.
func Load(name string) (*time.Location, error) {
	const example = `an IANA name such as "Europe/Berlin" or "UTC"`
	switch folded := fold(name); {
	case name == "":
		return time.UTC, nil
	case byFolded()[folded] != "":
		return time.LoadLocation(byFolded()[folded])
	case folded == "local":
		return nil, fmt.Errorf("%q could differ between replicas: write %s", name, example)
	case utcOffset.MatchString(folded):
		return nil, fmt.Errorf("%q is an offset, which does not follow summer time: write %s", name, example)
	}
	return nil, fmt.Errorf("%.100q is not %s%s", name, example, suggestZone(name))
}

// suggestZone also finds a city that lacks its area, or has the wrong one.
func suggestZone(name string) string {
	zones := strings.Fields(names)
	for _, zone := range zones {
		if fold(path.Base(zone)) == fold(path.Base(name)) {
			return suggest.DidYouMean(zone)
		}
	}
	if !strings.ContainsAny(name, `/\`) { // an abbreviation is close to "UTC" or "GMT", and means neither
		return ""
	}
	return suggest.Closest(name, zones)
}

// Known reports whether name is exactly that of a zone.
func Known(name string) bool { return len(name) <= 64 && byFolded()[fold(name)] == name }
