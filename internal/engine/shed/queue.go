package shed

import (
	"cmp"
	"container/heap"
	"slices"
)

// A line is a list of tickets, the oldest first. A ticket is in at most one.
type line struct {
	first, last *Ticket
	len         int
}

func (l *line) push(t *Ticket) {
	if t.before = l.last; l.last == nil {
		l.first = t
	} else {
		l.last.after = t
	}
	l.last = t
	l.len++
}

func (l *line) remove(t *Ticket) {
	if t.before == nil {
		l.first = t.after
	} else {
		t.before.after = t.after
	}
	if t.after == nil {
		l.last = t.before
	} else {
		t.after.before = t.before
	}
	t.before, t.after = nil, nil
	l.len--
}

// A queue holds the calls that wait for a slot. The highest priority goes first, and within it
// the key that has the fewest slots. Keys thus share the back end's time, and not its calls.
type queue struct {
	levels []*level // those with waiting calls, the highest first
	shares map[shareID]*share
	len    int
	turns  uint64
}

// A level is the waiting calls of one priority.
type level struct {
	priority int64
	len      int
	// overrun says that calls have waited in vain since the level was last empty.
	overrun       bool
	next, longest shareHeap
}

type shareID struct {
	priority int64
	key      string
}

// A share is one key's calls at one priority: those that wait, and those that have waited and now have a slot.
type share struct {
	id      shareID
	waiting line
	slots   int
	turn    uint64 // when it was last served, or began to wait
	index   [2]int // in the level's two heaps
}

func (q *queue) find(priority int64) (int, bool) {
	return slices.BinarySearchFunc(q.levels, priority, func(l *level, p int64) int { return cmp.Compare(p, l.priority) })
}

func (q *queue) levelOf(t *Ticket) *level {
	at, found := q.find(t.Priority)
	if !found {
		q.levels = slices.Insert(q.levels, at, &level{priority: t.Priority, longest: shareHeap{order: byLength}})
	}
	return q.levels[at]
}

func (q *queue) push(t *Ticket) *level {
	id, l := shareID{t.Priority, t.Key}, q.levelOf(t)
	s := q.shares[id]
	if s == nil {
		s = &share{id: id}
		q.shares[id] = s
	}
	t.share = s
	s.waiting.push(t)
	q.len, l.len = q.len+1, l.len+1
	if s.waiting.len > 1 {
		l.fix(s)
		return l
	}
	q.turns++
	s.turn = q.turns
	heap.Push(&l.next, s)
	heap.Push(&l.longest, s)
	return l
}

// pop gives a slot to the call whose turn it is.
func (q *queue) pop() *Ticket {
	s := q.levels[0].next.shares[0]
	t := s.waiting.first
	q.turns++
	s.slots, s.turn = s.slots+1, q.turns
	q.unlink(t)
	return t
}

// remove takes out a call that gets no slot.
func (q *queue) remove(t *Ticket) {
	q.unlink(t)
	q.forget(t)
}

// release notes that a call no longer has its slot.
func (q *queue) release(t *Ticket) {
	if s := t.share; s != nil {
		if s.slots--; s.waiting.len > 0 {
			q.levelOf(t).fix(s)
		}
		q.forget(t)
	}
}

func (q *queue) unlink(t *Ticket) {
	at, _ := q.find(t.Priority)
	l, s := q.levels[at], t.share
	s.waiting.remove(t)
	q.len, l.len = q.len-1, l.len-1
	switch {
	case l.len == 0:
		q.levels = slices.Delete(q.levels, at, at+1)
	case s.waiting.len == 0:
		heap.Remove(&l.next, s.index[byTurn])
		heap.Remove(&l.longest, s.index[byLength])
	default:
		l.fix(s)
	}
}

func (q *queue) forget(t *Ticket) {
	if s := t.share; s.slots == 0 && s.waiting.len == 0 {
		delete(q.shares, s.id)
	}
	t.share = nil
}

func (l *level) fix(s *share) {
	heap.Fix(&l.next, s.index[byTurn])
	heap.Fix(&l.longest, s.index[byLength])
}

// victim is the call to shed first: the oldest of the key that has most waiting.
func (l *level) victim() *Ticket { return l.longest.shares[0].waiting.first }

// The orders of a shareHeap.
const (
	byTurn = iota
	byLength
)

// A shareHeap implements [heap.Interface].
type shareHeap struct {
	order  int
	shares []*share
}

func (h *shareHeap) Len() int { return len(h.shares) }

func (h *shareHeap) Less(i, j int) bool {
	a, b := h.shares[i], h.shares[j]
	if h.order == byLength {
		return cmp.Or(cmp.Compare(b.waiting.len, a.waiting.len), cmp.Compare(b.slots, a.slots), cmp.Compare(a.turn, b.turn)) < 0
	}
	return cmp.Or(cmp.Compare(a.slots, b.slots), cmp.Compare(a.turn, b.turn)) < 0
}

func (h *shareHeap) Swap(i, j int) {
	h.shares[i], h.shares[j] = h.shares[j], h.shares[i]
	h.shares[i].index[h.order], h.shares[j].index[h.order] = i, j
}

func (h *shareHeap) Push(x any) {
	s := x.(*share)
	s.index[h.order], h.shares = len(h.shares), append(h.shares, s)
}

func (h *shareHeap) Pop() any {
	last := len(h.shares) - 1
	s := h.shares[last]
	h.shares = slices.Delete(h.shares, last, last+1)
	return s
}
