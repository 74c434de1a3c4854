package locktest

import (
	"strconv"
	"time"

	"github.com/protoguard/protoguard/lock"
)

func exclusion(r *rig) {
	r.expect(0)
	a, token := r.holder(1)
	r.acquire(r.claim(1, 0), lock.Absent)
	r.renew(r.claim(1, 0), lock.Absent)
	r.release(r.claim(1, 0), false)
	r.expect(1, a)
	if e := r.inspect().Holders[0]; e.Token != token || e.Age < 0 || e.Age > long/2 || e.ExpiresIn < long/2 || e.ExpiresIn > long {
		r.Errorf("the holder is %+v, want token %d and a fresh lease of %v", e, token, long)
	}
	r.release(a, true)
	r.expect(0)
	r.holder(1)
}

func locksAreApart(r *rig) {
	r.holder(1)
	for _, id := range []lock.ID{
		{Name: r.id.Name, Hash: "aAAAAAAAAAAAAAAAAAAAAA"},
		{Name: r.id.Name + ":", Hash: r.id.Hash},
		{Name: r.id.Name + "%3A", Hash: r.id.Hash},
		{Name: r.id.Name + "{口座}'*\n", Hash: r.id.Hash},
	} {
		r.id = id
		c, _ := r.holder(1)
		r.expect(1, c)
	}
}

func permits(r *rig) {
	a, _ := r.holder(3)
	b, _ := r.holder(3)
	c, _ := r.holder(3)
	r.acquire(r.claim(3, 0), lock.Absent)
	d, e := r.waiter(3), r.waiter(3)
	r.release(b, true)
	r.expect(3, a, c, d, e)
}

func ownPermitsDecide(r *rig) {
	strict, _ := r.holder(1)
	a, _ := r.holder(3)
	r.acquire(r.claim(2, 0), lock.Absent)
	b, _ := r.holder(3)
	r.acquire(r.claim(3, 0), lock.Absent)
	r.expect(3, strict, a, b)
}

// Each free permit goes to the earliest waiter that may have it, with a token above all before.
func waitersDoNotBlockOthers(r *rig) {
	a, _ := r.holder(2)
	b, _ := r.holder(2)
	one, two := r.waiter(1), r.waiter(2)
	c, last := r.holder(3)
	three, alsoTwo, alsoThree := r.waiter(3), r.waiter(2), r.waiter(3)
	handOver := func(from, to lock.Claim) {
		r.Helper()
		r.release(from, true)
		token := r.renew(to, lock.Held).Token
		if token <= last {
			r.Errorf("token %d follows %d", token, last)
		}
		last = token
	}
	handOver(a, three)
	handOver(b, alsoThree)
	r.expect(3, c, three, alsoThree, one, two, alsoTwo)
	r.release(c, true)
	handOver(three, two)
	handOver(alsoThree, alsoTwo)
	r.release(two, true)
	handOver(alsoTwo, one)
	r.expect(1, one)
}

func repeatedAcquire(r *rig) {
	a, token := r.holder(1)
	if again := r.acquire(a, lock.Held); again.Token != token {
		r.Errorf("the token changed from %d to %d", token, again.Token)
	}
	b, c := r.waiter(1), r.waiter(1)
	r.acquire(b, lock.Queued)
	r.expect(1, a, b, c)
}

func repeatedRelease(r *rig) {
	a, _ := r.holder(1)
	b := r.waiter(1)
	r.release(a, true)
	r.release(a, false)
	r.release(a, false)
	r.renew(a, lock.Absent)
	r.expect(1, b)
}

func firstComeFirstServed(r *rig) {
	holder, token := r.holder(1)
	var queue []lock.Claim
	for i := range 12 {
		c := r.claim(1, 100)
		if place := r.acquire(c, lock.Queued); place.Ahead != i {
			r.Errorf("waiter %d has %d ahead", i, place.Ahead)
		}
		queue = append(queue, c)
	}
	if e := r.inspect().Queue[0]; e.Token != 0 {
		r.Errorf("a waiter shows the token %d", e.Token)
	}
	r.renew(queue[1], lock.Queued) // keeps its place
	r.release(queue[0], true)      // gives up
	for _, next := range queue[1:] {
		r.release(holder, true)
		r.acquire(r.claim(1, 0), lock.Absent)
		place := r.renew(next, lock.Held)
		if place.Token <= token {
			r.Errorf("token %d follows %d", place.Token, token)
		}
		holder, token = next, place.Token
	}
}

