package main

import "github.com/protoguard/protoguard/interceptor"

func init() {
	partitions = func(n int) []interceptor.Option {
		return []interceptor.Option{interceptor.WithPartitions(n), interceptor.WithRecordedPartitions()}
	}
}
