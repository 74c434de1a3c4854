package policy

// FingerprintsWholeRequest reports whether the fingerprint is the default, which no option has narrowed.
func (i *Idempotency) FingerprintsWholeRequest() bool { return i.fingerprint.isWholeRequest() }
