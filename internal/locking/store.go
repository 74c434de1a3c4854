package locking

import (
	"context"
	"time"
)

// Package lock declares these types again, with their documentation. The structs are
// aliases of unnamed types in both places, which makes the two declarations one type.
// So any lock.Store is a Store here, and a field that only one has does not compile.

// A Store keeps the holders and the queue of each lock.
type Store interface {
	Acquire(ctx context.Context, c Claim) (Place, error)
	Renew(ctx context.Context, c Claim) (Place, error)
	Release(ctx context.Context, c Claim) (found bool, err error)
	Inspect(ctx context.Context, id ID) (State, error)
	Watch(owner string) (wake <-chan string, stop func())
}

// An ID identifies a lock in a [Store].
type ID = struct {
	Name string
	Hash string
}

// A Claim is one attempt to hold one lock.
type Claim = struct {
	ID
	Owner      string
	Permits    int
	Lease      time.Duration
	QueueLease time.Duration
	MaxQueue   int
}

// Status says where a claim stands.
type Status int

// The places of a claim.
const (
	Absent Status = iota
	Queued
	Held
)

// A Place is a store's answer about one claim.
type Place = struct {
	Status Status
	Token  int64
	Ahead  int
	Age    time.Duration
}

// State is a snapshot of one lock.
type State = struct {
	Holders []Entry
	Queue   []Entry
}

// An Entry is a holder or a waiter.
type Entry = struct {
	Owner     string
	Token     int64
	Permits   int
	Age       time.Duration
	ExpiresIn time.Duration
}
