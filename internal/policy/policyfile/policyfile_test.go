package policyfile

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/testing/expect"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

const sample = `# a comment with { and "
entry: [<selector: "a." 'B.*'; policy {}>, {
  selector: "a.B.C", # another
  policy { lock [] lock { name: "é#}" } lock { name: "\"" key: ["x", "y"] permits: 0x10 } }
}]
`

func TestSavedForms(t *testing.T) {
	crlf := strings.ReplaceAll(sample, "\n", "\r\n")
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(crlf)
		expect.NoError(t, err)
		return text
	}
	for name, text := range map[string]string{
		"clean": sample, "CRLF": crlf, "CR": strings.ReplaceAll(sample, "\n", "\r"), "BOM": "\ufeff" + sample,
		"UTF-16LE": utf16(unicode.LittleEndian), "UTF-16BE": utf16(unicode.BigEndian), "a comment in Latin-1": sample + "# caf\xe9",
	} {
		entries, problems := Parse([]byte(text))
		if len(entries) != 2 || problems != nil {
			t.Fatalf("%s: %d entries, and %v", name, len(entries), problems)
		}
		expect.Equal(t, name, entries[0].Selector+entries[1].Policy.GetLock()[0].GetName(), "a.B.*é#}")
		at, _ := entries[1].Find("policy.lock[1].key[1]")
		expect.Equal(t, name, at, Position{4, 70})
	}
}

func TestProblemsAreBounded(t *testing.T) {
	_, problems := Parse([]byte(strings.Repeat("entry { a: 1 }", 1000)))
	expect.Equal(t, "problems", len(problems), maxProblems+1)
}

func TestReachesBeyond(t *testing.T) {
	for selector, want := range map[string]bool{
		"shop.v1.Order.*": false, "shop.v1.Orders.Creat": false, "shop.v1.Order": false, "shop.v1.order": false,
		"*": true, "shop.*": true, "shop.v1.*": true, "shop.v1.admin.*": true, "shop.v1.admin.Users.Get": true, "shop.v2.Orders.*": true,
	} {
		expect.Equal(t, selector, ReachesBeyond(selector, map[protoreflect.FullName]bool{"shop.v1": true}), want)
	}
}

// The outline must agree with prototext on every valid file, and no invalid one may pass.
func FuzzOutline(f *testing.F) {
	f.Add(sample)
	f.Add(`entry{policy{rate_limit{algorithm:- 1 shadow:t limit[{count:1},{per:"1s"}]}}}`)
	f.Add(`entry { policy { disable_rules ["a"] } }`)
	f.Fuzz(func(t *testing.T, text string) {
		_, problems := Parse([]byte(text))
		if strings.ContainsAny(text, "\r\x00") || text != "" && text[0] >= 0xef {
			return // Parse changes such a text first
		}
		var want, got protoguardv1.PolicyFile
		if err := prototext.Unmarshal([]byte(text), &want); err != nil {
			if len(problems) == 0 {
				t.Fatalf("no problem, but %v", err)
			}
			return
		}
		root, problem := outline(text)
		var d diagnosis
		if d.readFields(root, got.ProtoReflect()); problem != nil || !proto.Equal(&got, &want) {
			t.Fatalf("got %v, want %v: %v %v", &got, &want, problem, d.problems)
		}
	})
}
