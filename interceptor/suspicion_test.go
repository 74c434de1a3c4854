package interceptor_test

import (
	"log/slog"
	"testing"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestASetUpThatMakesAllCallersOneIsLoggedOnce(t *testing.T) {
	const often = `limit: {count: 99, per: "1m"}`
	byIP, byUser := limit("a", `key: "client_ip"`+often), limit("a", `key: "user"`+often)
	for name, c := range map[string]struct {
		policy string
		opts   []interceptor.Option
		calls  [][]string
		want   string
	}{
		"an unnamed proxy": {policy: byIP, calls: [][]string{{}, {xff, "198.51.100.1"}, {xff, "198.51.100.2"}}, want: "WithTrustedProxies"},
		"a named proxy":    {policy: byIP, calls: [][]string{{xff, "198.51.100.1"}}, opts: []interceptor.Option{interceptor.WithTrustedProxies(loopback)}},
		"no proxy":         {policy: byIP, calls: [][]string{{}}},

		"the guard before authentication": {policy: byUser, calls: [][]string{{}, {"authorization", "a"}, {"authorization", "b"}}, want: "authentication runs before"},
		"a bad token among good ones":     {policy: byUser, calls: [][]string{{"user", "ann"}, {"authorization", "bad"}}},
		"an anonymous caller":             {policy: byUser, calls: [][]string{{"cookie", "lang=en"}}},
	} {
		t.Run(name, func(t *testing.T) {
			var log lines
			r := start(t, c.policy, append(c.opts, interceptor.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))...)
			for _, headers := range c.calls {
				r.call(&request{}, headers...).ok()
			}
			logged := log.take()
			if expect.Equal(t, "lines", len(logged), min(len(c.want), 1)); len(logged) > 0 {
				contains(t, logged[0], c.want)
			}
		})
	}
}
