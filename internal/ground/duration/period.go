package duration

import "time"

// The names of the periods that have no fixed length. They are stored in
// overrides, and callers see them in refusals.
const (
	Hour    = "hour"
	Day     = "day"
	Week    = "week"
	Month   = "month"
	Year    = "year"
	Billing = "billing" // a limit with resets_at
)

// FormatPeriod writes what follows "per" for a limit, which has either a length
// or a named period: "1m", "month", "billing period".
func FormatPeriod(per time.Duration, period string) string {
	switch period {
	case "":
		return Format(per)
	case Billing:
		return "billing period"
	}
	return period
}
