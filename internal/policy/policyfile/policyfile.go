// Package policyfile reads the text of a policy file. prototext decides what a
// file means. It keeps no positions and stops at the first mistake, so an outline
// of the text supplies the positions and finds the other mistakes.
package policyfile

import (
	"fmt"
	"io"
	"io/fs"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/encoding/prototext"

	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

const (
	maxBytes = 4 << 20
	// The schema has five levels.
	maxDepth    = 16
	maxProblems = 100
)

// A Position counts from 1. It is zero for the file as a whole.
type Position struct{ Line, Column int }

// A Problem is a part of the text that could not be read.
type Problem struct {
	Position
	Text string
	// Typed is a name that is none of Choices.
	Typed   string
	Choices []string
}

// An Entry is what could be read of one entry.
type Entry struct {
	// Selector is as [CleanSelector] returns it.
	Selector string
	Policy   *protoguardv1.Policy
	// Damaged says that a part of it is missing, for which there is a Problem.
	Damaged bool

	outline *field
}

// Find returns the position of a path within the entry, such as
// "policy.lock[1].wait". If that is not written, it returns the nearest that is.
func (e *Entry) Find(path string) (at Position, written bool) { return e.outline.find(path) }

// Read returns a file's content, or enough of it for [Parse] to refuse its size.
func Read[F fs.File](open func(string) (F, error), path string) ([]byte, error) {
	file, err := open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxBytes+1))
}

// With lone carriage returns, the first comment would take in the whole file.
var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Parse returns the entries as far as they can be read, and what cannot.
func Parse(content []byte) ([]*Entry, []Problem) {
	if len(content) > maxBytes {
		return nil, []Problem{{Text: fmt.Sprintf("the file is larger than %d MiB", maxBytes>>20)}}
	}
	content, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	text := lineEnds.Replace(string(content))
	if err != nil || strings.Contains(text, "\x00") {
		return nil, []Problem{{Text: "this is not text in UTF-8, or in UTF-16 with a byte-order mark"}}
	}

	root, syntaxError := outline(text)
	var file protoguardv1.PolicyFile
	var d diagnosis
	if err := prototext.Unmarshal([]byte(text), &file); err != nil {
		file.Reset()
		d.readFields(root, file.ProtoReflect())
		if syntaxError != nil {
			d.problems = append(d.problems, *syntaxError)
		} else if len(d.problems) == 0 {
			return nil, []Problem{{Text: err.Error()}}
		}
	}
	entries := make([]*Entry, len(file.GetEntry()))
	for i, entry := range file.GetEntry() {
		e := &Entry{Selector: CleanSelector(entry.GetSelector()), Policy: entry.GetPolicy(), outline: &field{}}
		if i < len(root.fields) {
			e.outline, e.Damaged = root.fields[i], root.fields[i].damaged
		}
		entries[i] = e
	}
	return entries, d.problems
}
