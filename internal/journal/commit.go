package journal

import (
	"bytes"
	"context"
	"crypto/rand"
	"database/sql"
	_ "embed"
	"encoding/hex"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/count"
)

//go:embed commit.sql
var commitSQL string

const (
	kindCall = "call"
	// maxBalance is where a balance stops, as in commit.sql, so that no sum overflows.
	maxBalance int64 = 4e18
	// A call's ID has its time in so many characters.
	timeInCallID = 13
)

type balanceID struct {
	counterID
	period count.Period
}

type balanceRow struct {
	balanceID
	seq, units int64
}

// NewCallID begins with the time, so that new rows lie together in the index.
func NewCallID() string {
	var random [10]byte
	_, _ = rand.Read(random[:]) // it never fails
	id := strconv.AppendInt(make([]byte, 0, 40), time.Now().UnixMicro(), 16)
	return string(hex.AppendEncode(id, random[:]))
}

// primaryKey begins as the call's ID does, so that rows of the same moment share pages of the index.
func primaryKey(callID string, id rowID) []byte {
	return append([]byte(callID[:min(len(callID), timeInCallID)]), id[:]...)
}

// commit writes the rows in one statement, and on success fills in their outcomes.
func (l *Ledger) commit(batch []sentRow) error {
	balances, err := query(context.Background(), l, commitSQL, commitArguments(batch), scanBalanceRow)
	if err != nil {
		return err
	}
	byID := make(map[balanceID]*balanceRow, len(balances))
	for i := range balances {
		byID[balances[i].balanceID] = &balances[i]
	}
	for i := range batch {
		row := &batch[i]
		row.committed = true
		if b := byID[balanceID{row.identity(), row.Period}]; b != nil {
			row.seq, row.total = b.seq, b.units
		}
	}
	return nil
}

func scanBalanceRow(rows *sql.Rows) (b balanceRow, err error) {
	var id []byte
	var start, end time.Time
	err = rows.Scan(&b.namespace, &id, &start, &end, &b.seq, &b.units)
	copy(b.id[:], id)
	b.namespace, b.period = unescape(b.namespace), count.Period{Start: start.UnixMicro(), End: end.UnixMicro()}
	return b, err
}

var scratch = sync.Pool{New: func() any { return new([19]array) }}

// commitArguments returns an array for each column.
func commitArguments(batch []sentRow) []any {
	type keyedRow struct {
		*Row
		key []byte
	}
	rows := make([]keyedRow, 0, len(batch))
	checkpoints := map[counterID]count.Checkpoint{}
	for i := range batch {
		row := &batch[i]
		if row.CallID != "" {
			rows = append(rows, keyedRow{&row.Row, primaryKey(row.CallID, row.source.id)})
		}
		if later(row.Checkpoint, checkpoints[row.identity()]) {
			checkpoints[row.identity()] = row.Checkpoint
		}
	}
	slices.SortFunc(rows, func(a, b keyedRow) int { return bytes.Compare(a.key, b.key) })

	columns := scratch.Get().(*[19]array)
	defer scratch.Put(columns)
	for i := range columns {
		columns[i].buf = columns[i].buf[:0]
	}
	for _, row := range rows {
		columns[0].bytes(row.key)
		columns[1].text(row.Namespace)
		columns[2].bytes(row.ID[:])
		columns[3].text(row.Scope)
		columns[4].text(row.Rule)
		columns[5].literal(textArray(row.Key))
		columns[6].text(row.CallID)
		columns[7].text(row.Method)
		columns[8].literal(labelsJSON(row.Labels))
		columns[9].time(row.Period.Start)
		columns[10].time(row.Period.End)
		columns[11].time(max(row.Time.UnixMicro(), 1))
		columns[12].number(row.Units)
		columns[13].number(row.Overage)
	}
	for c, checkpoint := range checkpoints {
		columns[14].text(c.namespace)
		columns[15].bytes(c.id[:])
		columns[16].number(checkpoint.Seq)
		columns[17].number(checkpoint.At)
		columns[18].bytes([]byte(checkpoint.Value))
	}
	args := make([]any, len(columns))
	for i := range columns {
		args[i] = columns[i].String()
	}
	return args
}
