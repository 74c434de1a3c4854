package policy

import (
	_ "embed"
	"fmt"
	"path"
	"regexp"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // for a machine without zone files
)

// zoneNames lists the zones that a rule may name, since package time cannot, and
// since what it loads depends on the machine: "localtime", "right/UTC", or another
// letter case. It leaves out old names without an area, of which "EST" and others
// ignore summer time. To renew it:
//
//	unzip -Z1 "$(go env GOROOT)/lib/time/zoneinfo.zip" | grep -E '/|^(UTC|GMT)$' | LC_ALL=C sort >zones.txt
//
//go:embed zones.txt
var zoneNames string

var zonesByFolded = sync.OnceValue(func() map[string]string {
	zones := map[string]string{}
	for name := range strings.FieldsSeq(zoneNames) {
		zones[foldZone(name)] = name
	}
	return zones
})

func foldZone(name string) string {
	return strings.ToLower(strings.Join(strings.Fields(strings.ReplaceAll(name, "_", " ")), ""))
}

var utcOffset = regexp.MustCompile(`^(utc|gmt)?[-+−]\d`)

// loadZone ignores case and spaces. The empty name is UTC.
func loadZone(name string) (*time.Location, error) {
	const example = `an IANA name such as "Europe/Berlin" or "UTC"`
	switch folded := foldZone(name); {
	case name == "":
		return time.UTC, nil
	case zonesByFolded()[folded] != "":
		return time.LoadLocation(zonesByFolded()[folded])
	case folded == "local":
		return nil, fmt.Errorf("%q could differ between replicas: write %s", name, example)
	case utcOffset.MatchString(folded):
		return nil, fmt.Errorf("%q is an offset, which does not follow summer time: write %s", name, example)
	}
	return nil, fmt.Errorf("%.100q is not %s%s", name, example, suggestZone(name))
}

// suggestZone also finds a city that lacks its area, or has the wrong one.
func suggestZone(name string) string {
	zones := strings.Fields(zoneNames)
	for _, zone := range zones {
		if foldZone(path.Base(zone)) == foldZone(path.Base(name)) {
			return fmt.Sprintf("; did you mean %q?", zone)
		}
	}
	if !strings.ContainsAny(name, `/\`) { // an abbreviation is close to "UTC" or "GMT", and means neither
		return ""
	}
	return suggest(name, zones)
}
