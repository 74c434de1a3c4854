package admin

import (
	"bytes"
	"encoding/json"
	"slices"
	"time"
)

// MarshalJSON writes null for Limited and RetryAfter where they depend on a count
// that is not known, and for RetryAfter where it depends on a renewal.
func (u Usage) MarshalJSON() ([]byte, error) {
	type fields Usage // without this method
	counted := !slices.ContainsFunc(u.Limits, func(l LimitUsage) bool { return !l.counted() })
	stalled := slices.ContainsFunc(u.Limits, func(l LimitUsage) bool { return l.AwaitsRenewal && l.Remaining == 0 })
	return marshal(struct {
		fields
		Limited    *bool          `json:"limited"`
		RetryAfter *time.Duration `json:"retry_after_ns"`
	}{fields(u), ifKnown(u.Limited, counted || u.Limited), ifKnown(u.RetryAfter, counted && !stalled || u.RetryAfter > 0)})
}

// MarshalJSON writes null for the figures that are not known.
func (l LimitUsage) MarshalJSON() ([]byte, error) {
	type fields LimitUsage // without this method
	counted := l.counted()
	return marshal(struct {
		fields
		Count     *int64         `json:"count"`
		Remaining *int64         `json:"remaining"`
		Reset     *time.Duration `json:"reset_ns"`
	}{fields(l), ifKnown(l.Count, counted), ifKnown(l.Remaining, counted), ifKnown(l.Reset, counted && !l.AwaitsRenewal || l.Reset > 0 || l.Used == 0)})
}

func (l LimitUsage) counted() bool { return l.CountFrom == "" || l.CountSeen }

func ifKnown[T any](value T, known bool) *T {
	if !known {
		return nil
	}
	return &value
}

// marshal leaves the < and > of an expression for the caller's encoder to escape or not.
func marshal[T any](value T) ([]byte, error) {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return out.Bytes(), err
}
