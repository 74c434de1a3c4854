package top

import (
	"context"
	"maps"
	"sync"
	"time"
)

// Memory is the Store of a server without Redis.
type Memory struct {
	now func() time.Time

	mu      sync.Mutex
	minutes map[int64]summaries
}

type summaries map[List]*Summary

func (all summaries) add(list List, item Item, n int64) {
	s := all[list]
	if s == nil {
		s = newSummary()
		all[list] = s
	}
	s.add(item, n)
}

// NewMemory returns a Memory on the given clock, or with nil on the system's.
func NewMemory(now func() time.Time) *Memory {
	if now == nil {
		now = time.Now
	}
	return &Memory{now: now, minutes: map[int64]summaries{}}
}

func (m *Memory) minute() int64 { return m.now().Unix() / 60 }

// Add implements [Store].
func (m *Memory) Add(list List, item Item, n int64) {
	minute := m.minute()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.minutes[minute] == nil {
		m.minutes[minute] = summaries{}
	}
	m.minutes[minute].add(list, item, n)
}

// Flush only forgets the minutes that are too old to be read.
func (m *Memory) Flush(context.Context) error {
	oldest := m.minute() - MaxMinutes
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.minutes, func(minute int64, _ summaries) bool { return minute < oldest })
	return nil
}

// Read implements [Store].
func (m *Memory) Read(_ context.Context, list List, minutes int) (*Summary, time.Time, error) {
	all, first := newSummary(), m.minute()-int64(minutes)
	m.mu.Lock()
	defer m.mu.Unlock()
	for minute, lists := range m.minutes {
		if s := lists[list]; s != nil && minute >= first {
			all.merge(s)
		}
	}
	return all, startOf(first), nil
}