func queueIsBounded(r *rig) {
	a, _ := r.holder(1)
	b, c, d := r.claim(1, 2), r.claim(1, 2), r.claim(1, 2)
	r.acquire(b, lock.Queued)
	r.acquire(c, lock.Queued)
	if place := r.acquire(r.claim(1, 2), lock.Absent); place.Ahead != 2 {
		r.Errorf("the refused claim has %d ahead, want 2", place.Ahead)
	}
	r.release(b, true)
	r.acquire(d, lock.Queued)
	r.expect(1, a, c, d)
}

func handOverKeepsExpiry(r *rig) {
	a, _ := r.holder(1)
	b := r.claim(1, 1)
	b.Lease = 10 * long
	r.acquire(b, lock.Queued)
	r.renew(b, lock.Queued)
	r.release(a, true)
	r.expect(1, b)
	if left := r.inspect().Holders[0].ExpiresIn; left < long/2 || left > long {
		r.Errorf("after the hand-over %v are left, want the rest of the QueueLease, %v", left, long)
	}
	r.renew(b, lock.Held)
	if left := r.inspect().Holders[0].ExpiresIn; left < 9*long {
		r.Errorf("after a renewal %v are left, want the Lease, %v", left, b.Lease)
	}
}

// Messages may be lost, as they are while a subscription starts, but not all.
func handOverIsAnnounced(r *rig) {
	holder, _ := r.holder(1)
	last := r.claim(1, 0)
	bystander, stop := r.store.Watch(last.Owner)
	defer stop()
	if bystander == nil {
		r.Skip("the store leaves waiters to poll")
	}
	r.Await("a hand-over to be announced", func() (heard bool) {
		next := r.waiter(1)
		wake, stop := r.store.Watch(next.Owner)
		r.release(holder, true)
		token := r.renew(next, lock.Held).Token
		select {
		case message := <-wake:
			heard = true
			if told, err := strconv.ParseInt(message, 10, 64); err == nil && told != token {
				r.Errorf("the waiter was told token %d, but has %d", told, token)
			}
		case <-time.After(10 * brief):
		}
		stop()
		holder = next
		return heard
	})
	select {
	case message := <-bystander:
		if _, err := strconv.ParseInt(message, 10, 64); err == nil {
			r.Errorf("a bystander was told token %s", message)
		}
	default:
	}
}

func lapsedHolder(r *rig) {
	a := r.claim(2, 0)
	a.Lease, a.QueueLease = brief, brief
	b, _ := r.holder(2)
	r.acquire(a, lock.Held)
	c := r.claim(2, 1)
	_, err := r.store.Acquire(r.Context(), c) // queued, unless the machine is slow
	r.Must(err)
	r.awaitLapse(a)
	r.acquire(r.claim(2, 0), lock.Absent)
	r.renew(c, lock.Held)
	r.renew(a, lock.Absent)
	r.release(a, false)
	r.expect(2, b, c)
}

func lapsedWaiter(r *rig) {
	a, _ := r.holder(1)
	dead := r.claim(1, 1)
	dead.QueueLease = brief
	r.acquire(dead, lock.Queued)
	b := r.waiter(1)
	r.awaitLapse(dead)
	r.release(a, true)
	r.expect(1, b)
	r.renew(dead, lock.Absent)
}

func renewNeverShortens(r *rig) {
	a, _ := r.holder(1)
	b := r.waiter(1)
	a.Lease, a.QueueLease, b.Lease, b.QueueLease = brief, brief, brief, brief
	r.renew(a, lock.Held)
	r.renew(b, lock.Queued)
	time.Sleep(2 * brief)
	r.expect(1, a, b)
}

func tokensRise(r *rig) {
	var last int64
	for i := range 20 {
		c := r.claim(1, 0)
		lapse := i%10 == 5
		if lapse {
			c.Lease, c.QueueLease = brief, brief
		}
		token := r.acquire(c, lock.Held).Token
		if token <= last {
			r.Errorf("token %d follows %d", token, last)
		}
		last = token
		if lapse {
			r.awaitLapse(c)
		} else {
			r.release(c, true)
		}
	}
}
