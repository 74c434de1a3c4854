// Package answer encodes what a handler answered, for an idempotency record.
// docs/formats.md describes the format.
package answer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

const version = 1

// The fields that follow the version byte. All are length-delimited. The
// response or the status comes last, so that no truncation is a valid answer.
const (
	fieldHeader             protowire.Number = 1
	fieldTrailer            protowire.Number = 2
	fieldResponse           protowire.Number = 3
	fieldStatus             protowire.Number = 4
	fieldFingerprintVersion protowire.Number = 5
	// fieldNoMessage is empty, and ends the success of a plain HTTP route. A build that
	// does not know it finds no answer, where an empty response would be a wrong one.
	fieldNoMessage protowire.Number = 6
)

// BodyKey is where the Header of a plain HTTP route's answer has its body.
const BodyKey = ":body"

// MessageKey is where it has the fingerprint of the message alone, if the record's covers more.
const MessageKey = ":message"

var errMalformed = errors.New("the stored answer is malformed")

// An Answer holds either a Response or a Status that is not OK. The success of a
// plain HTTP route has neither, and is all in its Header.
type Answer struct {
	Response        proto.Message
	Status          *spb.Status
	Header, Trailer map[string][]string
	// FingerprintVersion is that of the rule under which the call ran, or zero.
	FingerprintVersion uint32
}

// Encode fails where protobuf cannot marshal the response or the status.
func (a Answer) Encode() ([]byte, error) {
	field, body := fieldResponse, a.Response
	if a.Status != nil {
		field, body = fieldStatus, a.Status
	} else if a.Response == nil && len(a.Header[BodyKey]) > 0 {
		field = fieldNoMessage
	}
	data := appendMetadata([]byte{version}, fieldHeader, a.Header)
	data = appendMetadata(data, fieldTrailer, a.Trailer)
	if a.FingerprintVersion != 0 {
		data = protowire.AppendTag(data, fieldFingerprintVersion, protowire.BytesType)
		data = binary.BigEndian.AppendUint32(protowire.AppendVarint(data, 4), a.FingerprintVersion)
	}
	size := proto.Size(body)
	data = protowire.AppendTag(data, field, protowire.BytesType)
	data = protowire.AppendVarint(data, uint64(size)) //nolint:gosec // a size is not negative
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(slices.Grow(data, size), body)
}

func appendMetadata(data []byte, field protowire.Number, md map[string][]string) []byte {
	for _, name := range slices.Sorted(maps.Keys(md)) {
		for _, value := range md[name] {
			data = protowire.AppendTag(data, field, protowire.BytesType)
			data = protowire.AppendBytes(data, append(protowire.AppendString(nil, name), value...))
		}
	}
	return data
}

// Decode reads an answer. If it has a response, that is read into response.
func Decode(data []byte, response proto.Message) (Answer, error) {
	if len(data) == 0 {
		return Answer{}, errMalformed
	}
	if data[0] != version {
		return Answer{}, fmt.Errorf("the stored answer has format %d, and this build reads only %d", data[0], version)
	}
	a := Answer{Header: map[string][]string{}, Trailer: map[string][]string{}}
	for data = data[1:]; ; {
		field, kind, n := protowire.ConsumeTag(data)
		if n < 0 || kind != protowire.BytesType {
			return Answer{}, errMalformed
		}
		value, m := protowire.ConsumeBytes(data[n:])
		if m < 0 {
			return Answer{}, errMalformed
		}
		data = data[n+m:]

		var ok bool
		switch field {
		case fieldHeader:
			ok = decodeMetadata(value, a.Header)
		case fieldTrailer:
			ok = decodeMetadata(value, a.Trailer)
		case fieldFingerprintVersion:
			if ok = len(value) == 4; ok {
				a.FingerprintVersion = binary.BigEndian.Uint32(value)
			}
		case fieldResponse:
			a.Response = response
			ok = len(data) == 0 && proto.Unmarshal(value, response) == nil
		case fieldStatus:
			a.Status = &spb.Status{}
			ok = len(data) == 0 && proto.Unmarshal(value, a.Status) == nil && a.Status.GetCode() != 0
		case fieldNoMessage:
			ok = len(data) == 0
		default:
			ok = true // a later version's addition
		}
		if !ok {
			return Answer{}, errMalformed
		}
		if field == fieldResponse || field == fieldStatus || field == fieldNoMessage {
			return a, nil
		}
	}
}

func decodeMetadata(entry []byte, md map[string][]string) bool {
	name, n := protowire.ConsumeString(entry)
	if n < 0 {
		return false
	}
	md[name] = append(md[name], string(entry[n:]))
	return true
}
