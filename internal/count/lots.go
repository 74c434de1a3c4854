package count

import (
	"cmp"
	"slices"
)

// A lot is one grant. Calls draw on the grants' two sums alone, so that the script need not
// know the lots. Go shares those sums out among them whenever a lot begins or ends.
type lot struct {
	id          int64 // zero if it can no longer be told from others
	expires     int64 // a time, withPeriod or never
	units, left int64
}

const (
	// withPeriod is the expiry of a lot among the ending grants.
	withPeriod = 0
	// maxLots keeps a value small. Past it, lots that expire close together become one.
	maxLots = 32
)

// shareOut brings the lots in line with the sums, and ends those that have expired.
func (g *grants) shareOut(at int64) {
	g.share(never, g.lasting)
	// Calls have drawn on the ending grants first, but a lot that expires sooner was to come before those.
	drawn := -g.ending
	for _, l := range g.lots {
		drawn += l.left * bit(l.expires == withPeriod)
	}
	for i := range g.lots {
		if l := &g.lots[i]; drawn > 0 && l.expires != withPeriod && l.expires < g.endsAt {
			n := move(&g.lasting, &g.ending, min(drawn, l.left))
			move(&g.drawnEnding, &g.drawnLasting, n)
			l.left, drawn = l.left-n, drawn-n
		}
	}
	g.share(withPeriod, g.ending)

	g.lotsDue = never
	for i := range g.lots {
		switch l := &g.lots[i]; {
		case l.expires == withPeriod:
		case l.expires <= at:
			if g.lasting, l.left = g.lasting-l.left, 0; g.heldDrawn+g.formerDrawn > 0 {
				g.lotsDue = min(g.lotsDue, l.expires) // a running call may yet give back units of it
			}
		default:
			g.lotsDue = min(g.lotsDue, l.expires)
		}
	}
}

// share makes the ending lots, or else the lasting ones, add up to sum. Units are taken from the
// first lots, and go back to the last that were drawn on.
func (g *grants) share(kind, sum int64) {
	ofKind := func(l *lot) bool { return (l.expires == withPeriod) == (kind == withPeriod) }
	for i := range g.lots {
		sum -= g.lots[i].left * bit(ofKind(&g.lots[i]))
	}
	for i := range g.lots {
		if l := &g.lots[i]; ofKind(l) && sum < 0 {
			move(&l.left, &sum, -sum)
		}
	}
	for i := range slices.Backward(g.lots) {
		if l := &g.lots[i]; ofKind(l) && sum > 0 {
			move(&sum, &l.left, l.units-l.left)
		}
	}
	if sum > 0 {
		g.insert(lot{expires: kind, units: sum, left: sum})
	}
}

// insert keeps the lots in the order of their expiry, and otherwise of their age.
func (g *grants) insert(l lot) {
	if len(g.lots) >= maxLots {
		g.dropUsedLots()
	}
	if len(g.lots) >= maxLots {
		g.mergeClosestLots()
	}
	g.lots = append(g.lots, l)
	slices.SortStableFunc(g.lots, func(a, b lot) int { return cmp.Compare(a.expires, b.expires) })
}

// dropUsedLots is for when no refund can return to them.
func (g *grants) dropUsedLots() {
	g.lots = slices.DeleteFunc(g.lots, func(l lot) bool { return l.left == 0 })
}

// mergeClosestLots gives the merged lot the later expiry, so that the customer loses nothing.
func (g *grants) mergeClosestLots() {
	closest, least := 0, int64(never)
	for i := range len(g.lots) - 1 {
		a, b := g.lots[i].expires, g.lots[i+1].expires
		if gap := b - a; gap < least && (a == withPeriod) == (b == withPeriod) {
			closest, least = i, gap
		}
	}
	first, second := g.lots[closest], &g.lots[closest+1]
	second.id, second.units, second.left = 0, min(second.units+first.units, MaxUnits), second.left+first.left
	g.lots = slices.Delete(g.lots, closest, closest+1)
}

// grant adds a lot, and returns how many of its units fitted.
func (g *grants) grant(a *Adjustment, at int64) int64 {
	g.shareOut(at)
	l := lot{id: a.Grant, expires: withPeriod, units: max(min(a.Units, MaxUnits-g.total()), 0)}
	if l.left = l.units; a.Change == Granting {
		g.ending, g.late = g.ending+l.units, min(g.late+l.units, MaxUnits) // late only counts while overdue
	} else {
		g.lasting, l.expires = g.lasting+l.units, cmp.Or(a.Expires, never)
	}
	g.insert(l)
	g.payDebts()
	g.shareOut(at)
	return l.units
}

// revoke ends a lot now, and returns what was left of it.
func (g *grants) revoke(id, at int64) (units int64) {
	g.shareOut(at)
	i := slices.IndexFunc(g.lots, func(l lot) bool { return l.id == id })
	if i < 0 {
		return 0
	}
	l := g.lots[i]
	if g.lots = slices.Delete(g.lots, i, i+1); l.expires == withPeriod {
		// As a lasting lot that has expired, it also takes what running calls give back of it.
		move(&g.ending, &g.lasting, l.left)
		move(&g.drawnEnding, &g.drawnLasting, l.units-l.left)
		g.late, l.expires = min(g.late, g.ending), at
	}
	l.expires = min(l.expires, at)
	g.insert(l)
	g.shareOut(at)
	return l.left
}
