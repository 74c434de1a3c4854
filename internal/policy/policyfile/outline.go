package policyfile

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

// A field is a name with one value. A list gives a field for each element.
type field struct {
	Position
	name string
	// value is the text of a scalar. A message has none, and may have fields.
	value  string
	fields []*field
	// damaged says that a field was dropped from it, at any depth.
	damaged bool
}

func (f *field) find(path string) (at Position, written bool) {
	for segment := range strings.SplitSeq(strings.Trim(path, "."), ".") {
		name, index, _ := strings.Cut(strings.TrimSuffix(segment, "]"), "[")
		n, _ := strconv.Atoi(index)
		inner := f.nth(name, n)
		if inner == nil {
			return f.Position, false
		}
		f = inner
	}
	return f.Position, true
}

func (f *field) nth(name string, n int) *field {
	for _, inner := range f.fields {
		if inner.name == name {
			if n--; n < 0 {
				return inner
			}
		}
	}
	return nil
}

const (
	spacePattern  = `(?:[ \t\n]|#.*)*`
	stringPattern = `"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'`
	wordPattern   = `(?:-` + spacePattern + `)?\w[\w.+-]*`
)

// nextToken has groups for the token, and for it again if it is a string or a word.
var nextToken = regexp.MustCompile(`^` + spacePattern + `((` + stringPattern + `)|(` + wordPattern + `)|.|$)`)

// An outliner follows the punctuation of the text format, and interprets no value.
type outliner struct {
	rest string
	// The current token, which is "" at the end.
	token            string
	at               Position
	isString, isWord bool
}

// outline returns the file's fields, up to the one that holds a syntax error.
func outline(text string) (*field, *Problem) {
	o, root := &outliner{rest: text, at: Position{1, 1}}, &field{}
	o.next()
	return root, o.message(root, "", 0)
}

func (o *outliner) next() {
	match := nextToken.FindStringSubmatchIndex(o.rest)
	passed := o.token + o.rest[:match[2]]
	if end := strings.LastIndexByte(passed, '\n'); end >= 0 {
		o.at, passed = Position{o.at.Line + strings.Count(passed, "\n"), 1}, passed[end+1:]
	}
	o.at.Column += utf8.RuneCountInString(passed)
	o.token, o.rest = o.rest[match[2]:match[3]], o.rest[match[3]:]
	o.isString, o.isWord = match[4] >= 0, match[6] >= 0
}

func (o *outliner) accept(token string) bool {
	if o.token != token {
		return false
	}
	o.next()
	return true
}

func (o *outliner) message(m *field, closer string, depth int) *Problem {
	if depth > maxDepth {
		return &Problem{Position: m.Position, Text: fmt.Sprintf("messages are nested more than %d deep", maxDepth)}
	}
	for !o.accept(closer) {
		switch {
		case o.token == "", o.token == "entry" && depth > 0:
			return &Problem{Position: m.Position, Text: fmt.Sprintf("syntax error: %.40q is still open on line %d: a %q is missing", m.name, o.at.Line, closer)}
		case !o.isWord:
			return o.unexpected("a field's name")
		}
		if problem := o.field(m, depth); problem != nil {
			return problem
		}
		_ = o.accept(",") || o.accept(";")
	}
	return nil
}

func (o *outliner) field(m *field, depth int) *Problem {
	name, at := o.token, o.at
	o.next()
	if !o.accept(":") && o.token != "{" && o.token != "<" && o.token != "[" {
		return o.unexpected(fmt.Sprintf(`":" or "{" after %.40q`, name))
	}
	if !o.accept("[") {
		return o.value(m, &field{Position: at, name: name}, depth)
	}
	for first := true; !o.accept("]"); first = false {
		if !first && !o.accept(",") {
			return o.unexpected(`"," or "]"`)
		}
		if problem := o.value(m, &field{Position: o.at, name: name}, depth); problem != nil {
			return problem
		}
	}
	return nil
}

func (o *outliner) value(m, f *field, depth int) (problem *Problem) {
	switch {
	case o.accept("{"):
		problem = o.message(f, "}", depth+1)
	case o.accept("<"):
		problem = o.message(f, ">", depth+1)
	case o.isWord:
		f.value = o.token
		o.next()
	case o.isString:
		var parts []string // adjacent strings are one value
		for ; o.isString; o.next() {
			parts = append(parts, o.token)
		}
		f.value = strings.Join(parts, " ")
	default:
		problem = o.unexpected(fmt.Sprintf("a value for %.40q", f.name))
	}
	if problem == nil {
		m.fields = append(m.fields, f)
	}
	return problem
}

func (o *outliner) unexpected(want string) *Problem {
	found, hint := fmt.Sprintf("%.40q", o.token), ""
	switch o.token {
	case "":
		found = "the end of the file"
	case `"`, "'":
		hint = "; a string must end on its line"
	case "/":
		hint = "; a comment starts with #, and a string needs quotes"
	case "*":
		hint = "; a selector needs quotes"
	case "“", "”", "„", "‘", "’":
		hint = "; use straight quotes"
	case "\u00a0":
		hint = "; replace the no-break space with a plain one"
	case "{", "-":
		hint = "; the file is in protobuf text format, not JSON or YAML"
	}
	return &Problem{Position: o.at, Text: fmt.Sprintf("syntax error: expected %s, found %s%s", want, found, hint)}
}
