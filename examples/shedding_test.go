package examples_test

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/protoguard/protoguard/examples/internal/recipesv1"
	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
)

// A renderer's GPU is busy until done is closed.
type renderer struct {
	pb.UnimplementedImageServiceServer
	started chan string
	done    chan struct{}
}

func (r renderer) Render(ctx context.Context, _ *pb.RenderRequest) (*pb.RenderResponse, error) {
	r.started <- userOf(ctx)
	<-r.done
	return &pb.RenderResponse{}, nil
}

func Example_slowBackEnd() {
	plans := map[string]string{"paying": "pro"}
	gpu := renderer{started: make(chan string, 100), done: make(chan struct{})}
	s := start(&pb.ImageService_ServiceDesc, gpu,
		interceptor.WithVar("plan", func(ctx context.Context, _ proto.Message) (string, error) { return plans[userOf(ctx)], nil }))
	defer s.stop()
	render := func(user string) error {
		_, err := pb.NewImageServiceClient(s.conn).Render(as(user), &pb.RenderRequest{})
		return err
	}

	// The GPU hangs with all the calls that `max` allows.
	hung := make(chan map[string]int)
	go func() { hung <- atOnce(64, func(int) error { return render("free") }) }()
	for range 64 {
		<-gpu.started
	}
	refusal := guardtest.RefusalOf(render("free"))
	fmt.Println("one more:", refusal.Reason, "by", refusal.Rule)
	close(gpu.done)
	fmt.Println("the others:", <-hung)
	fmt.Println("afterwards:", outcome(render("paying")))

	// Output:
	// one more: SERVER_OVERLOADED by gpu
	// the others: map[OK:64]
	// afterwards: OK
}
