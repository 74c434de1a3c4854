package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

var errNoImage = errors.New("this is no buf image or descriptor set in binary or JSON: make one with `buf build -o rules.binpb`")

// readImage goes by the content, since standard input has no file name.
func readImage(path string) (*protoregistry.Files, error) {
	data, err := readFile(path)
	if err == nil && bytes.HasPrefix(data, []byte("\x1f\x8b")) {
		var unpacked *gzip.Reader
		if unpacked, err = gzip.NewReader(bytes.NewReader(data)); err == nil {
			data, err = readBounded(unpacked)
		}
	}
	if err != nil {
		return nil, err
	}
	// A buf image is a descriptor set with one more field in each file.
	var set descriptorpb.FileDescriptorSet
	// Binary can begin with a line break and a brace too, so it has the first try.
	if proto.Unmarshal(data, &set) != nil || len(set.GetFile()) == 0 || json.Valid(data) {
		if err := unmarshalJSON(asUTF8(data), &set); err != nil {
			return nil, err
		}
	}
	if len(set.GetFile()) == 0 {
		return nil, errNoImage
	}
	return link(set.GetFile())
}

// readFile takes "-" for standard input.
func readFile(path string) ([]byte, error) {
	if path == "-" {
		return readBounded(os.Stdin)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readBounded(file)
}

func readBounded(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxDescriptorBytes+1))
	if len(data) > maxDescriptorBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", maxDescriptorBytes>>20)
	}
	return data, err
}

// asUTF8 follows a byte order mark, which Windows' shells and editors write.
func asUTF8(text []byte) []byte {
	text, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), text) // the parser reports what is wrong with it
	return text
}

func unmarshalJSON(text []byte, set *descriptorpb.FileDescriptorSet) error {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return errNoImage
	}
	// The unknown fields are buf's own, and other people's options.
	if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, set); err != nil {
		return err
	}
	var all declarations
	if err := json.Unmarshal(text, &all); err != nil {
		return err
	}
	return all.checkPolicies()
}

// declarations is a descriptor set, a file, a service or a method in JSON.
type declarations struct {
	Name                  string
	Options               map[string]json.RawMessage
	File, Service, Method []declarations
}

// checkPolicies reads our own options again, strictly, so that none is dropped unseen.
func (d declarations) checkPolicies() error {
	for name, option := range d.Options {
		if !strings.HasPrefix(name, "[protoguard.v1.") {
			continue
		}
		if err := protojson.Unmarshal(option, &protoguardv1.Policy{}); err != nil {
			return fmt.Errorf("%s: within the option %s: %w", d.Name, name, err)
		}
	}
	for _, children := range [][]declarations{d.File, d.Service, d.Method} {
		for _, child := range children {
			if err := child.checkPolicies(); err != nil {
				return err
			}
		}
	}
	return nil
}
