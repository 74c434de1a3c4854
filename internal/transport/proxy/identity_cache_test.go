package proxy

import (
	"strconv"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/protoguard/protoguard/internal/testing/expect"
	identityv1 "github.com/protoguard/protoguard/proto/protoguard/identity/v1"
)

type (
	question = identityv1.IdentifyRequest
	headers  = map[string]string
)

func lasting(cacheBy ...string) *identityv1.IdentifyResponse {
	return &identityv1.IdentifyResponse{CacheFor: durationpb.New(time.Minute), CacheBy: cacheBy}
}

func TestAnAnswerServesOnlyTheCallsThatItWasGivenFor(t *testing.T) {
	cache, now := newIdentityCache(10), time.Now()
	byToken, byKey, byAll := lasting("token"), lasting("token", "key"), lasting()
	cache.put(&question{Headers: headers{"token": "a"}}, byToken, now)
	cache.put(&question{Headers: headers{"key": "a"}}, byKey, now)
	cache.put(&question{Headers: headers{"token": "b"}}, byAll, now)
	for name, c := range map[string]struct {
		asked *question
		want  *identityv1.IdentifyResponse
	}{
		"another trace":        {&question{Headers: headers{"token": "a", "trace": "1"}}, byToken},
		"another list":         {&question{Headers: headers{"key": "a", "trace": "1"}}, byKey},
		"empty for absent":     {&question{Headers: headers{"key": "a", "token": ""}}, nil},
		"all headers":          {&question{Headers: headers{"token": "b"}}, byAll},
		"one header more":      {&question{Headers: headers{"token": "b", "trace": "1"}}, nil},
		"no header":            {&question{}, nil},
		"another method":       {&question{Headers: headers{"token": "a"}, Method: "/S/M"}, nil},
		"another address":      {&question{Headers: headers{"token": "a"}, ClientIp: "192.0.2.1"}, nil},
		"a client certificate": {&question{Headers: headers{"token": "a"}, ClientCertificate: []byte{1}}, nil},
	} {
		expect.Equal(t, name, cache.get(c.asked, now.Add(59*time.Second)) == c.want, true)
		expect.Equal(t, name+", too late", cache.get(c.asked, now.Add(time.Minute)), nil)
	}
}

func TestTheCacheIsBounded(t *testing.T) {
	cache, now := newIdentityCache(10), time.Now()
	for i := range 100 {
		asked, answer := &question{ClientIp: strconv.Itoa(i)}, lasting(strconv.Itoa(i))
		cache.put(asked, answer, now)
		expect.Equal(t, "the latest is kept", cache.get(asked, now) == answer, true)
	}
	expect.Equal(t, "answers and lists", []int{len(cache.answers), len(cache.headerLists)}, []int{10, maxHeaderLists})
}
