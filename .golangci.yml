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
    depguard:
      rules:
        stores:
          files: ["**/ratelimit/**", "**/idempotency/**", "**/lock/**", "**/internal/redislink/**", "**/internal/ground/keyhash/**"]
          deny:
            - { pkg: google.golang.org/protobuf, desc: the stores are usable without protobuf }
            - { pkg: google.golang.org/genproto, desc: the stores are usable without protobuf }
            - { pkg: github.com/protoguard/protoguard/proto/, desc: the stores are usable without protobuf }
            - { pkg: google.golang.org/grpc, desc: the stores are usable without gRPC }
            - { pkg: github.com/protoguard/protoguard/interceptor, desc: the stores are usable without gRPC }
            - { pkg: cel.dev/, desc: the stores are usable without CEL }
            - { pkg: github.com/protoguard/protoguard/rules, desc: the stores are usable without CEL }
        rules:
          files: ["**/rules/**"]
          deny:
            - { pkg: github.com/redis/, desc: rules compile without a store }
            - { pkg: github.com/protoguard/protoguard/internal/redislink, desc: rules compile without a store }
            - { pkg: github.com/protoguard/protoguard/ratelimit, desc: rules compile without a store }
            - { pkg: github.com/protoguard/protoguard/idempotency, desc: rules compile without a store }
            - { pkg: github.com/protoguard/protoguard/lock, desc: rules compile without a store }
        engine:
          files: ["**/internal/engine/**", "**/internal/engine/override/**", "**/internal/engine/answer/**", "**/internal/transport/clientip/**"]
          deny:
            - { pkg: google.golang.org/grpc, desc: the engine knows no transport }
            - { pkg: github.com/grpc-ecosystem/, desc: the engine knows no transport }
            - { pkg: connectrpc.com/, desc: the engine knows no transport }
            - { pkg: net/http, desc: the engine knows no transport }
            - { pkg: github.com/protoguard/protoguard/interceptor, desc: the engine knows no transport }
        gateway:
          files: ["**/adapter/gateway/*.go", "**/internal/transport/httpapi/*.go"]
          deny:
            - { pkg: github.com/protoguard/protoguard/internal/engine, desc: a gateway links no server code }
            - { pkg: github.com/protoguard/protoguard/internal/transport/adapt, desc: a gateway links no server code }
            - { pkg: github.com/protoguard/protoguard/interceptor, desc: a gateway links no server code }
        client:
          files: ["**/client/*.go", "!$test"]
          deny:
            - { pkg: github.com/redis/, desc: clients link no store }
            - { pkg: cel.dev/, desc: clients link no CEL }
            - { pkg: github.com/protoguard/protoguard/rules, desc: clients link no CEL }
            - { pkg: github.com/protoguard/protoguard/interceptor, desc: clients link no server code }
        library:
          files: ["!$test", "!**/cmd/**", "!**/test/**", "!**/internal/testing/**", "!**/examples/**", "!**/*test/*.go"]
          deny:
            - { pkg: github.com/alicebob/miniredis, desc: users' binaries link no test server }
            - { pkg: github.com/protoguard/protoguard/internal/testing/, desc: users' binaries link no test rig }
            - { pkg: github.com/jackc/, desc: users choose their SQL driver }
            - { pkg: go.opentelemetry.io/otel/exporters/, desc: users choose their exporter }
            - { pkg: github.com/prometheus/, desc: users choose their exporter }
            - { pkg: github.com/protoguard/protoguard/adapter/, desc: users choose each adapter by itself }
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
