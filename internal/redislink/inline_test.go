package redislink

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestACallerSendsItselfOnlyWhereItsDeadlineHolds(t *testing.T) {
	on, off := &maintnotifications.Config{Mode: maintnotifications.ModeAuto}, &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	for name, c := range map[string]struct {
		opts redis.Options
		want bool
	}{
		"no notices":             {redis.Options{PoolSize: 10, MaintNotificationsConfig: off}, true},
		"notices":                {redis.Options{PoolSize: 10, MaintNotificationsConfig: on}, false},
		"notices, and deadlines": {redis.Options{PoolSize: 10, MaintNotificationsConfig: on, ContextTimeoutEnabled: true}, true},
		"a small pool":           {redis.Options{PoolSize: 9, MaintNotificationsConfig: off}, false},
		"few active connections": {redis.Options{PoolSize: 10, MaxActiveConns: 9, MaintNotificationsConfig: off}, false},
	} {
		expect.Equal(t, name, canPin(&c.opts), c.want)
	}
}
