package safeguard

import "sync/atomic"

// suspectCalls is how many calls a Suspicion looks at.
const suspectCalls = 100

// A Suspicion is of a mistake in a server's set-up, which only its calls can show. Such a
// mistake shows at once, so only the first calls pay for a look. The zero value is open.
type Suspicion struct{ looks atomic.Int32 }

// Open reports whether this call should look.
func (s *Suspicion) Open() bool {
	return s.looks.Load() < suspectCalls && s.looks.Add(1) <= suspectCalls
}

// Close ends the looking. It reports true to one caller at most.
func (s *Suspicion) Close() bool { return s.looks.Swap(1<<30) < 1<<30 }
