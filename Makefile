# Tools are pinned in tools/*.mod, apart from go.mod, so users do not inherit them.
BUF  ?= go tool -modfile=tools/buf.mod buf
# A path, because -modfile does not reach into another module.
LINT ?= "$(shell go tool -n -modfile=tools/lint.mod golangci-lint)"

# The last release, and its options as a buf image, so that checks need no git history.
RELEASE := f8ab8ae
IMAGE   := test/compat/testdata/proto.binpb

MODULES := . $(patsubst %/go.mod,%,$(wildcard test/*/go.mod))
SERVER  ?= redis-server
SOAK    ?= 5m
ROWS    ?= .

# In each module, stopping at the first failure.
each = set -e; for module in $(MODULES); do (cd $$module && $(1)); done

.PHONY: test test-server generate format lint lint-proto lint-go check-generated check-modules \
	check-compat check-proto capture-release bench soak

test:
	go test -race ./...

# Runs every suite against one server binary: make test-server SERVER=/path/to/valkey-server
test-server:
	"$(SERVER)" --version
	PROTOGUARD_REDIS_SERVER="$(if $(findstring /,$(SERVER)),$(abspath $(SERVER)),$(SERVER))" go test -count=1 ./...

generate:
	$(BUF) generate

format:
	$(BUF) format --write
	$(LINT) fmt

lint: lint-proto lint-go

lint-proto:
	$(BUF) lint
	$(BUF) format --diff --exit-code

lint-go:
	$(call each,$(LINT) run)
	$(call each,go vet ./... && go build -o /dev/null ./...)

# Compares files with themselves, not with git, so it works on uncommitted changes.
snapshot = git ls-files -z --cached --others --exclude-standard | xargs -0 cksum 2>&1 | sort -k3
check-generated:
	@before="$$(mktemp)" && trap 'rm -f "$$before"' EXIT && $(snapshot) >"$$before" && \
	$(MAKE) --no-print-directory generate && \
	{ $(snapshot) | diff "$$before" - || { echo "Generated code was stale: commit what make generate wrote." >&2; exit 1; }; }

check-modules:
	$(call each,go mod tidy -diff)

check-compat: check-proto
	go test ./test/compat

check-proto:
	$(BUF) breaking proto --against $(IMAGE)

# Builds RELEASE from git history, and writes its fixture and its image.
capture-release:
	PROTOGUARD_CAPTURE=$(RELEASE) go test -count=1 -run '^TestCapture$$' ./test/compat
	@set -e; tmp="$$(mktemp -d)"; trap 'rm -rf "$$tmp"' EXIT; git archive $(RELEASE) proto | tar -xf - -C "$$tmp"; \
	$(BUF) build "$$tmp/proto" --exclude-source-info -o $(IMAGE)

bench:
	cd test/bench && go test -run "^$$" -bench "$(ROWS)" -benchtime 1x -timeout 1h -v $(ARGS)

soak:
	PROTOGUARD_SOAK=$(SOAK) go test -count=1 -timeout=0 -v -run Soak ./test/...
