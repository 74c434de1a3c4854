package shed

import (
	"math"
	"time"
)

const (
	// Unlimited is the limit of a back end that shows no sign of overload.
	Unlimited = math.MaxInt32
	// headroom is how far the limit lies above the capacity. The back end is then never idle, and
	// a rise in its capacity shows.
	headroom = 1.17
	// probeDepth is how far below the capacity a probe runs.
	probeDepth = 0.75
	// plunge is the most by which one step divides the limit.
	plunge = 8
	// The pause between probes is this many times their length, which bounds what they cost.
	probePause = 12
	// A limit that has held no call back for this long is lifted.
	quietTime = 10 * time.Second
)

type phase uint8

const (
	open    phase = iota // no limit but the rule's max
	probing              // below the capacity, to see how long calls take without a crowd
	holding              // just above the capacity
)

// A control finds how many calls the back end can work on at once: its capacity.
//
// If n calls at once take r times as long as they would without a crowd, the capacity is n/r.
// The time without a crowd, the base, comes only from probes, which lower the limit until calls
// stop getting faster. So the base cannot drift up with the load, and a back end that is slow for
// another reason keeps its limit. Probes run only while calls are held back anyway.
type control struct {
	least, most int
	// observes says that the limit is not enforced, so that no probe is possible.
	observes bool

	phase  phase
	limit  int
	onset  onset
	health health

	cohort cohort
	shape  shape

	capacity, base float64
	// margin is the relative error of the base.
	margin float64
	// probedCapacity is what the latest probe found.
	probedCapacity float64
	// above is what the running probe is compared with. It is guessed if there was no limit then.
	above   load
	guessed bool
	// fastest is the time of the fastest call without a crowd.
	fastest float64
	// roomy counts the cohorts in a row that met no crowd.
	roomy int

	probeBegan, nextProbe, pressedAt time.Duration
}

// A load is how calls fared while so many ran at once.
type load struct{ running, cost, fastest float64 }

// pressed notes that the limit has held a call back.
func (c *control) pressed(now time.Duration) { c.cohort.pressed, c.pressedAt = true, now }

// started notes a call that makes running calls in all, and returns its cohort or zero.
func (c *control) started(now time.Duration, running int, p *Pace) (cohort uint64) {
	if c.phase == open && !c.observes && c.least != c.most && c.health.swamped(now, p, c.onset.rate) && running >= smallestPile {
		c.stem(now, running, p)
	}
	if c.phase == open || c.observes {
		c.onset.started++
		return 0
	}
	if c.cohort.full || running > c.limit {
		return 0
	}
	least := c.limit
	if c.phase == holding && c.roomy == 0 { // the first calls under a raised limit find the back end idle
		least *= 2
	}
	c.cohort.join(now, least, c.shape)
	return c.cohort.id
}

// ended notes the end of a call, which leaves running calls.
func (c *control) ended(now time.Duration, running int, t *Ticket, outcome Outcome) {
	if c.phase == open || c.observes {
		c.onset.ended++
		c.onset.window.add(now-t.began, outcome)
		if r, full := c.onset.read(now, running); full {
			c.watch(r)
		}
		return
	}
	if t.cohort == c.cohort.id {
		c.cohort.leave(t.since, now-t.began, outcome)
	}
	if !c.cohort.complete(now, c.shape, now < c.health.excusedUntil) {
		return
	}
	if c.cohort.calls < fewestCalls/2 {
		c.setLimit(float64(c.limit))
		return
	}
	if c.shape.learn(&c.cohort.tally); c.phase == probing {
		c.endProbe(now)
	} else {
		c.adjust(now)
	}
}

// liftIfQuiet removes a limit that is no longer needed, so that it cannot meet a later burst.
func (c *control) liftIfQuiet(now time.Duration) {
	if c.phase != open && now-c.pressedAt > quietTime+seconds(10*c.shape.long) {
		c.lift(now)
	}
}

func (c *control) lift(now time.Duration) {
	c.phase, c.onset = open, onset{from: now, usualLate: c.onset.usualLate}
	c.setLimit(Unlimited)
}

// watch sets a first limit if r shows overload.
func (c *control) watch(r reading) {
	before, overloaded := c.onset.overloaded(r)
	// The rule's max keeps calls from piling up, but may itself be far too high.
	atMost := c.cohort.pressed && r.running >= c.most-1 && r.mean() >= harmlessTime && !c.observes
	if c.cohort.pressed = false; c.phase != open || c.least == c.most || !overloaded && !atMost {
		return
	}
	seen := load{min(r.rate*r.mean(), float64(r.running+1)), r.cost(), r.fastest}
	c.shape, c.pressedAt, c.base, c.fastest = shape{r.spread(), r.mean()}, r.at, 0, before.fastest
	switch {
	case c.observes:
		c.phase = holding
		c.setLimit(headroom * r.rate * before.mean())
	case overloaded && r.hopeless():
		c.probe(r.at, seen, seen.running/plunge)
	case overloaded && r.inflow > 1.5: // no time for small steps
		c.probe(r.at, seen, min(max(r.rate*before.mean(), seen.running/plunge), seen.running/2))
	default:
		c.probe(r.at, seen, seen.running*probeDepth/headroom)
	}
}

