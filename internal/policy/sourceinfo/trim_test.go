package sourceinfo_test

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protodesc"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/policy/sourceinfo"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestTrimKeepsThePositionsOfMistakes(t *testing.T) {
	set := prototest.DescriptorSet(t, map[string]string{"test.proto": prototest.Header + `
option (protoguard.v1.file).store = "a";
message M { string id = 1; }
service S {
  option (protoguard.v1.service).store = "b";
  rpc Call(M) returns (M) { option (protoguard.v1.method).store = "c"; }
}`})
	sourceinfo.Trim(set.GetFile())
	files, err := protodesc.NewFiles(set)
	if err != nil {
		t.Fatal(err)
	}
	_, err = policy.Compile(files, policy.Config{})
	for _, position := range []string{"test.proto:2:1:", "test.proto:5:3:", "test.proto:6:29:"} {
		if err == nil || !strings.Contains(err.Error(), position) {
			t.Errorf("nothing at %s in %v", position, err)
		}
	}
	message, err := files.FindDescriptorByName("test.v1.M")
	if err != nil || message.ParentFile().SourceLocations().ByDescriptor(message).Path != nil {
		t.Errorf("a message keeps its position: %v", err)
	}
}
