package client

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

const keyHeader = "idempotency-key"

var (
	defaultKey = key{parts: []part{{header: keyHeader}}}

	// The expressions whose value a client can tell without CEL.
	headerExpression  = regexp.MustCompile(`^metadata(?:\[\s*["']([\w.-]+)["']\s*\]|\.(\w+))$`)
	requestExpression = regexp.MustCompile(`^request(\.\w+)*$`)
	literalExpression = regexp.MustCompile(`^(?:'[^'\\]*'|"[^"\\]*"|\d+)$`)

	// Only these are filled in. Any other name, such as order_id, may mean
	// something to the handler.
	keyNames = []string{keyHeader, "x-idempotency-key", "request-id", "x-request-id", "idempotency_key", "request_id"}
)

// A key is what the server finds a call's record by.
type key struct {
	parts, scope []part
	opaque       bool // some expression may differ between attempts
}

// A part is a header, or else a path of fields from the request.
type part struct {
	header string
	path   []string
}

func parseKey(parts, scope []string) key {
	k := defaultKey
	if len(parts) > 0 {
		k.parts = k.parse(parts)
	}
	k.scope = k.parse(scope)
	return k
}

func (k *key) parse(expressions []string) (parts []part) {
	for _, expression := range expressions {
		expression = strings.TrimSpace(expression)
		switch match := headerExpression.FindStringSubmatch(expression); {
		case match != nil:
			parts = append(parts, part{header: strings.ToLower(match[1] + match[2])})
		case requestExpression.MatchString(expression):
			parts = append(parts, part{path: strings.Split(expression, ".")[1:]})
		case expression != "user" && expression != "method" && !literalExpression.MatchString(expression):
			k.opaque = true
		}
	}
	return parts
}

// attach fills in the parts of the key that the caller has left empty. It reports whether every
// attempt is sure to carry the same key.
func (k key) attach(ctx context.Context, req any) (context.Context, any, bool) {
	md, ok := metadata.FromOutgoingContext(ctx) // a copy
	if !ok {
		md = metadata.MD{}
	}
	message, _ := req.(proto.Message)
	keyed := false
	for _, p := range k.parts {
		if p.present(md, message) {
			keyed = true
		} else if slices.Contains(keyNames, p.header) {
			md.Set(p.header, newKey(md))
			keyed = true
		} else if field := p.fillable(message); field != nil {
			message = proto.Clone(message)
			message.ProtoReflect().Set(field, protoreflect.ValueOfString(newKey(md)))
			req, keyed = message, true
		}
	}
	// A header that is absent here may be added on the way, anew for each attempt.
	added := slices.ContainsFunc(slices.Concat(k.parts, k.scope), func(p part) bool {
		return p.header != "" && firstValue(md, p.header) == ""
	})
	return metadata.NewOutgoingContext(ctx, md), req, keyed && !k.opaque && !added
}

// newKey prefers the caller's own, wherever the method wants it.
func newKey(md metadata.MD) string { return cmp.Or(firstValue(md, keyHeader), uuid.NewString()) }

func firstValue(md metadata.MD, header string) string {
	if values := md.Get(header); len(values) > 0 {
		return strings.TrimSpace(values[0])
	}
	return ""
}

func (p part) present(md metadata.MD, req proto.Message) bool {
	if p.header != "" {
		return firstValue(md, p.header) != ""
	}
	if req == nil {
		return false
	}
	value := protoreflect.ValueOfMessage(req.ProtoReflect())
	for _, name := range p.path {
		message, ok := value.Interface().(protoreflect.Message)
		if !ok {
			return false
		}
		field := message.Descriptor().Fields().ByName(protoreflect.Name(name))
		if field == nil || !message.Has(field) {
			return false
		}
		value = message.Get(field)
	}
	return !zero(value)
}

// zero reports whether the server may take the value for no key at all.
func zero(value protoreflect.Value) bool {
	switch v := value.Interface().(type) {
	case string:
		return strings.TrimSpace(v) == ""
	case []byte:
		return len(v) == 0
	case protoreflect.Message:
		empty := true
		v.Range(func(_ protoreflect.FieldDescriptor, field protoreflect.Value) bool {
			empty = zero(field)
			return empty
		})
		return empty
	case protoreflect.List, protoreflect.Map:
		return false // only populated fields get here
	default: // numbers, enums and bools
		return value.String() == "0" || value.String() == "-0" || value.String() == "false"
	}
}

// fillable returns the part's field if it is a plain string meant for a key.
func (p part) fillable(req proto.Message) protoreflect.FieldDescriptor {
	if len(p.path) != 1 || !slices.Contains(keyNames, p.path[0]) || req == nil || !req.ProtoReflect().IsValid() {
		return nil
	}
	field := req.ProtoReflect().Descriptor().Fields().ByName(protoreflect.Name(p.path[0]))
	if field == nil || field.Kind() != protoreflect.StringKind || field.IsList() {
		return nil
	}
	if oneof := field.ContainingOneof(); oneof != nil && req.ProtoReflect().WhichOneof(oneof) != nil && !req.ProtoReflect().Has(field) {
		return nil // setting it would clear the caller's choice
	}
	return field
}
