// Package expect has the assertions that all tests share.
package expect

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"testing"
	"time"
)

// Timeout bounds every wait in a test. It is long, for loaded machines.
const Timeout = time.Minute

// Rounds returns long if the environment has CI=true, and else short. It keeps the
// suite quick for a developer, and thorough in CI.
func Rounds[T any](short, long T) T {
	if os.Getenv("CI") == "true" {
		return long
	}
	return short
}

// NoError ends the test if there is an error.
func NoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Equal fails the test unless got equals want.
func Equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// Await ends the test unless done reports true within [Timeout].
func Await(t testing.TB, what string, done func() bool) {
	t.Helper()
	for begin := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Since(begin) > Timeout {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// Eventually is [Await] for a condition that speaks for itself.
func Eventually(t testing.TB, done func() bool) {
	t.Helper()
	Await(t, "the condition", done)
}

// Retry is [Await] for code that has no test at hand. It calls check until that
// succeeds, and otherwise returns its last error.
func Retry(what string, check func(ctx context.Context) error) error {
	for begin := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		err := check(context.Background())
		if err == nil {
			return nil
		}
		if time.Since(begin) > Timeout {
			return fmt.Errorf("waiting for %s: %w", what, err)
		}
	}
}
