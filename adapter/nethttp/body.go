package nethttp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
)

// A body keeps what the guard reads of a request's body, for the handler to read again.
type body struct {
	source io.ReadCloser
	limit  int64 // of kept
	kept   bytes.Buffer
	// file has the rest of a larger body, once that has been read whole.
	file     *os.File
	fileSize int64
	// err is the first failure of reading.
	err error
}

func (b *body) Read(p []byte) (int, error) {
	if b.err != nil {
		return 0, b.err
	}
	n, err := b.source.Read(p)
	if b.kept.Write(p[:n]); int64(b.kept.Len()) > b.limit {
		n, err = 0, &http.MaxBytesError{Limit: b.limit}
	}
	if !errors.Is(err, io.EOF) {
		b.err = err
	}
	return n, err
}

// Close leaves the body open for the handler.
func (*body) Close() error { return nil }

// readRest reads to the end of a body of at most size bytes. It fails if the server
// cannot keep them. The caller's failures are left in b.err.
func (b *body) readRest(size int64) error {
	rest := &sourceReader{b, size, size - int64(b.kept.Len())}
	if _, err := b.kept.ReadFrom(io.LimitReader(rest, b.limit-int64(b.kept.Len()))); err != nil || int64(b.kept.Len()) < b.limit {
		return nil //nolint:nilerr // it is in b.err
	}
	if n, _ := io.CopyN(&b.kept, rest, 1); n == 0 {
		return nil
	}
	var err error
	if b.file, err = os.CreateTemp("", "protoguard-upload-"); err == nil {
		_ = os.Remove(b.file.Name()) // where an open file can be removed, a crash leaves nothing
		b.fileSize, err = io.Copy(b.file, rest)
	}
	if err != nil && b.err == nil {
		return fmt.Errorf("a request body of over %d bytes needs a temporary file; set TMPDIR to a writable folder, or raise nethttp.WithMaxBodySize: %w", b.limit, err)
	}
	return nil
}

// A sourceReader reads on in a body of at most size bytes, and notes a failure there.
type sourceReader struct {
	body       *body
	size, left int64
}

func (r *sourceReader) Read(p []byte) (int, error) {
	n, err := r.body.source.Read(p)
	if r.left -= int64(n); r.left < 0 {
		n, err = 0, &http.MaxBytesError{Limit: r.size}
	}
	if err != nil && !errors.Is(err, io.EOF) {
		r.body.err = err
	}
	return n, err
}

// read returns a new reader of all that has been read.
func (b *body) read() io.Reader {
	if b.file == nil {
		return bytes.NewReader(b.kept.Bytes())
	}
	return io.MultiReader(bytes.NewReader(b.kept.Bytes()), io.NewSectionReader(b.file, 0, b.fileSize))
}

// whole returns the body for the handler. Once complete, it does not need the connection,
// which the handler of an idempotent call may outlive.
func (b *body) whole(complete bool) io.ReadCloser {
	switch {
	case b.kept.Len() == 0 && (!complete || b.source == http.NoBody):
		return b.source
	case complete:
		return io.NopCloser(b.read())
	}
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(b.read(), b.source), b.source}
}

func (b *body) discard() {
	if b.file != nil {
		_ = b.file.Close()
		_ = os.Remove(b.file.Name())
	}
}
