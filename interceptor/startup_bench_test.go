package interceptor_test

import (
	"fmt"
	"runtime"
	"testing"

	"google.golang.org/protobuf/reflect/protodesc"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

// BenchmarkStartup shows how New grows with the API, and how much a Guard keeps.
func BenchmarkStartup(b *testing.B) {
	for _, methods := range []int{100, 993, 4000} {
		b.Run(fmt.Sprint(methods), func(b *testing.B) {
			files, err := protodesc.NewFiles(prototest.LargeAPI(b, methods))
			if err != nil {
				b.Fatal(err)
			}
			before := liveMegabytes()
			var guard *interceptor.Guard
			b.ReportAllocs()
			for b.Loop() {
				if guard, err = interceptor.New(interceptor.WithTrustedProxies(), interceptor.WithFiles(files)); err != nil {
					b.Fatal(err)
				}
				if err := guard.Close(); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(liveMegabytes()-before, "MB-kept")
			runtime.KeepAlive(guard)
			runtime.KeepAlive(files)
		})
	}
}

func liveMegabytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc) / 1e6
}
