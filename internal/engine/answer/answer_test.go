package answer_test

import (
	"bytes"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

var fixtures = map[string]answer.Answer{
	"response": {
		Response: wrapperspb.String("paid"),
		Header:   map[string][]string{"b": {"2", "1"}, "a-bin": {"\x00\xff"}},
		Trailer:  map[string][]string{"c": {""}},
	},
	"versioned": {Response: wrapperspb.String("paid"), FingerprintVersion: 0x01020304},
	"empty":     {Response: &wrapperspb.StringValue{}},
	"status": {
		Status:  &spb.Status{Code: 9, Message: "no", Details: []*anypb.Any{{TypeUrl: "t/x", Value: []byte{8, 1}}}},
		Trailer: map[string][]string{"c": {"3"}},
	},
}

func fixture(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile("testdata/v1-" + name + ".bin")
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func equal(a, b answer.Answer) bool {
	return proto.Equal(a.Response, b.Response) && proto.Equal(a.Status, b.Status) && a.FingerprintVersion == b.FingerprintVersion &&
		maps.EqualFunc(a.Header, b.Header, slices.Equal) && maps.EqualFunc(a.Trailer, b.Trailer, slices.Equal)
}

func TestVersion1(t *testing.T) {
	for name, want := range fixtures {
		data := fixture(t, name)
		if got, err := answer.Decode(data, &wrapperspb.StringValue{}); err != nil || !equal(got, want) {
			t.Errorf("%s decodes to %+v, %v", name, got, err)
		}
		if got, err := want.Encode(); err != nil || !bytes.Equal(got, data) {
			t.Errorf("%s encodes to %q, %v; want %q", name, got, err, data)
		}
		for n := range data {
			if _, err := answer.Decode(data[:n], &wrapperspb.StringValue{}); err == nil {
				t.Errorf("the first %d bytes of %s pass for an answer", n, name)
			}
		}
	}
}

func TestLaterVersions(t *testing.T) {
	if _, err := answer.Decode([]byte("\x01\x4a\x01x\x1a\x00"), &wrapperspb.StringValue{}); err != nil {
		t.Errorf("an added field: %v", err)
	}
	if _, err := answer.Decode([]byte("\x02\x1a\x00"), &wrapperspb.StringValue{}); err == nil || !strings.Contains(err.Error(), "format 2") {
		t.Errorf("another version: %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	for name := range fixtures {
		f.Add(fixture(f, name))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		first, err := answer.Decode(data, &wrapperspb.StringValue{})
		if err != nil {
			return
		}
		if (first.Response != nil) == (first.Status.GetCode() != 0) {
			t.Fatalf("neither a response nor an error: %+v", first)
		}
		if data, err = first.Encode(); err != nil {
			t.Fatal(err)
		}
		if second, err := answer.Decode(data, &wrapperspb.StringValue{}); err != nil || !equal(first, second) {
			t.Fatalf("%+v became %+v, %v", first, second, err)
		}
	})
}

// Earlier releases skip field 6 and so find no answer, where field 3 would give them an empty response.
func TestARoutesSuccessHasNoResponse(t *testing.T) {
	const stored = "\x01\x0a\x08\x05:bodyhi\x32\x00"
	data, err := answer.Answer{Header: map[string][]string{answer.BodyKey: {"hi"}}}.Encode()
	expect.NoError(t, err)
	expect.Equal(t, "the bytes", string(data), stored)
	a, err := answer.Decode([]byte(stored), &spb.Status{})
	expect.NoError(t, err)
	expect.Equal(t, "the answer", a, answer.Answer{Header: map[string][]string{answer.BodyKey: {"hi"}}, Trailer: map[string][]string{}})
}
