package main

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/ground/duration"
)

type count admin.Count

var countSyntax = regexp.MustCompile(`(?i)^\s*` + wholeNumber + `\s*(?:(?:/|per\b)\s*(\S.*))?$`)

// UnmarshalText reads "50", "10,000/1d", "50/min", "50 per 15 minutes" or "50/month".
func (c *count) UnmarshalText(text []byte) (err error) {
	match := countSyntax.FindStringSubmatch(string(text))
	if match == nil {
		return fmt.Errorf("%q is not a count such as 50 or 50/1m", text)
	}
	if c.Count, err = parseWholeNumber(match[1]); err != nil {
		return err
	}
	switch name := strings.ToLower(strings.TrimSpace(match[2])); name {
	case "":
	case duration.Hour, duration.Day, duration.Week, duration.Month, duration.Year:
		c.Period = name
	case duration.Billing, "billing period":
		c.Period = duration.Billing
	default:
		per := match[2]
		if !strings.ContainsAny(per, "0123456789") {
			per = "1" + per
		}
		if c.Per, err = duration.Parse(per); err == nil && c.Per == 0 {
			err = fmt.Errorf("%q is not above zero", per)
		}
	}
	return err
}
