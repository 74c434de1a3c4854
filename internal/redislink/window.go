package redislink

import "time"

const (
	// Two batches in flight keep a near Redis busy, and batches large. More join
	// them where the round trip, rather than Redis's work, makes replies slow.
	usualSenders = 2
	maxSenders   = 8
	minSenderGap = time.Millisecond
	// Light batches that are this late are not waited for, whatever the cause.
	lateSenderGap = 15 * time.Millisecond
)

// A window says how many batches may be in flight to one node.
type window struct {
	base    time.Duration // a round trip without waiting in Redis; 0 until one is seen
	latency time.Duration // of late
}

// sample notes a round trip. A slow one raises base only if it was unloaded, since Redis's work may explain any other.
func (w *window) sample(took time.Duration, unloaded bool) {
	const smoothing = 8
	switch {
	case w.base == 0:
		w.base, w.latency = took, took
	case took < w.base:
		w.base = took
	case unloaded:
		w.base += (took - w.base) / smoothing
	}
	w.latency += (took - w.latency) / smoothing
}

// size is how many batches to keep in flight so that, at any moment, usualSenders of
// them are inside Redis and the rest on the wire.
func (w *window) size() int {
	inRedis := max(w.latency-w.base, 1)
	return int(min(max(usualSenders*w.latency/inRedis, usualSenders), maxSenders))
}

// admits reports whether a batch of the queued jobs may join the usual number in flight.
func (w *window) admits(batches, weight, queued int, sinceLast time.Duration) bool {
	if batches < w.size() { // spread over the round trip, so that no call waits long for the next
		return queued >= maxBatchWeight || sinceLast >= max(w.base/maxSenders, minSenderGap)
	}
	return batches < maxSenders && sinceLast >= lateSenderGap && weight < w.size()*maxBatchWeight
}
