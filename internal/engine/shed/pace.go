package shed

import (
	"hash/fnv"
	"time"
)

const (
	// normalPeriod is how long it takes for a change in a method's times to become normal.
	normalPeriod = 30 * time.Second
	warmUp       = 2 * time.Second
)

// A Pace is how long one method's calls take. Its Shedder's mutex guards it.
type Pace struct {
	// recent is of the latest calls, and normal of the successes over a long time, leaving out
	// those below harmlessTime.
	recent, normal       average
	successes            int
	firstAt, succeededAt time.Duration
	// longest is the longest recent time of the keys with one hash. With it, one key's slow
	// jobs do not make the other keys' deadlines look too short.
	longest [128]time.Duration
}

type average struct{ mean, deviation time.Duration }

func (a *average) add(took time.Duration, weight float64) {
	if a.mean == 0 {
		a.mean = took
	}
	a.deviation += time.Duration(weight * float64((took-a.mean).Abs()-a.deviation))
	a.mean += time.Duration(weight * float64(took-a.mean))
}

func (p *Pace) longestOf(key string) *time.Duration {
	h := fnv.New32a()
	_, _ = h.Write([]byte(key))
	return &p.longest[h.Sum32()%uint32(len(p.longest))]
}

func (p *Pace) add(key string, took time.Duration) {
	p.recent.add(took, 1.0/16)
	longest := p.longestOf(key)
	*longest = max(took, *longest-*longest/8)
}

func (p *Pace) succeeded(now, took time.Duration) {
	if p.successes++; p.successes == 1 {
		p.firstAt = now
	}
	p.normal.add(took, min(max(1/float64(p.successes), float64(now-p.succeededAt)/float64(normalPeriod)), 1))
	p.succeededAt = now
}

// warm reports whether the normal time can be trusted.
func (p *Pace) warm() bool { return p.successes >= windowCalls && p.succeededAt-p.firstAt >= warmUp }

// slow is the time from which a call is slower than normal.
func (p *Pace) slow() time.Duration { return p.normal.mean*3/2 + p.normal.deviation }

// need is the time that a call should have left when it starts.
func (p *Pace) need(key string) time.Duration {
	return min(p.recent.mean+p.recent.mean/8+p.recent.deviation, 2**p.longestOf(key))
}
