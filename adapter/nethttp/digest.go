package nethttp

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// digest returns the hash of a request's method, URL and body. It leaves out the host,
// since a retry may go to another replica. docs/formats.md describes it.
func digest(r *http.Request, b *body) ([]byte, error) {
	// Middleware such as http.StripPrefix may have given two targets one URL.
	target := r.URL
	if sent, err := url.ParseRequestURI(r.RequestURI); err == nil {
		target = sent
	}
	content, err := digestContent(r, b)
	h := sha256.New()
	writeFields(h, r.Method, target.RequestURI(), r.URL.RequestURI(), r.PostForm.Encode(), string(content))
	return h.Sum(nil), err
}

func writeFields(h io.Writer, fields ...string) {
	for _, field := range fields {
		_, _ = fmt.Fprint(h, len(field), ":", field)
	}
}

func digestContent(r *http.Request, b *body) ([]byte, error) {
	if r.MultipartForm != nil { // middleware further out has read the body
		return digestFiles(r.MultipartForm)
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if strings.HasPrefix(kind, "multipart/") {
		if sum, err := digestParts(multipart.NewReader(b.read(), parameters["boundary"])); err == nil {
			return sum, nil
		}
	}
	return digestBytes(b.read())
}

func digestBytes(r io.Reader) ([]byte, error) {
	h := sha256.New()
	_, err := io.Copy(h, r)
	return h.Sum(nil), err
}

// digestParts leaves out the boundary, which most clients choose anew for a retry.
func digestParts(parts *multipart.Reader) ([]byte, error) {
	h := sha256.New()
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a wrapped one is a body that lacks its end
			return h.Sum(nil), nil
		} else if err != nil {
			return nil, err
		}
		content, err := digestBytes(part)
		if err != nil {
			return nil, err
		}
		writeFields(h, url.Values(part.Header).Encode(), string(content))
	}
}

func digestFiles(form *multipart.Form) ([]byte, error) {
	h := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(form.File)) {
		for _, header := range form.File[name] {
			file, err := header.Open()
			if err != nil {
				return nil, err
			}
			content, err := digestBytes(file)
			if err := errors.Join(err, file.Close()); err != nil {
				return nil, err
			}
			writeFields(h, url.Values(header.Header).Encode(), string(content))
		}
	}
	return h.Sum(nil), nil
}
