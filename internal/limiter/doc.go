// Package limiter is the mechanism behind package ratelimit, with what only the engine needs
// of it. It takes a call to its stores, waits, falls back in an outage and repays afterwards.
// The arithmetic is package count's.
package limiter
