package canonical_test

import (
	"bytes"
	"encoding/hex"
	"math"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

// Stored keys are hashes of these bytes.
func TestEncodingNeverChanges(t *testing.T) {
	for want, encodings := range map[string][][]byte{
		"30":                     {canonical.AppendNull(nil)},
		"7466":                   {canonical.AppendBool(canonical.AppendBool(nil, true), false)},
		"6900":                   {canonical.AppendInt(nil, 0), canonical.AppendFloat(nil, math.Copysign(0, -1))},
		"69ac02":                 {canonical.AppendInt(nil, 300), canonical.AppendUint(nil, 300), canonical.AppendFloat(nil, 300)},
		"6e01":                   {canonical.AppendInt(nil, -1), canonical.AppendFloat(nil, -1)},
		"69ffffffffffffffffff01": {canonical.AppendUint(nil, math.MaxUint64)},
		"6443f0000000000000":     {canonical.AppendFloat(nil, 1<<64)},
		"643fe0000000000000":     {canonical.AppendFloat(nil, 0.5)},
		"4e":                     {canonical.AppendFloat(nil, math.NaN()), canonical.AppendFloat(nil, -math.NaN())},
		"730161":                 {canonical.AppendString(nil, "a")},
		"620161":                 {canonical.AppendBytes(nil, []byte("a"))},
		"540204":                 {canonical.AppendTime(nil, time.Unix(1, 2))},
		"4406":                   {canonical.AppendDuration(nil, 3)},
		"6c02":                   {canonical.AppendList(nil, 2)},
		"6d0266747466":           {canonical.AppendMap(nil, [][]byte{[]byte("tf"), []byte("ft")})},
	} {
		for _, got := range encodings {
			if hex.EncodeToString(got) != want {
				t.Errorf("got %x, want %s", got, want)
			}
		}
	}
	if short := bytes.Repeat([]byte("x"), 128); len(canonical.Shorten(short, 0)) != 128 || len(canonical.Shorten(append(short, 'x'), 0)) != 33 {
		t.Error("values are no longer shortened from 129 bytes on")
	}
}
