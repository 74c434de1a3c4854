package limiter

import (
	"testing"

	"github.com/protoguard/protoguard/internal/testing/redistest"
)

func TestMain(m *testing.M) { redistest.Main(m) }
