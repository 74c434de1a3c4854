// Package wake delivers a store's notifications to the waiters in this process.
package wake

import (
	"slices"
	"sync"
)

// Topics holds the channels that listen to each topic. Its owner's mutex guards it.
type Topics[K comparable] map[K][]chan string

// Listen returns a channel that gets the topic's messages until stop is called.
// Both lock mu, the owner's mutex.
func (t Topics[K]) Listen(mu *sync.Mutex, topic K) (wake <-chan string, stop func()) {
	ch := make(chan string, 1)
	mu.Lock()
	defer mu.Unlock()
	t[topic] = append(t[topic], ch)
	return ch, func() {
		mu.Lock()
		defer mu.Unlock()
		if rest := slices.DeleteFunc(t[topic], func(c chan string) bool { return c == ch }); len(rest) > 0 {
			t[topic] = rest
		} else {
			delete(t, topic)
		}
	}
}

// Notify never blocks: a listener that has not read its last message misses this
// one. The caller holds the owner's mutex.
func (t Topics[K]) Notify(topic K, message string) {
	for _, ch := range t[topic] {
		select {
		case ch <- message:
		default:
		}
	}
}
