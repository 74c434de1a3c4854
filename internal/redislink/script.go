package redislink

import (
	_ "embed"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

//go:embed receipt.lua
var receiptLua string

type script struct {
	source, sha string
}

// newScript wraps Lua that defines run(now) in the receipt check.
func newScript(lua string, receiptLife time.Duration) *script {
	source := "local readsKeys\n" + lua + "\n" + strings.ReplaceAll(receiptLua, "RECEIPT_LIFE", "'"+strconv.FormatInt(receiptLife.Milliseconds(), 10)+"'")
	return &script{source: source, sha: redis.NewScript(source).Hash()}
}

// receipts numbers one sender's batches for one program. A sender has one batch in
// flight, so one key in each slot is enough to recognise every duplicate, and Redis
// holds receipts for each sender rather than for each call.
type receipts struct {
	link   *Link
	base   string
	serial int64
}

func (l *Link) newReceipts() *receipts {
	return &receipts{link: l, base: l.redis.Namespace.NewReceiptKey()}
}

func (r *receipts) key(slot int) string { return r.link.redis.InSlot(r.base, slot) }

// A serialText has 13 digits, the width that receipt.lua cuts off.
type serialText [13]byte

func (r *receipts) next() (text serialText) {
	r.serial++
	strconv.AppendInt(text[:0], 1e12+r.serial, 10)
	return text
}
