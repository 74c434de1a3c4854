version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - misspell
    - modernize
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - rowserrcheck
    - sloglint
    - sqlclosecheck
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    # Each floor of docs/architecture.md may import only what its rule allows. A name is a
    # prefix, unless it ends in $. Tests may reach up, for their rigs and fixtures.
    depguard:
      rules:
        ground:
          files: ["**/internal/ground/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/agnivade/levenshtein
            - github.com/xhit/go-str2duration/
        link:
          files: ["**/internal/redislink/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/redislink
            - github.com/cespare/xxhash/
            - github.com/redis/go-redis/
            - golang.org/x/sync/
        arithmetic:
          files: ["**/internal/count/**", "!$test"]
          list-mode: strict
          allow: [$gostd]
          deny:
            - { pkg: context, desc: the arithmetic never waits }
            - { pkg: database/, desc: the arithmetic does no I/O }
            - { pkg: io, desc: the arithmetic does no I/O }
            - { pkg: log, desc: the arithmetic does no I/O }
            - { pkg: net, desc: the arithmetic does no I/O }
            - { pkg: os, desc: the arithmetic does no I/O }
            - { pkg: sync, desc: the arithmetic has no goroutines }
            - { pkg: syscall, desc: the arithmetic does no I/O }
        # A mechanism knows no other, and no protobuf, gRPC or CEL. Its internal package does not know its public one.
        ratelimit:
          files: ["**/ratelimit/**", "**/internal/limiter/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/count
            - github.com/protoguard/protoguard/internal/limiter
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/redislink
            - github.com/protoguard/protoguard/internal/testing/conformance
            - github.com/protoguard/protoguard/ratelimit
            - github.com/redis/go-redis/
            - golang.org/x/sync/
        idempotency:
          files: ["**/idempotency/**", "**/internal/claims/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/claims
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/redislink
            - github.com/protoguard/protoguard/internal/testing/conformance
            - github.com/protoguard/protoguard/idempotency
            - github.com/redis/go-redis/
            - golang.org/x/sync/
        lock:
          files: ["**/lock/**", "**/internal/locking/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/locking
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/redislink
            - github.com/protoguard/protoguard/internal/testing/conformance
            - github.com/protoguard/protoguard/lock
            - github.com/redis/go-redis/
            - golang.org/x/sync/
        ledger:
          files: ["**/ledger/ledger.go", "**/internal/journal/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/count
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/journal
        mechanisms-inside:
          files: ["**/internal/limiter/**", "**/internal/claims/**", "**/internal/locking/**", "!$test"]
          deny:
            - { pkg: github.com/protoguard/protoguard/ratelimit, desc: the public package is built on this one }
            - { pkg: github.com/protoguard/protoguard/idempotency, desc: the public package is built on this one }
            - { pkg: github.com/protoguard/protoguard/lock, desc: the public package is built on this one }
        expressions:
          files: ["**/internal/expr/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - cel.dev/
            - github.com/protoguard/protoguard/internal/expr/
            - github.com/protoguard/protoguard/internal/ground/
            - google.golang.org/genproto/
            - google.golang.org/protobuf/
        rules:
          files: ["**/rules/**", "**/internal/policy/**", "**/proto/protoguard/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/internal/expr$
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/policy
            - github.com/protoguard/protoguard/proto/
            - github.com/protoguard/protoguard/rules
            - golang.org/x/text/
            - google.golang.org/genproto/
            - google.golang.org/protobuf/
        engine:
          files: ["**/internal/engine/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/protoguard/protoguard/idempotency$
            - github.com/protoguard/protoguard/internal/claims
            - github.com/protoguard/protoguard/internal/count
            - github.com/protoguard/protoguard/internal/engine/
            - github.com/protoguard/protoguard/internal/expr$
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/journal
            - github.com/protoguard/protoguard/internal/limiter
            - github.com/protoguard/protoguard/internal/locking
            - github.com/protoguard/protoguard/internal/policy$
            - github.com/protoguard/protoguard/internal/redislink
            - github.com/protoguard/protoguard/lock$
            - github.com/protoguard/protoguard/proto/
            - github.com/protoguard/protoguard/ratelimit$
            - github.com/redis/go-redis/
            - go.opentelemetry.io/otel/
            - golang.org/x/sync/
            - google.golang.org/genproto/
            - google.golang.org/protobuf/
          deny:
            - { pkg: net/http, desc: the engine knows no transport }
        transport:
          files: ["**/internal/transport/**", "!$test"]
          deny:
            - { pkg: connectrpc.com/, desc: only an adapter links its framework }
            - { pkg: github.com/grpc-ecosystem/grpc-gateway/, desc: only an adapter links its framework }
            - { pkg: github.com/protoguard/protoguard/admin, desc: the doors are built on what they share }
            - { pkg: github.com/protoguard/protoguard/client, desc: the doors are built on what they share }
            - { pkg: github.com/protoguard/protoguard/guardtest, desc: the doors are built on what they share }
            - { pkg: github.com/protoguard/protoguard/interceptor, desc: the doors are built on what they share }
        # Among the doors, admin is the lowest, since Guard.Admin returns its type. Then come
        # interceptor, and on that the adapters and guardtest.
        admin:
          files: ["**/admin/**", "!$test"]
          deny:
            - { pkg: github.com/protoguard/protoguard/guardtest, desc: operators link no server code }
            - { pkg: github.com/protoguard/protoguard/interceptor, desc: operators link no server code }
            - { pkg: github.com/protoguard/protoguard/internal/transport/, desc: operators link no server code }
        interceptor:
          files: ["**/interceptor/**", "!$test"]
          deny:
            - { pkg: connectrpc.com/, desc: only an adapter links its framework }
            - { pkg: github.com/grpc-ecosystem/grpc-gateway/, desc: only an adapter links its framework }
            - { pkg: github.com/protoguard/protoguard/guardtest, desc: guardtest is built on this package }
        gateway:
          files:
            - "**/adapter/gateway/**"
            - "**/internal/transport/clientip/**"
            - "**/internal/transport/httpapi/**"
            - "**/internal/transport/relay/**"
            - "!$test"
          list-mode: strict
          allow: # a gateway links no server code
            - $gostd
            - github.com/grpc-ecosystem/grpc-gateway/
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/internal/transport/clientip
            - github.com/protoguard/protoguard/internal/transport/httpapi
            - github.com/protoguard/protoguard/internal/transport/relay
            - golang.org/x/net/
            - google.golang.org/
        client:
          files: ["**/client/*.go", "!$test"]
          list-mode: strict
          allow: # a client links no server code, store or CEL
            - $gostd
            - github.com/google/uuid
            - github.com/protoguard/protoguard/internal/ground/
            - github.com/protoguard/protoguard/proto/
            - google.golang.org/
        library:
          files: ["!$test", "!**/cmd/**", "!**/test/**", "!**/internal/testing/**", "!**/examples/**", "!**/*test/*.go"]
          deny:
            - { pkg: github.com/alicebob/miniredis, desc: users' binaries link no test server }
            - { pkg: github.com/protoguard/protoguard/internal/testing/, desc: users' binaries link no test rig }
            - { pkg: github.com/jackc/, desc: users choose their SQL driver }
            - { pkg: go.opentelemetry.io/otel/exporters/, desc: users choose their exporter }
            - { pkg: github.com/prometheus/, desc: users choose their exporter }
            - { pkg: github.com/protoguard/protoguard/adapter/, desc: users choose each adapter by itself }
            - { pkg: github.com/protoguard/protoguard/cmd/, desc: programs are the top floor }
            - { pkg: github.com/protoguard/protoguard/examples, desc: programs are the top floor }
            - { pkg: github.com/protoguard/protoguard/test/, desc: programs are the top floor }
    errcheck:
      exclude-functions:
        - (*database/sql.Tx).Rollback
    exhaustive:
      default-signifies-exhaustive: true
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Test helpers take t first.
      - { path: '(_test\.go|test/.*\.go)$', linters: [revive], text: context-as-argument }
      - { path: '_test\.go$', linters: [gocritic], text: exitAfterDefer }
      # Tests join a few short strings.
      - { path: '_test\.go$', linters: [modernize], text: stringsbuilder }
      # A callback's parameter names document it.
      - { linters: [revive], text: unused-parameter }

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/protoguard/protoguard]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
