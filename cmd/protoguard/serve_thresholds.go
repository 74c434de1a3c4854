package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/ground/retry"
)

const (
	noticePatience    = 10 * time.Minute
	noticeMaxPause    = 30 * time.Second
	maxWaitingNotices = 10_000
)

// A notice is the webhook's body.
type notice struct {
	Namespace string    `json:"namespace"`
	Method    string    `json:"method"`
	Rule      string    `json:"rule"`
	Key       []string  `json:"key"`
	Percent   int       `json:"percent"`
	Used      int64     `json:"used"`
	Included  int64     `json:"included"`
	PeriodEnd time.Time `json:"period_end"`
}

// A notifier stands in for a threshold hook in Go. It posts in the background, so that no call waits for the webhook.
type notifier struct {
	url       string // empty without a webhook
	namespace string
	logger    *slog.Logger
	client    http.Client
	posts     *retry.Pool
}

func newNotifier(webhook string, s *session, logger *slog.Logger) (*notifier, error) {
	n := &notifier{url: strings.TrimSpace(webhook), namespace: s.Namespace, logger: logger, posts: retry.NewPool()}
	if u, err := url.Parse(n.url); n.url != "" && (err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "") {
		return nil, errors.New("--threshold-webhook takes a URL that begins with http:// or https://")
	}
	n.client.Timeout = s.Timeout
	// A redirect would turn the POST into a GET, whose success would hide the loss.
	n.client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return n, nil
}

// notify logs neither the key nor the URL, since each may be a secret.
func (n *notifier) notify(_ context.Context, e interceptor.ThresholdEvent) {
	logger := n.logger.With("method", e.Method, "rule", e.Rule, "percent", e.Percent)
	if n.url == "" {
		logger.Warn("a key has reached a share in notify_at, and there is no --threshold-webhook to tell")
		return
	}
	body, err := json.Marshal(notice{n.namespace, e.Method, e.Rule, append([]string{}, e.Key...), e.Percent, e.Used, e.Included, e.PeriodEnd.UTC()})
	const lost = "--threshold-webhook has missed a notice"
	if err != nil {
		logger.Error(lost, "error", err)
		return
	}
	if !n.posts.Go(maxWaitingNotices, retry.Task{
		For: noticePatience, MaxPause: noticeMaxPause,
		Try: func(ctx context.Context) bool {
			err = n.post(ctx, body)
			return err == nil
		},
		End: func(_ context.Context, done bool) {
			if !done {
				logger.Error(lost, "error", err)
			}
		},
	}) {
		logger.Error(lost, "error", "too many notices are waiting")
	}
}

func (n *notifier) post(ctx context.Context, body []byte) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, n.url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	res, err := n.client.Do(req)
	if err != nil {
		return errors.Unwrap(err) // without the URL
	}
	defer res.Body.Close()
	if res.StatusCode/100 != 2 {
		return fmt.Errorf("it answered %s", res.Status)
	}
	return nil
}

// close gives the notices that wait the time of one more post.
func (n *notifier) close() {
	grace, cancel := context.WithTimeout(context.Background(), n.client.Timeout)
	defer cancel()
	n.posts.Close(grace)
}
