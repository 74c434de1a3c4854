package main

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/idempotency"
)

func describe(d protoreflect.ServiceDescriptor) *grpc.ServiceDesc {
	desc := &grpc.ServiceDesc{ServiceName: string(d.FullName())}
	for i := range d.Methods().Len() {
		method := d.Methods().Get(i)
		info := &grpc.UnaryServerInfo{FullMethod: fmt.Sprintf("/%s/%s", d.FullName(), method.Name())}
		desc.Methods = append(desc.Methods, grpc.MethodDesc{
			MethodName: string(method.Name()),
			Handler: func(_ any, ctx context.Context, decode func(any) error, chain grpc.UnaryServerInterceptor) (any, error) {
				req := dynamicpb.NewMessage(method.Input())
				if err := decode(req); err != nil {
					return nil, err
				}
				return chain(ctx, req, info, func(ctx context.Context, _ any) (any, error) { return handle(ctx, method.Output()) })
			},
		})
	}
	return desc
}

// handle answers every method with the attempt. The header "end" directs it:
//
//	never  print "held", and never return
//	panic  panic
//	error  fail with NOT_FOUND and a detail
//	large  answer with more than is kept
func handle(ctx context.Context, output protoreflect.MessageDescriptor) (*dynamicpb.Message, error) {
	check(grpc.SetHeader(ctx, metadata.Pairs("served-by", "release")))
	check(grpc.SetTrailer(ctx, metadata.Pairs("receipt-bin", "\x00\xff", "receipt-bin", "release")))
	text := fmt.Sprint("release ", idempotency.Attempt(ctx))
	switch header(ctx, "end") {
	case "never":
		fmt.Println("held")
		select {}
	case "large":
		text = strings.Repeat("x", 2000)
	case "panic":
		panic("on request")
	case "error":
		return nil, must(status.New(codes.NotFound, "release").WithDetails(&errdetails.ResourceInfo{Owner: "release"})).Err()
	}
	response := dynamicpb.NewMessage(output)
	response.Set(output.Fields().ByName("text"), protoreflect.ValueOfString(text))
	return response, nil
}

func recovery(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (response any, err error) {
	defer func() {
		if recover() != nil {
			err = status.Error(codes.Internal, "recovered")
		}
	}()
	return next(ctx, req)
}

func header(ctx context.Context, name string) string {
	return strings.Join(metadata.ValueFromIncomingContext(ctx, name), "")
}
