package admin

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/redislink/inspect"
)

var (
	// stateError matches the refusals that come from a server's state, and that no ACL would cure.
	stateError = regexp.MustCompile(`\b(OOM|READONLY|MISCONF|NOREPLICAS|CLUSTERDOWN|MASTERDOWN|LOADING|BUSY)\b[^.]*`)
	// keyDenied matches an ACL's refusal of a key, as Redis 6.2 to 8 word it in and out of scripts.
	keyDenied = regexp.MustCompile(`access (a|one of the|at least one of the|the '.*') key`)
)

func (e *examination) tryCommands(ctx context.Context) {
	e.refused = map[string]error{}
	for _, need := range inspect.Needs {
		if need.For == inspect.ForCluster && !e.IsCluster() || !need.Direct && e.refused["eval"] != nil {
			continue
		}
		_, e.refused[need.Name] = ask(ctx, e, func(ctx context.Context) (struct{}, error) { return struct{}{}, e.Try(ctx, e.Master, need) })
	}
}

// denied returns the commands with these purposes that are denied, renamed or disabled.
func (e *examination) denied(purposes ...inspect.Purpose) (names []string) {
	for _, need := range inspect.Needs {
		if err := e.refused[need.Name]; err != nil && slices.Contains(purposes, need.For) && !isCircumstance(err) {
			names = append(names, need.Name)
		}
	}
	return names
}

// isCircumstance reports whether Redis refused a command for a reason other than the command
// itself.
func isCircumstance(err error) bool {
	return errors.Is(err, inspect.ErrElsewhere) || stateError.MatchString(err.Error()) || keyDenied.MatchString(err.Error())
}

// refusalLike returns the first part of a refusal that matches pattern.
func (e *examination) refusalLike(pattern *regexp.Regexp) string {
	for _, need := range inspect.Needs {
		if err := e.refused[need.Name]; err != nil && pattern.MatchString(err.Error()) {
			return pattern.FindString(err.Error())
		}
	}
	return ""
}

func upper(names []string) string {
	return strings.ToUpper(strings.ReplaceAll(strings.Join(names, ", "), "|", " "))
}

func allow(names []string) string {
	return "add +" + strings.Join(names, " +") + " to the user's ACL, and undo any rename-command"
}

func (e *examination) scripting() Finding {
	if names := e.denied(inspect.ForScripts); names != nil {
		return found(checkScripting, Failed, "Redis refuses %s, so %s", upper(names), outageSymptoms).risks(ifCallsFail, "%s", allow(names))
	}
	if e.refused["eval"] != nil {
		return e.untried(checkScripting)
	}
	return found(checkScripting, Passed, "EVAL and EVALSHA run")
}

// untried is the finding of a check that needs a script, where none runs.
func (e *examination) untried(check string) Finding {
	if err := e.refused["eval"]; errors.Is(err, inspect.ErrElsewhere) {
		return found(check, NotChecked, "%v", inspect.ErrElsewhere).risks(ifCallsFail, "check again through a Cluster client, and outside a resharding")
	}
	return found(check, NotChecked, "no script could be run").risks(ifCallsFail, checkAgain)
}

func (e *examination) commands() (findings []Finding) {
	if e.refusalLike(keyDenied) != "" {
		findings = append(findings, found(checkCommands, Failed, "the user may not read and write the namespace's keys, so %s", outageSymptoms).
			risks(ifCallsFail, "check the namespace, or add ~%s:* to the user's ACL", e.Namespace()))
	}
	if state := e.refusalLike(stateError); state != "" {
		findings = append(findings, found(checkCommands, Failed, "Redis answers %q, so %s", state, outageSymptoms).
			risks(ifCallsFail, "make it take writes: see its memory, its disk, its role and its replicas"))
	}
	add := func(purpose inspect.Purpose, status CheckStatus, promises []string, effect string) {
		if names := e.denied(purpose); names != nil {
			findings = append(findings, found(checkCommands, status, "Redis refuses %s, so %s", upper(names), effect).risks(promises, "%s", allow(names)))
		}
	}
	add(inspect.ForCalls, Failed, ifCallsFail, outageSymptoms)
	add(inspect.ForCluster, Warning, ifCallsFail, "calls fail while a slot migrates, or wait for another master that is down")
	if e.opts.ReplicaAcks > 0 {
		add(inspect.ForReplicaAcks, Failed, ifClaimIsLost, "calls with idempotency or a lock are refused")
	} else {
		add(inspect.ForReplicaAcks, Warning, ifClaimIsLost, "WithReplicaAcks cannot be used")
	}
	add(inspect.ForMoves, Warning, nil, "the number of partitions cannot change")
	add(inspect.ForPartitions, Warning, nil, "a new namespace cannot be given partitions, nor a move be finished")
	add(inspect.ForHints, Warning, nil, "the servers cannot check its health and eviction policy in full")
	switch {
	case e.refused["eval"] != nil && e.refusalLike(keyDenied) == "":
		return append(findings, e.untried(checkCommands))
	case findings == nil:
		return []Finding{found(checkCommands, Passed, "all are allowed on %s:*", e.Namespace())}
	}
	return findings
}

func (e *examination) channel() Finding {
	if names := e.denied(inspect.ForWaking); names != nil {
		return found(checkChannel, Warning, "Redis refuses %s on %s, so duplicates and lock waiters only poll", upper(names), e.Channel()).
			risks(nil, "add &%s +subscribe +publish to the user's ACL", e.Channel())
	}
	if e.refused["eval"] != nil {
		return e.untried(checkChannel).risks(nil, checkAgain)
	}
	return found(checkChannel, Passed, "%s is open", e.Channel())
}
