package partition

import (
	"context"
	_ "embed"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/redislink/failure"
)

//go:embed move.lua
var moveLua string

// Moved begins the value of a key that has moved to another partition. A script
// must leave such a key as it is, and fail the call.
const Moved = "moved"

// fenceLife is how long after the start of a move a key's previous name is kept
// unusable. By then every process knows of the move.
const fenceLife = time.Minute

// MoveKey brings what is stored under a key's previous name to its present one. Call it
// before each use of the key. With durable, the key is never on fewer replicas than before.
func (rec *Record) MoveKey(ctx context.Context, m *Move, previous, present string, durable bool) error {
	if !m.covers(present) {
		return nil
	}
	fenceEnd := strconv.FormatInt(m.Began.Add(fenceLife).UnixMicro(), 10)
	frozen, err := rec.mover(ctx, false, []string{previous}, "freeze", fenceEnd)
	if err == nil && len(frozen) > 0 {
		_, name, _ := strings.Cut(present, ":")
		installed := rec.link.Redis.Namespace.Prefix("p1", fenceEnd) + name
		if !strings.Contains(present, "{") {
			installed += "{" + present + "}"
		}
		if _, err = rec.mover(ctx, durable, []string{present, installed}, "install", frozen[0]); err == nil {
			_, err = rec.mover(ctx, false, []string{previous}, "drop", fenceEnd)
		}
	}
	if err != nil {
		return failure.NotSent(err)
	}
	return nil
}
