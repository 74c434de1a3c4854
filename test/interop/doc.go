// Package interop runs grpc-go's interop cases through `protoguard serve`. It is a module of
// its own, so that users do not inherit what those cases import.
package interop
