// Package count is the arithmetic of limits: windows, buckets, periods, grants and holds, and
// how a key's [State] is stored. It does no I/O and starts no goroutine.
//
// Times are microseconds since 1970, by the clock of the key's store.
//
// Every change of a state is written here in Go. The changes that calls make all day are also
// in lua/, which Redis runs. The tests of package limiter hold both to one plain model.
package count
