package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/internal/redislink/inspect"
)

// DoctorOptions says how the servers use Redis, or are going to.
type DoctorOptions struct {
	// Namespace is the servers' WithNamespace. Default "pg".
	Namespace string
	// StoreTimeout is the servers' WithStoreTimeout. Default 250ms.
	StoreTimeout time.Duration
	// ReplicaAcks is the servers' WithReplicaAcks.
	ReplicaAcks int
	// Partitions is the servers' WithPartitions, or 0 if they lack that option. Nil stands for
	// whatever the namespace has recorded.
	Partitions *int
	// Timeout bounds the wait for each answer from Redis. Default 5s.
	Timeout time.Duration
}

// A Diagnosis is what [Doctor] found.
type Diagnosis struct {
	// Sound is true unless a check failed. A check that could not be made does not count as failed.
	Sound bool `json:"sound"`
	// Masters holds the addresses of a Cluster's masters.
	Masters  []string  `json:"masters,omitempty"`
	Findings []Finding `json:"findings"`
}

// A Finding is one result of a check. A check can have several.
type Finding struct {
	// Check is "version", "topology", "coverage", "eviction", "persistence", "replicas",
	// "memory", "scripting", "commands", "channel", "round_trip" or "partitions".
	Check  string      `json:"check"`
	Status CheckStatus `json:"status"`
	// Masters names the Cluster masters that the finding is about. It is empty for a finding about
	// the whole deployment.
	Masters []string `json:"masters,omitempty"`
	// Detail and Remedy are for people, and their wording may change.
	Detail string `json:"detail"`
	// Promises names the promises in docs/guarantees.md that are at risk, such as "exact" or "at
	// most once". It is empty if only speed or an option is at stake.
	Promises []string `json:"promises,omitempty"`
	Remedy   string   `json:"remedy,omitempty"`
}

// A CheckStatus is the verdict of a [Finding].
type CheckStatus string

const (
	// Passed needs no remedy.
	Passed CheckStatus = "ok"
	// Warning means that a promise would not survive some failure, or that calls are slower than they need be.
	Warning CheckStatus = "warning"
	// Failed means that a promise is void, or that calls are refused.
	Failed CheckStatus = "failed"
	// NotChecked means that Redis would not tell, as on some hosted services.
	NotChecked CheckStatus = "not_checked"
)

const (
	checkVersion     = "version"
	checkTopology    = "topology"
	checkCoverage    = "coverage"
	checkEviction    = "eviction"
	checkPersistence = "persistence"
	checkReplicas    = "replicas"
	checkMemory      = "memory"
	checkScripting   = "scripting"
	checkCommands    = "commands"
	checkChannel     = "channel"
	checkRoundTrip   = "round_trip"
	checkPartitions  = "partitions"
)

var checkOrder = []string{
	checkVersion, checkTopology, checkCoverage, checkEviction, checkPersistence, checkReplicas, checkMemory,
	checkScripting, checkCommands, checkChannel, checkRoundTrip, checkPartitions,
}

// The promises that each kind of trouble puts at risk.
var (
	ifEvicted     = []string{"exact", "at most once", "exclusive", "replay-safe"}
	ifDataIsLost  = []string{"exact", "at most once", "exclusive"}
	ifClaimIsLost = []string{"at most once", "exclusive"}
	ifCallsFail   = []string{"exact"} // the fallback decides limits; the others hold, by refusing
)

const (
	outageSymptoms = "each server counts alone, and refuses calls with idempotency or a lock"
	checkAgain     = "mend what failed, and check again"
)

