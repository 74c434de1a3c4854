package limiter_test

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

var update = flag.Bool("update", false, "redraw the picture in the documentation")

// The picture in docs/rate-limits.md is what the limiter really admits.
func TestPictureIsCurrent(t *testing.T) {
	const path, left, pixelsPerSecond = "../../docs/images/algorithms.svg", 150, 19.0
	arrivals := []time.Duration{0}
	for _, burst := range []struct{ from, to float64 }{{7, 13}, {24, 30}} {
		for at := burst.from; at < burst.to; at += 0.25 {
			arrivals = append(arrivals, time.Duration(at*float64(time.Second)))
		}
	}

	var svg strings.Builder
	svg.WriteString(`<svg xmlns="http://www.w3.org/2000/svg" width="860" height="270" font-family="sans-serif" font-size="13">
<rect width="860" height="270" fill="#fff"/>
<text x="12" y="22">The same 49 calls against a limit of 10 per 10s. Tall green: admitted. Short grey: refused.</text>
`)
	for s := 0; s <= 30; s += 5 {
		x := left + float64(s)*pixelsPerSecond
		fmt.Fprintf(&svg, `<path d="M%g 40V240" stroke="#eee"/><text x="%g" y="258" text-anchor="middle" fill="#555">%ds</text>`+"\n", x, x, s)
	}
	for row, name := range []string{"Fixed window", "Sliding window", "Token bucket", "Leaky bucket"} {
		start := time.Unix(1e9, 0)
		now, y, admitted := start, 80+50*row, 0
		lim := ratelimit.New(nil, ratelimit.Options{Now: func() time.Time { return now }})
		var green, grey strings.Builder
		for _, at := range arrivals {
			now = start.Add(at)
			d, err := lim.Allow(t.Context(), newRule(allAlgorithms[row], 10, 10*time.Second), "")
			expect.NoError(t, err)
			if x := left + at.Seconds()*pixelsPerSecond; d.Allowed {
				admitted++
				fmt.Fprintf(&green, "M%g %dv-28", x, y)
			} else {
				fmt.Fprintf(&grey, "M%g %dv-9", x, y)
			}
		}
		fmt.Fprintf(&svg, `<text x="12" y="%d">%s</text><text x="750" y="%[1]d">%[3]d admitted</text>
<path d="%s" stroke="#1a7f37" stroke-width="3"/>
<path d="%s" stroke="#aaa" stroke-width="3"/>
`, y-8, name, admitted, &green, &grey)
	}
	svg.WriteString("</svg>\n")

	if *update {
		expect.NoError(t, os.WriteFile(path, []byte(svg.String()), 0o600))
	}
	if drawn, err := os.ReadFile(path); err != nil || string(drawn) != svg.String() {
		t.Errorf("the picture is out of date (%v): run go test ./internal/limiter -run Picture -update", err)
	}
}
