package redislink

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
)

//go:embed sequel.lua
var sequelLua string

var errLeftOut = notSent(errors.New("the sequel was left out"))

// A Sequel is a call that runs straight after another, in the same script, and so
// costs no round trip. The other call fares just as it would alone. The sequel is
// left out if that call fails, is large, or has its keys in another slot, and while
// partitions move.
type Sequel struct {
	// IfGranted leaves it out unless the other call's apply also returned true.
	IfGranted bool
	// Sending, if set, is called before the sequel leaves.
	Sending func()
	// Undo, if set, returns a sequel for the call that undoes the other one.
	Undo func() *Sequel

	procedure *Procedure
	call      Call
	reply     []string
	err       error
}

// Sequel returns call as a sequel, for the [Call.Then] of a call on the same link.
func (p *Procedure) Sequel(call Call) *Sequel {
	return &Sequel{procedure: p, call: call, err: errLeftOut}
}

// Result returns what [Procedure.Run] would have. The error of a sequel that was
// left out matches [ErrNotSent].
func (s *Sequel) Result() ([]string, error) { return s.reply, s.err }

// RunAlone sends a sequel that no call has carried.
func (s *Sequel) RunAlone(ctx context.Context) {
	s.sending()
	s.reply, s.err = s.procedure.Run(ctx, s.call)
}

func (s *Sequel) sending() {
	if s.Sending != nil {
		s.Sending()
	}
}

// carries reports whether call can take its sequel along.
func (p *Procedure) carries(call Call) bool {
	s := call.Then
	return s != nil && s.procedure.link == p.link && call.size()+s.call.size() < largeValue &&
		call.width()+s.call.width() < maxCallWidth/2 && p.link.allIn(p.link.Slot(call.Keys[0]), call.thenKeys)
}

// runWithSequel sends both as one call, in the form that sequel.lua describes.
func (p *Procedure) runWithSequel(ctx context.Context, call Call) ([]string, error) {
	s, condition := call.Then, ""
	if s.IfGranted {
		condition = "g"
	}
	both := Call{
		Keys:    slices.Concat(call.Keys, call.thenKeys),
		Args:    slices.Concat([]string{strconv.Itoa(len(call.Keys)), strconv.Itoa(len(call.Args)), condition}, call.Args, s.call.Args),
		Durable: call.Durable || s.call.Durable,
		Urgent:  call.Urgent,
	}
	if late := call.Late; late != nil {
		both.Late = func(reply []string) {
			if own, _, err := splitReply(reply); err == nil {
				late(own)
			}
		}
	}
	s.sending()
	reply, err := p.followedBy(s.procedure).send(ctx, both)
	var rest []string
	if err == nil {
		reply, rest, err = splitReply(reply)
	}
	switch {
	case errors.Is(err, ErrScript): // the first call's, so the sequel was not reached
	case err != nil:
		s.err = err
	case len(rest) == 0:
	case rest[0] != "":
		s.err = fmt.Errorf("%w: %s", ErrScript, rest[0])
	default:
		s.reply, s.err = rest[1:], nil
	}
	return reply, err
}

func splitReply(reply []string) (own, rest []string, err error) {
	if len(reply) > 0 {
		if n, err := strconv.Atoi(reply[0]); err == nil && n >= 0 && n < len(reply) {
			return reply[1 : 1+n], reply[1+n:], nil
		}
	}
	return nil, nil, errMalformed
}

// followedBy returns the procedure that runs a call of p and a sequel of next.
func (p *Procedure) followedBy(next *Procedure) *Procedure {
	both, ok := p.pairs.Load(next)
	if !ok {
		scoped := func(lua string) string { return "(function()\n" + lua + "\nreturn apply\nend)()" }
		second := "first"
		if next != p {
			second = scoped(next.lua)
		}
		lua := "local first = " + scoped(p.lua) + "\nlocal second = " + second + "\n" + sequelLua
		both, _ = p.pairs.LoadOrStore(next, p.link.NewProcedure(lua))
	}
	return both.(*Procedure) // the map holds nothing else
}