// Doctor checks whether Redis can keep the guard's promises. On Cluster it checks every master. It
// needs no rules and no server, and leaves no key behind. Give it the servers' Redis user, and run
// it where they run. If Redis cannot be reached the error is [ErrUnavailable].
func Doctor(ctx context.Context, client redis.UniversalClient, opts DoctorOptions) (Diagnosis, error) {
	if opts.StoreTimeout < 0 || opts.Timeout < 0 || opts.ReplicaAcks < 0 {
		return Diagnosis{}, fail(ErrInvalid, "the timeouts and the number of replica acknowledgements cannot be negative")
	}
	if n := opts.Partitions; n != nil && (*n < 0 || *n > redislink.MaxPartitions) {
		return Diagnosis{}, fail(ErrInvalid, "the number of partitions is %d, want 0 to %d", *n, redislink.MaxPartitions)
	}
	opts.StoreTimeout, opts.Timeout = cmp.Or(opts.StoreTimeout, redislink.DefaultTimeout), cmp.Or(opts.Timeout, defaultTimeout)
	inspector, err := inspect.New(client, opts.Namespace, opts.Timeout)
	if err != nil {
		return Diagnosis{}, fail(ErrInvalid, "%w", err)
	}
	d := &doctor{Inspector: inspector, opts: opts}
	masters, err := within(ctx, opts.Timeout, d.Masters)
	if finding, ok := layoutFinding(err); ok {
		return d.diagnosis([]Finding{finding}), nil
	} else if err != nil {
		return Diagnosis{}, unavailable(err)
	}

	var examining sync.WaitGroup
	for _, m := range masters {
		e := &examination{doctor: d, Master: m}
		d.masters = append(d.masters, e)
		examining.Go(func() { e.run(ctx) })
	}
	examining.Wait()
	if !slices.ContainsFunc(d.masters, func(e *examination) bool { return e.lost == nil }) {
		return Diagnosis{}, unavailable(d.masters[0].lost)
	}
	if d.masters[0].info.isSentinel() {
		d.masters = nil // their findings are about the wrong server
		return d.diagnosis([]Finding{sentinelFinding()}), nil
	}
	whole := []Finding{d.topology(ctx), d.partitions(ctx)}
	if err := ctx.Err(); err != nil {
		return Diagnosis{}, unavailable(err)
	}
	return d.diagnosis(whole), nil
}

type doctor struct {
	*inspect.Inspector
	opts    DoctorOptions
	masters []*examination
}

// diagnosis adds the masters' findings to those about the whole, and joins the ones that are alike.
func (d *doctor) diagnosis(findings []Finding) Diagnosis {
	var addrs []string
	for _, e := range d.masters {
		if d.IsCluster() {
			addrs = append(addrs, e.Addr)
		}
		for _, f := range e.findings {
			i := slices.IndexFunc(findings, func(g Finding) bool { return g.Check == f.Check && g.Detail == f.Detail })
			if i < 0 {
				i, findings = len(findings), append(findings, f)
			}
			if d.IsCluster() {
				findings[i].Masters = append(findings[i].Masters, e.Addr)
			}
		}
	}
	slices.SortStableFunc(findings, func(a, b Finding) int { return slices.Index(checkOrder, a.Check) - slices.Index(checkOrder, b.Check) })
	return Diagnosis{
		Sound: !slices.ContainsFunc(findings, func(f Finding) bool { return f.Status == Failed }), Masters: addrs, Findings: findings,
	}
}

func found(check string, status CheckStatus, format string, args ...any) Finding {
	return Finding{Check: check, Status: status, Detail: fmt.Sprintf(format, args...)}
}

func (f Finding) risks(promises []string, remedy string, args ...any) Finding {
	f.Promises, f.Remedy = slices.Clone(promises), fmt.Sprintf(remedy, args...)
	return f
}

// within gives up on ask after the timeout, since go-redis's reads ignore their context.
func within[T any](ctx context.Context, timeout time.Duration, ask func(context.Context) (T, error)) (none T, _ error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no reply from Redis within %v", timeout))
	defer cancel()
	var answer T
	done := make(chan error, 1)
	go func() {
		var err error
		answer, err = ask(ctx)
		done <- err
	}()
	select {
	case err := <-done:
		return answer, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// isReply reports whether Redis itself sent the error, and so is there.
func isReply(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}
