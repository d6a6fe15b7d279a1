# `make run` starts Airlock, and `make test` tests it. Both install what they need.

BIN ?= bin
DIST ?= dist
# Tests use programs of their own, so they replace none that a stack is running.
TEST_BIN := $(CURDIR)/.build/test-bin
# Runs a command as root, through sudo if need be.
AS_ROOT := '$(CURDIR)/tools/setup/as-root'

export CGO_ENABLED := 0
# For every command, so that building, linting and testing share what they compile.
override GOFLAGS := $(shell go env GOFLAGS) -trimpath
export GOFLAGS
GO_BUILD := go build -ldflags='-s -w'
# The generators and the linter are pinned in modules of their own, which keeps
# their dependencies out of ours.
tool = go tool -modfile=tools/pins/$(1)/go.mod

.PHONY: build dist run setup clients test-setup releases test test-full fuzz lab bench simulate
.PHONY: test-compose test-hosts test-kubernetes
.PHONY: pinned-tools generate lint compat clean
.NOTPARALLEL:

build:
	$(GO_BUILD) -o '$(BIN)/' ./tools/airlock ./tools/airlockd
	$(GO_BUILD) -o '$(BIN)/airlock-agent' ./services/agent

dist: build clients
	@tools/dist/package '$(BIN)' '$(DIST)'
	@tools/dist/sdks '$(TEST_BIN)' '$(DIST)'

setup:
	@tools/setup/packages

clients:
	@tools/setup/clients '$(TEST_BIN)'

run: setup build
	@tools/setup/first-run '$(BIN)/airlock'

test-setup: setup clients
	@$(MAKE) --no-print-directory build BIN='$(TEST_BIN)'
	@tools/setup/test-programs '$(TEST_BIN)'
	@tools/setup/test-kubernetes '$(TEST_BIN)'
	$(GO_BUILD) -o '$(TEST_BIN)/example' ./docs/examples/go
	@rm -rf '$(TEST_BIN)/sdk' && tools/dist/sdks '$(TEST_BIN)' '$(TEST_BIN)/sdk' >/dev/null
	@command -v chromium >/dev/null || tools/setup/install chromium fonts-dejavu-core
	@$(AS_ROOT) '$(TEST_BIN)/airlockd' prepare

releases: setup
	@tools/compat/build

PACKAGES ?= ./...
GO_TEST = AIRLOCK_TEST_BIN='$(TEST_BIN)' tools/test/run '$(PACKAGES)'

test: test-setup releases
	$(GO_TEST) -timeout 1h $(TEST_FLAGS)

test-full: test-setup releases
	@tools/setup/test-wheels '$(TEST_BIN)'
	@tools/setup/test-s3 '$(TEST_BIN)'
	@tools/setup/test-debs '$(TEST_BIN)'
	@tools/setup/test-frameworks '$(TEST_BIN)'
	AIRLOCK_TEST_FULL=1 $(GO_TEST) -timeout 4h $(TEST_FLAGS)
	@$(MAKE) --no-print-directory fuzz

# Each of these runs the end-to-end tests that match, among containers.
define in_containers
	go build -o '$(TEST_BIN)/' ./tools/containers/debian-root
	go test -c -o '$(TEST_BIN)/e2e.test' ./e2e
	AIRLOCK_TEST_BIN='$(TEST_BIN)' $(AS_ROOT) tools/containers/test $(1) '$(TEST_BIN)/e2e.test' \
		-test.timeout 40m -test.run '$(2)' $(TEST_FLAGS:-%=-test.%)
endef

test-compose: test-setup
	$(call in_containers,compose,.)

test-hosts: test-setup releases
	$(call in_containers,hosts,^TestSeparateHosts)

test-kubernetes: test-setup
	$(call in_containers,kubernetes,^TestKubernetes)

# A count, since Go's fuzzer sometimes reports the end of its time as a failure.
FUZZ_TIME ?= 10000x
fuzz:
	@set -e; git grep --untracked -o '^func Fuzz\w*' -- '*_test.go' | while IFS=': ' read -r file _ name; do \
		echo "$$name"; go test "./$$(dirname "$$file")" -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZ_TIME); done

