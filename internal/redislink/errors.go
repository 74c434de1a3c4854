package redislink

import (
	"errors"
	"net"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink/failure"
)

// Package failure documents these. The stores need only this package.
var (
	ErrNotSent     = failure.ErrNotSent
	ErrOverloaded  = failure.ErrOverloaded
	ErrUnsupported = failure.ErrUnsupported
	ErrClosed      = failure.ErrClosed
)

var (
	errTimeout = errors.New("no reply from Redis within the store timeout")

	errQueueFull    = failure.Overloaded("too many calls are waiting")
	errQueueTime    = failure.Overloaded("the call's turn did not come in time")
	errNoConnection = failure.Overloaded("Redis answers, but the client has no connection ready")
	errReplyLate    = failure.Overloaded("Redis answers other calls, but has not answered this one")
	errMigrating    = failure.Overloaded("the key's slot is migrating")
	errResharded    = failure.Overloaded("Redis has begun to keep slots apart")
)

func notSent(cause error) error { return failure.NotSent(cause) }

func isNoScript(err error) bool { return redis.HasErrorPrefix(err, "NOSCRIPT") }

// isFailover reports a refusal that a new connection, or a moment, often cures.
func isFailover(err error) bool {
	return redis.IsReadOnlyError(err) || redis.IsLoadingError(err) || redis.IsClusterDownError(err) ||
		redis.IsMasterDownError(err) || redis.IsMaxClientsError(err)
}

// isInconclusive reports a failure that is no evidence against Redis: the client's
// pool is in use, or a socket's deadline passed, as it does in a pause of this process.
func isInconclusive(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout() || errors.Is(err, redis.ErrPoolTimeout) || errors.Is(err, redis.ErrPoolExhausted)
}

// isRefusal reports an error that a script meets before it has written anything.
func isRefusal(err error) bool { return isFailover(err) || redis.IsOOMError(err) }
