package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/ipaddr"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// allowlist matches a call if any of its entries does.
type allowlist []allowEntry

// allowEntry has networks if its key is client_ip, and values otherwise.
type allowEntry struct {
	networks []netip.Prefix
	values   *expr.ValueSet
}

func (a allowlist) matches(call expr.Call) (bool, error) {
	for _, entry := range a {
		if match, err := entry.matches(call); match || err != nil {
			return match, err
		}
	}
	return false, nil
}

func (a allowEntry) matches(call expr.Call) (bool, error) {
	if a.values == nil {
		addr := ipaddr.Canonical(call.ClientIP())
		return slices.ContainsFunc(a.networks, func(network netip.Prefix) bool { return network.Contains(addr) }), nil
	}
	return a.values.Has(call)
}

// allowlist compiles the entries under field, for a rule with the given key.
func (c *ruleCompiler) allowlist(field string, entries []*protoguardv1.Allow, ruleKey expr.Key) allowlist {
	var list allowlist
	for i, entry := range entries {
		field := fmt.Sprintf("%s[%d]", field, i)
		if len(entry.GetValues()) == 0 {
			c.mistake(field+".values", "an allowlist needs at least one value")
		}
		text := entry.GetKey()
		if text == "" && len(ruleKey) != 1 {
			c.mistake(field+".key", "is required, because the rule's key has %d parts and not one", len(ruleKey))
			continue
		}
		if text == "" {
			if ruleKey[0] == nil {
				continue
			}
			text = ruleKey[0].Source().Text
		}
		if e := c.expression(field+".key", text, expr.AllowlistValue); e != nil {
			list = append(list, c.allowEntry(field, e, entry.GetValues()))
		}
	}
	return list
}

func (c *ruleCompiler) allowEntry(field string, e *expr.Expression, values []string) allowEntry {
	var entry allowEntry
	if !e.IsClientIP() {
		entry.values = expr.NewValueSet(e)
	}
	for i, text := range values {
		field := fmt.Sprintf("%s.values[%d]", field, i)
		network, isNetwork := parseNetwork(text)
		switch {
		case e.IsClientIP() && isNetwork:
			entry.networks = append(entry.networks, network)
		case e.IsClientIP():
			c.mistake(field, "%q is neither an IP address nor a CIDR range", text)
		case expr.InputsOf(e).ClientIP && isNetwork:
			// Compared as text, a range would never match, and a user could pick a
			// name that passes for an address.
			c.mistake(field, `%q is an address: list it in an allow with key: "client_ip"`, text)
		default:
			if err := entry.values.Add(text); err != nil {
				c.mistake(field, "%v", err)
			}
		}
	}
	return entry
}

// parseNetwork reads a CIDR range, or an address as a range of one.
func parseNetwork(text string) (netip.Prefix, bool) {
	text = strings.TrimSpace(text)
	if addr, err := netip.ParseAddr(text); err == nil {
		addr = ipaddr.Canonical(addr)
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	network, err := netip.ParsePrefix(text)
	if network.Addr().Is4In6() && network.Bits() >= 96 {
		network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-96)
	}
	return network, err == nil
}