lab: setup
	@$(MAKE) --no-print-directory build BIN=.build/lab/bin
	@tools/setup/test-programs .build/lab/bin
	go build -o .build/lab/lab ./tools/lab
	go test -c -o .build/lab/driver.test ./pkg/vmm/firecracker
	go test -c -o .build/lab/cgroup.test ./pkg/cgroup
	go test -c -o .build/lab/e2e.test ./e2e
	$(AS_ROOT) .build/lab/lab -firecracker '$(FIRECRACKER_DIR)' -older '$(OLDER_FIRECRACKER_DIR)' -run '$(value RUN)' \
		-bin .build/lab/bin .build/lab/cgroup.test .build/lab/driver.test .build/lab/e2e.test

bench: test-setup
	@tools/setup/test-debs '$(TEST_BIN)'
	go build -o '$(TEST_BIN)/bench' ./tools/bench
	AIRLOCK_TEST_BIN='$(TEST_BIN)' $(AS_ROOT) '$(TEST_BIN)/bench' -save .build/bench.json $(BENCH_FLAGS)

simulate: test-setup
	go build -o '$(TEST_BIN)/simulate' ./tools/simulate
	AIRLOCK_TEST_BIN='$(TEST_BIN)' $(AS_ROOT) '$(TEST_BIN)/simulate' $(SIMULATE_FLAGS)

.build/protodeps: go.mod tools/protodeps/main.go
	rm -rf $@ && go run ./tools/protodeps $@

# Compiles them ahead of their first use, into Go's cache.
pinned-tools:
	$(call tool,buf) -n buf >/dev/null
	$(call tool,sqlc) -n sqlc >/dev/null
	$(call tool,lint) -n golangci-lint >/dev/null
	$(call tool,apidiff) -n apidiff >/dev/null

NPM := $(TEST_BIN)/npm
CONSOLE := services/gateway/internal/console/static

generate: .build/protodeps clients
	cd '$(NPM)/node_modules/@xterm' && cp xterm/LICENSE xterm/css/xterm.css xterm/lib/xterm.mjs addon-fit/lib/addon-fit.mjs '$(CURDIR)/$(CONSOLE)/vendor/'
	cp '$(NPM)/node_modules/morphdom/dist/morphdom-esm.js' $(CONSOLE)/vendor/morphdom.mjs
	cp '$(NPM)/node_modules/morphdom/LICENSE' $(CONSOLE)/vendor/LICENSE.morphdom
	$(call tool,buf) buf format -w proto
	$(call tool,buf) buf generate
	tools/sdk/python/make-sync
	$(call tool,sqlc) sqlc generate -f services/scheduler/sqlc.yaml
	$(call tool,sqlc) sqlc generate -f services/broker/sqlc.yaml

lint: .build/protodeps clients
	$(call tool,buf) buf lint
	$(call tool,lint) golangci-lint run
	'$(TEST_BIN)/python/bin/ruff' check --quiet
	'$(TEST_BIN)/python/bin/mypy' --strict --ignore-missing-imports --cache-dir .build/mypy deployments/templates docs/examples
	'$(TEST_BIN)/python/bin/mypy' --strict --python-version 3.10 --cache-dir .build/mypy tools/sdk/python/airlock tools/bench/sdk.py
	'$(NPM)/node_modules/.bin/eslint' --config '$(NPM)/eslint.config.js' $(CONSOLE) e2e/testdata tools/bench
	'$(NPM)/node_modules/.bin/tsc' --noEmit --allowJs --checkJs --strict --target esnext --module esnext $(CONSOLE)/app.js
	'$(NPM)/node_modules/.bin/tsc' --noEmit --project tools/sdk/typescript --typeRoots '$(NPM)/node_modules/@types'
	GOOS=darwin GOARCH=arm64 go build -o /dev/null ./tools/airlock

compat: .build/protodeps
	@tools/compat/check

clean:
	rm -rf bin dist .build
