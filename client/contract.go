package client

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/protoguard/protoguard/internal/ground/duration"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// localStore is the store whose records are lost to another replica, and to a restarted server.
const localStore = "memory"

// A contract is what a method's descriptor promises about repeated calls.
// Whatever cannot be read with certainty promises nothing.
type contract struct {
	idempotent bool // by idempotency_level
	key        key
	remembered time.Duration // how long a keyed call is surely deduplicated
}

// repeatable reports whether a call that may have run can be sent again at the given age. It
// allows only half of the TTL, since the retry may wait in the server's queues.
func (c *contract) repeatable(keyed bool, age time.Duration) bool {
	return c.idempotent || keyed && age < c.remembered/2
}

// readContract returns nil for a method that is not in files.
func readContract(files *protoregistry.Files, fullMethod string) *contract {
	name := strings.Replace(strings.TrimPrefix(fullMethod, "/"), "/", ".", 1)
	found, _ := files.FindDescriptorByName(protoreflect.FullName(name))
	method, ok := found.(protoreflect.MethodDescriptor)
	if !ok {
		return nil
	}
	level := reread(method, &descriptorpb.MethodOptions{}).GetIdempotencyLevel()
	c := &contract{idempotent: level != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN, key: defaultKey}
	rule, store := effectiveRule(files, method)
	if rule == nil {
		return c
	}
	c.key = parseKey(rule.GetKey(), rule.GetScope())
	conditional := rule.GetWhen() != "" || len(rule.GetAllow()) > 0 || len(rule.ProtoReflect().GetUnknown()) > 0
	if !conditional && !spells(store, localStore) {
		if ttl, err := duration.Parse(cmp.Or(rule.GetTtl(), "24h")); err == nil {
			c.remembered = ttl
		}
	}
	return c
}

// effectiveRule returns the idempotency rule that the method ends up with, if
// any, and the name of its store.
func effectiveRule(files *protoregistry.Files, method protoreflect.MethodDescriptor) (*protoguardv1.Idempotency, string) {
	file := policy(reread(method.ParentFile(), &descriptorpb.FileOptions{}), protoguardv1.E_File)
	service := servicePolicy(method.Parent())
	own := policy(reread(method, &descriptorpb.MethodOptions{}), protoguardv1.E_Method)
	if file.GetDisabled() || service.GetDisabled() || own.GetDisabled() {
		return nil, ""
	}
	var (
		rule  *protoguardv1.Idempotency
		store string
	)
	for _, level := range slices.Concat([]*protoguardv1.Policy{file}, bases(files, service), []*protoguardv1.Policy{service, own}) {
		if slices.ContainsFunc(level.GetDisableRules(), func(name string) bool { return spells(name, "idempotency") }) {
			rule = nil
		}
		rule, store = cmp.Or(level.GetIdempotency(), rule), cmp.Or(level.GetStore(), store)
	}
	return rule, cmp.Or(rule.GetStore(), store)
}

// bases returns the policies that a service extends, the farthest first.
func bases(files *protoregistry.Files, service *protoguardv1.Policy) []*protoguardv1.Policy {
	var chain []*protoguardv1.Policy
	seen := map[string]bool{}
	for service.GetExtends() != "" {
		name := strings.TrimPrefix(strings.TrimSpace(service.GetExtends()), ".")
		found, _ := files.FindDescriptorByName(protoreflect.FullName(name))
		if base, ok := found.(protoreflect.ServiceDescriptor); ok && !seen[name] {
			service = servicePolicy(base)
		} else { // this program does not link it: assume the worst
			service = &protoguardv1.Policy{DisableRules: []string{"idempotency"}, Store: localStore}
		}
		seen[name], chain = true, slices.Insert(chain, 0, service)
	}
	return chain
}

func servicePolicy(service protoreflect.Descriptor) *protoguardv1.Policy {
	return policy(reread(service, &descriptorpb.ServiceOptions{}), protoguardv1.E_Service)
}

func policy(options proto.Message, extension protoreflect.ExtensionType) *protoguardv1.Policy {
	p, _ := proto.GetExtension(options, extension).(*protoguardv1.Policy)
	return p
}

// reread passes options through their encoding, which turns dynamic extensions
// and unknown bytes into generated types. Unreadable options come back empty.
func reread[Options proto.Message](d protoreflect.Descriptor, into Options) Options {
	encoded, err := proto.Marshal(d.Options())
	if err != nil || proto.Unmarshal(encoded, into) != nil {
		proto.Reset(into)
	}
	return into
}

func spells(text, word string) bool { return strings.EqualFold(strings.TrimSpace(text), word) }
