package main

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/protoguard/protoguard/admin"
)

type topCommand struct {
	Rule   string        `arg:"" help:"The rule's name. It needs track_top."`
	Method string        `short:"m" help:"Only the keys on this method."`
	Last   time.Duration `help:"How far to look back, up to 15m." default:"5m" placeholder:"DURATION"`
	Keys   int           `short:"n" help:"The most keys in each list, up to 200." default:"10" placeholder:"N"`
}

func (c *topCommand) Run(s *session) error {
	if c.Keys == 0 {
		return errors.New("--keys is 1 to 200, not 0")
	}
	top, err := s.admin.Top(s.ctx, c.Rule, admin.TopOptions{Method: c.Method, Last: c.Last, Keys: c.Keys})
	if err == nil && top.Charged.Total+top.Refused.Total == 0 {
		err = s.requireNamespace()
	}
	if err != nil {
		return err
	}
	return s.report(top, func() {
		say("%s since %s", top.Rule, top.Since.Format(time.RFC3339))
		sayRanking("Units charged", top.Charged)
		sayRanking("Calls refused", top.Refused)
		for _, t := range top.Trials {
			sayRanking("Calls that the "+describeEffect(t.Trial)+" (id "+t.Trial.ID+") would have refused", t.Refused)
		}
	})
}

func sayRanking(title string, r admin.Ranking) {
	if r.Error > 0 {
		say("%s: %d; a key may have up to %d more than shown", title, r.Total, r.Error)
	} else {
		say("%s: %d", title, r.Total)
	}
	for _, k := range r.Keys {
		width := len(strconv.FormatInt(r.Keys[0].Count, 10))
		arguments, plain := shellWords(k.Key)
		if !plain || len(k.Key) == 0 && k.RawKey != "" {
			arguments = []string{"--raw-key", k.RawKey}
		}
		if method, ok := shellWords([]string{k.Method}); ok && k.Method != "" {
			arguments = append(arguments, "-m", method[0])
		}
		if k.RawKey == "" {
			arguments = append(arguments, "# all callers")
		}
		say("  %*d  %s", width, k.Count, strings.Join(arguments, " "))
		if !plain {
			say("  %*s  # reads%s", width, "", inert.Replace(quoted(k.Key)))
		}
	}
}

// inert spells out what a shell would expand between double quotes. Not every shell
// takes a pasted # for a comment.
var inert = strings.NewReplacer("$", `\x24`, "`", `\x60`, "!", `\x21`)

var needsNoQuotes = regexp.MustCompile(`^[\w+@:./-]+$`)

// shellWords quotes values for a shell, without escapes, since shells differ on those. It reports
// false if a value would not survive being printed, pasted and followed by flags.
func shellWords(values []string) (words []string, ok bool) {
	needsEscape := func(r rune) bool { return !unicode.IsPrint(r) || r == '\\' || unicode.Is(unicode.Quotation_Mark, r) }
	for _, value := range values {
		switch {
		case strings.HasPrefix(value, "-") || strings.ContainsFunc(value, needsEscape):
			return nil, false
		case needsNoQuotes.MatchString(value):
			words = append(words, value)
		default:
			words = append(words, "'"+value+"'")
		}
	}
	return words, true
}
