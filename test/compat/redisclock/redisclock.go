// Package redisclock gives a real Redis another time, as far as scripts can tell. The
// stores take all their time from scripts, so a fixture can be read at its own date.
package redisclock

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

const prelude = `local real = redis
local redis = setmetatable({call = function(name, ...)
  if name == 'TIME' then return {'%d', '%d'} end
  return real.call(name, ...)
end}, {__index = real})
`

// A Hook answers TIME in each script that its client sends. Redis never gets a script's
// own source, so it has none by that SHA, and each call falls back to EVAL.
type Hook func() time.Time

// DialHook implements [redis.Hook].
func (Hook) DialHook(next redis.DialHook) redis.DialHook { return next }

// ProcessHook implements [redis.Hook].
func (now Hook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		now.rewrite(cmd)
		return next(ctx, cmd)
	}
}

// ProcessPipelineHook implements [redis.Hook].
func (now Hook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		for _, cmd := range cmds {
			now.rewrite(cmd)
		}
		return next(ctx, cmds)
	}
}

func (now Hook) rewrite(cmd redis.Cmder) {
	switch args := cmd.Args(); cmd.Name() {
	case "script":
		panic("redisclock: a script that is loaded would see the real time")
	case "eval":
		if source, ok := args[1].(*string); ok {
			args[1] = *source
		}
		t := now()
		args[1] = fmt.Sprintf(prelude+"%s", t.Unix(), t.Nanosecond()/1000, args[1])
	}
}
