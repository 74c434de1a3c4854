package policy

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/policy/policyfile"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
	"github.com/protoguard/protoguard/rules"
)

const idempotencyName = "idempotency"

// declaration is the Policy of one file, service or method, or of one entry in a
// policy file.
type declaration struct {
	// One of owner and entry is nil.
	owner protoreflect.Descriptor
	entry *entry
	// policy is empty where there is no option.
	policy *protoguardv1.Policy
	rules  []*declaredRule
	// baseMissing says that its extends has been found to name no service.
	baseMissing bool
}

// ruleOption is what all kinds of rule have in common in the options.
type ruleOption interface {
	proto.Message
	GetWhen() string
	GetAllow() []*protoguardv1.Allow
	GetMessage() string
	GetOnReject() string
}

type declaredRule struct {
	in   *declaration
	name string
	// path leads from the Policy to the rule: "rate_limit[2]".
	path     string
	option   ruleOption
	compiled bool
	// displaced says that an entry has replaced or disabled it, on some method.
	displaced bool
}

// ownStore returns the store that the rule names, and whether its kind has a store at all.
func (r *declaredRule) ownStore() (name string, hasStore bool) {
	if option, ok := r.option.(interface{ GetStore() string }); ok {
		return option.GetStore(), true
	}
	return "", false
}

// declaration reads the option of a file, service or method, once.
func (c *compiler) declaration(owner protoreflect.Descriptor) *declaration {
	if d := c.declarations[owner]; d != nil {
		return d
	}
	d := &declaration{owner: owner, policy: &protoguardv1.Policy{}}
	c.declarations[owner] = d
	if err := readPolicy(owner.Options(), d.policy); err != nil {
		c.policyMistake(d, "", "the protoguard option cannot be read: %v", err)
		d.policy.Reset()
	}
	d.listRules()
	if len(d.policy.ProtoReflect().GetUnknown()) > 0 {
		c.policyMistake(d, "", "%s", unknownField(d.policy.ProtoReflect()))
	}
	return d
}

func (d *declaration) listRules() {
	for i, option := range d.policy.GetRateLimit() {
		d.rules = append(d.rules, &declaredRule{in: d, name: option.GetName(), path: fmt.Sprintf("rate_limit[%d]", i), option: option})
	}
	if option := d.policy.GetIdempotency(); option != nil {
		d.rules = append(d.rules, &declaredRule{in: d, name: idempotencyName, path: "idempotency", option: option})
	}
	for i, option := range d.policy.GetLock() {
		d.rules = append(d.rules, &declaredRule{in: d, name: option.GetName(), path: fmt.Sprintf("lock[%d]", i), option: option})
	}
	for i, option := range d.policy.GetShed() {
		d.rules = append(d.rules, &declaredRule{in: d, name: option.GetName(), path: fmt.Sprintf("shed[%d]", i), option: option})
	}
}

// readPolicy goes through the wire format, which is the same whether the option
// is a generated extension, a dynamic one or unknown bytes.
func readPolicy(options proto.Message, policy *protoguardv1.Policy) error {
	b, err := proto.MarshalOptions{AllowPartial: true}.Marshal(options)
	for err == nil && len(b) > 0 {
		number, wire, n := protowire.ConsumeField(b)
		if n < 0 {
			return protowire.ParseError(n)
		}
		if number == optionNumber() {
			if wire != protowire.BytesType {
				return errors.New("it is not a message")
			}
			_, _, tag := protowire.ConsumeTag(b)
			payload, _ := protowire.ConsumeBytes(b[tag:])
			err = proto.UnmarshalOptions{Merge: true}.Unmarshal(payload, policy)
		}
		b = b[n:]
	}
	return err
}

// optionNumber is the same for files, services and methods.
func optionNumber() protowire.Number { return protoguardv1.E_Method.TypeDescriptor().Number() }

const upgrade = "this version of protoguard does not know %s, and could not enforce it: upgrade the Go module"

func unknownField(m protoreflect.Message) string {
	number, _, _ := protowire.ConsumeTag(m.GetUnknown())
	return fmt.Sprintf(upgrade, fmt.Sprintf("field %d of %s", number, m.Descriptor().Name()))
}

// checkKnown reports the fields and enum values within a rule that only a newer policy.proto has.
func (c *ruleCompiler) checkKnown(path string, m protoreflect.Message) {
	if len(m.GetUnknown()) > 0 {
		c.mistake(path, "%s", unknownField(m))
	}
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name, v := joinPath(path, string(field.Name())), m.Get(field)
		switch {
		case field.Enum() != nil && field.Enum().Values().ByNumber(v.Enum()) == nil:
			c.mistake(name, upgrade, fmt.Sprintf("value %d of %s", v.Enum(), field.Enum().Name()))
		case field.IsList() && field.Message() != nil:
			for j := range v.List().Len() {
				c.checkKnown(fmt.Sprintf("%s[%d]", name, j), v.List().Get(j).Message())
			}
		}
	}
}

func joinPath(outer, inner string) string { return strings.Trim(outer+"."+inner, ".") }

func (d *declaration) name() string {
	if d.entry != nil {
		return d.entry.Selector
	}
	if file, ok := d.owner.(protoreflect.FileDescriptor); ok {
		return file.Path()
	}
	return string(d.owner.FullName())
}

func (d *declaration) file() string {
	if d.entry != nil {
		return d.entry.file.Name
	}
	return d.owner.ParentFile().Path()
}

// locate puts a mistake at a path within the Policy.
func (d *declaration) locate(path string, m rules.Mistake) rules.Mistake {
	m.File = d.file()
	m.Line, m.Column = d.position(path)
	_, isFile := d.owner.(protoreflect.FileDescriptor)
	if m.Element == "" && !isFile && (d.entry == nil || policyfile.ValidSelector(d.entry.Selector)) {
		m.Element = d.name()
	}
	return m
}

// position finds a path within the Policy in the source, or as much of it as the
// compiler recorded, which is usually the start of the option.
func (d *declaration) position(path string) (line, column int) {
	if d.entry != nil {
		at, _ := d.entry.Find("policy." + path)
		return at.Line, at.Column
	}
	// The numbers are descriptor.proto's, for `service`, `method` and `options`.
	var at protoreflect.SourcePath
	switch owner := d.owner.(type) {
	case protoreflect.MethodDescriptor:
		at = protoreflect.SourcePath{6, int32(owner.Parent().Index()), 2, int32(owner.Index()), 4}
	case protoreflect.ServiceDescriptor:
		at = protoreflect.SourcePath{6, int32(owner.Index()), 3}
	default:
		at = protoreflect.SourcePath{8}
	}
	at = append(at, int32(optionNumber()))
	message := d.policy.ProtoReflect().Descriptor()
	for _, segment := range strings.FieldsFunc(path, func(r rune) bool { return strings.ContainsRune(".[]", r) }) {
		if index, err := strconv.ParseInt(segment, 10, 32); err == nil {
			at = append(at, int32(index))
		} else if field := message.Fields().ByName(protoreflect.Name(segment)); field != nil {
			at, message = append(at, int32(field.Number())), field.Message()
		}
	}
	locations := d.owner.ParentFile().SourceLocations()
	for n := range slices.Backward(at) {
		if location := locations.ByPath(at[:n+1]); location.Path != nil {
			return location.StartLine + 1, location.StartColumn + 1
		}
	}
	return 0, 0
}
