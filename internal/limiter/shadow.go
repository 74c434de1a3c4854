package limiter

import (
	"sync/atomic"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// shadowBans holds the bans that shadow rules would have begun. They are only for
// the report, and so stay out of the store, where the rule would enforce them once
// it is live. A newer one may replace an older.
type shadowBans [refusalSlots]atomic.Pointer[shadowBan]

type shadowBan struct {
	id    keyhash.ID
	until int64
}

// report changes a shadow rule's result to what its ban would have made of it.
func (b *shadowBans) report(op *operation, r *Result, now int64) {
	slot := &b[slotOf(op.id)]
	ban := slot.Load()
	if ban == nil || ban.id != op.id || ban.until <= now {
		if op.Status != count.Limited || op.Delay <= op.rule.Wait {
			return
		}
		ban = &shadowBan{id: op.id, until: now + op.rule.Ban.Microseconds()}
		slot.Store(ban)
	}
	r.Verdict, r.BannedFor = Banned, max(r.BannedFor, duration(ban.until-now))
	r.RetryAfter = max(r.RetryAfter, r.BannedFor)
}

func (b *shadowBans) lift(id keyhash.ID) {
	slot := &b[slotOf(id)]
	if ban := slot.Load(); ban != nil && ban.id == id {
		slot.CompareAndSwap(ban, nil)
	}
}