// stem sets a first limit for a back end that is swamped, from how many calls it is getting done.
func (c *control) stem(now time.Duration, running int, p *Pace) {
	age, normal := (now - c.health.pile.began).Seconds(), p.normal.mean.Seconds()
	rate := max(float64(c.health.pile.slow)/age, c.onset.rate)
	c.shape, c.pressedAt, c.base = shape{c.onset.queue.foot.spread(), normal}, now, 0
	c.probe(now, load{running: float64(running), cost: float64(running) / rate}, max(rate*normal/2, harmlessRunning/2))
}

// probe lowers the limit, to compare with how calls fared above it.
func (c *control) probe(now time.Duration, above load, limit float64) {
	if c.phase != probing {
		c.probeBegan, c.guessed, c.phase = now, c.phase == open, probing
	}
	c.above = above
	c.setLimit(math.Floor(limit))
}

func (c *control) endProbe(now time.Duration) {
	limit, cost, noise := float64(c.limit), c.cohort.cost(), c.cohort.noise(c.shape)
	seen := load{limit, cost, c.cohort.fastest}
	// Calls are still crowded if they have become faster nearly in proportion. Behind a queue, the
	// fastest call shows that with less noise than the mean.
	fewer := c.above.running / limit
	expected := max(math.Pow(fewer, 0.75), 0.85*fewer)
	queued := seen.fastest > max(c.cohort.mean()/4, 5*c.fastest) && c.above.fastest/seen.fastest > math.Sqrt(expected)
	// While calls still miss their deadlines, a smaller gain will do.
	late := c.cohort.lateShare() > 0.1 && (c.guessed || c.above.cost/cost > math.Sqrt(fewer))
	switch {
	case c.limit == c.least:
	case c.cohort.hopeless():
		c.probe(now, seen, limit/plunge)
		return
	case c.cohort.pressed && expected > 1 && (queued || late || c.above.cost/cost > expected*(1+noise)):
		step := 0.5
		if queued { // leave out the share of a call's time that is spent queueing
			step = min(max(1-(seen.fastest-c.fastest)/c.cohort.mean(), 0.25), step)
		}
		c.base, c.guessed = 0, false
		c.probe(now, seen, max(limit*step, min(limit-1, 2))) // 1 only after 2
		return
	}
	c.fastest, c.guessed = seen.fastest, false
	if math.Abs(math.Log(cost/c.base)) < 3*noise {
		cost = (cost + c.base) / 2
	}
	// A base that is too low starves the back end, and one that is too high only adds a little delay.
	c.margin = min(c.cohort.noise(shape{}), 0.25)
	cost *= 1 + c.margin/2
	c.base, c.onset.usualLate = cost, min(c.cohort.lateShare(), 0.6)
	c.capacity = min(c.above.running*min(cost/c.above.cost, 1), 4*limit)
	if c.cohort.hopeless() {
		c.capacity = limit
	}
	c.capacity = max(c.capacity, limit)
	c.phase, c.probedCapacity, c.roomy = holding, c.capacity, 0
	if c.limit <= 2 { // the back end may have recovered on the way down, so be quick to rise
		c.roomy = 1
	}
	c.nextProbe = now + probePause*(now-max(c.cohort.began, c.probeBegan))
	c.hold()
}

// adjust follows the capacity between probes, and starts one when the base is in doubt.
func (c *control) adjust(now time.Duration) {
	limit, cost, noise := float64(c.limit), c.cohort.cost(), c.cohort.noise(c.shape)
	slowdown, doubt := cost/c.base, 1.2+2*noise
	capacity := limit / max(slowdown, 1)
	crowded := slowdown > 1.07
	switch {
	case !c.cohort.pressed:
		c.setLimit(limit)
	case c.cohort.hopeless():
		c.probe(now, load{limit, cost, c.cohort.fastest}, limit/2)
	case slowdown < 1/doubt: // the base is at most this, and the next crowd starts a probe
		c.base, c.nextProbe = cost, now
		c.capacity = max(c.capacity, limit/headroom)
		c.hold()
	case capacity < c.capacity/doubt && c.roomy == 0, crowded && (now >= c.nextProbe || capacity > c.probedCapacity*doubt):
		if capacity > c.capacity/doubt { // one cohort is noisier than the estimate
			cost = math.Sqrt(cost * c.base * limit / c.capacity)
		}
		c.probe(now, load{limit, cost, c.cohort.fastest}, probeDepth*min(c.capacity, limit/headroom))
	case crowded:
		c.roomy = 0
		c.capacity += (capacity - c.capacity) / (1 + 15*noise)
		c.hold()
	default:
		c.capacity += (capacity - c.capacity) / (1 + 15*noise)
		if c.roomy++; c.roomy > 1 {
			c.capacity = 1.5 * capacity
		}
		c.hold()
	}
}

// hold sets the limit from the capacity, and errs upward where that is uncertain.
func (c *control) hold() {
	c.capacity = min(c.capacity, float64(c.most))
	c.setLimit(max(math.Round(c.capacity*(headroom+1.5*c.margin)), math.Round(c.capacity)+1))
}

// setLimit also begins a new cohort.
func (c *control) setLimit(limit float64) {
	c.limit = int(max(min(limit, float64(c.most)), float64(c.least)))
	c.cohort = cohort{id: c.cohort.id + 1}
}
