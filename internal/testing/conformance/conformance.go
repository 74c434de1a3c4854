// Package conformance has what the stores' conformance suites share. Users' tests
// link those, so they cannot use internal/testing.
package conformance

import (
	"sync"
	"testing"
	"time"
)

// Timeout bounds every wait. It is long, for loaded machines.
const Timeout = 30 * time.Second

// T is one test of a suite.
type T struct{ *testing.T }

// Must ends the test if there is an error.
func (t T) Must(err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Await ends the test unless done reports true within [Timeout].
func (t T) Await(what string, done func() bool) {
	t.Helper()
	for begin := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(begin) > Timeout {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

// AtOnce calls f n times in parallel, and waits for all.
func AtOnce(n int, f func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { f(i) })
	}
	all.Wait()
}
