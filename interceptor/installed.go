package interceptor

import (
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/policy"
)

// installGrace is how long after one interceptor a program may take to ask for the other.
const installGrace = time.Second

// An installation notices that a server has only one of the two interceptors. The Guard never sees
// the calls that go unguarded, so the interceptor that is installed has to report it.
type installation struct {
	unary, stream slot
	logger        *slog.Logger
	once          sync.Once
	timer         *time.Timer
}

// A slot is the place of one interceptor.
type slot struct {
	remedy string
	taken  atomic.Bool
	// needed has, for each service that needs the interceptor, one of its methods that does.
	needed map[string]string
}

func newInstallation(set *policy.Set, logger *slog.Logger) *installation {
	in := &installation{logger: logger}
	in.unary.remedy, in.unary.needed = "add grpc.ChainUnaryInterceptor(guard.UnaryServerInterceptor()) to the server", map[string]string{}
	in.stream.remedy, in.stream.needed = "add grpc.ChainStreamInterceptor(guard.StreamServerInterceptor()) to the server", map[string]string{}
	for _, plan := range set.Plans() {
		s := &in.unary
		if plan.Method.IsStreamingClient() || plan.Method.IsStreamingServer() {
			s = &in.stream
		}
		s.needed[serviceOf(plan.FullMethod)] = plan.FullMethod
	}
	return in
}

func serviceOf(fullMethod string) string {
	return fullMethod[:strings.LastIndexByte(fullMethod, '/')+1]
}

// take notes that the program has asked for an interceptor, and logs if it does not ask for the
// other soon. It only logs, since the services that need the other may be served through Connect,
// or the program may only be their client.
func (in *installation) take(s, other *slot) {
	s.taken.Store(true)
	in.once.Do(func() {
		if len(other.needed) == 0 {
			return
		}
		in.timer = time.AfterFunc(installGrace, func() {
			if !other.taken.Load() {
				in.logger.Error("protoguard: an interceptor is missing, so gRPC does not enforce the rules of some methods: "+other.remedy,
					"methods", slices.Sorted(maps.Values(other.needed)))
			}
		})
	})
}

func (in *installation) close() {
	in.once.Do(func() {}) // for a take that is under way, or yet to come
	if in.timer != nil {
		in.timer.Stop()
	}
}

// check refuses a call whose service needs the interceptor and lacks it. A server
// registers a service whole, so here the mistake is certain.
func (s *slot) check(fullMethod string) error {
	if s.taken.Load() {
		return nil
	}
	if unguarded, ok := s.needed[serviceOf(fullMethod)]; ok {
		return status.Errorf(codes.Internal, "protoguard: the rules of %s are not enforced, since an interceptor is missing: %s", unguarded, s.remedy)
	}
	return nil
}
