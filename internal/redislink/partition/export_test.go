package partition

// AgeReading makes the latest reading too old to use.
func (rec *Record) AgeReading() {
	aged := *rec.latest.Load()
	aged.asked = aged.asked.Add(-maxReadingAge - 1)
	rec.latest.Store(&aged)
}

// RecordKey returns the record's key.
func (rec *Record) RecordKey() string { return rec.keys[0] }

// HasReading reports whether the record has been read.
func (rec *Record) HasReading() bool { return rec.latest.Load() != nil }
