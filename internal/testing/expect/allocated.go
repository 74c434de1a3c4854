package expect

import "runtime"

// AllocatedBytes returns how much the whole process has allocated while run ran.
func AllocatedBytes(run func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	run()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}
