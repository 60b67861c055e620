PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 3 --dist worksteal
SUDO := $(shell [ "$$(id -u)" = 0 ] || echo sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --yes --no-install-recommends

# Where this is set, every start compiles the libraries again, and the tests take minutes longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow test-all test-second chromium firefox postgresql tinyproxy skopeo unzip e2fsprogs node lint npm-packages bench soak

serve: .venv/.server
	@exec $(BIN)/cellblock serve $(ARGS)

# Every test that needs no real sandbox, and those that do and are marked `quick`.
test: .venv/.dev skopeo chromium unzip e2fsprogs
	$(PYTEST) -m 'not slow' $(ARGS)

# All the others. CI runs the two in turn.
test-slow: .venv/.dev skopeo chromium unzip e2fsprogs firefox postgresql tinyproxy node
	$(PYTEST) -m slow $(ARGS)

test-all: .venv/.dev skopeo chromium unzip e2fsprogs firefox postgresql tinyproxy node
	$(PYTEST) $(ARGS)

# Again, on the runsc that SECOND_RUNSC names: see tests/support/runsc.py. These mostly wait, so more run at once.
SECOND_TESTS := $(patsubst %,tests/sandbox/test_%.py,conformance syscalls layers) tests/sessions/test_resizing.py tests/trace/test_trace.py
ifeq ($(filter --thorough,$(ARGS)),)
SECOND_TESTS += tests/root/test_confinement.py tests/root/test_root.py::test_a_task_is_prepared_once_and_forked_for_each_attempt
SECOND_TESTS += tests/faults/test_resources.py tests/volumes/test_saving.py $(patsubst %,tests/saving/test_%.py,forks hibernation starts)
else
SECOND_TESTS += tests/faults tests/saving tests/volumes tests/functions tests/terminals tests/root
endif
test-second: .venv/.dev
	@second=$$($(BIN)/python -m tests.support.runsc second) || exit; \
	if [ -z "$$second" ]; then echo 'Left out: the tests on a second runsc. Name one in SECOND_RUNSC.'; exit; fi; \
	"$$second" --version; \
	CELLBLOCK_RUNSC_PATH="$$second" CELLBLOCK_DOCKER_RUNTIME=runsc-second \
		$(PYTEST) --numprocesses 4 -m 'not in_memory and not any_runsc' $(SECOND_TESTS) $(ARGS)

chromium:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || { $(APT_INSTALL) chromium; }

firefox:
	@command -v firefox-esr >/dev/null || command -v firefox >/dev/null || { $(APT_INSTALL) firefox-esr; }

postgresql:
	@command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || { $(APT_INSTALL) postgresql; }

# The package `tinyproxy` would start a service.
tinyproxy:
	@command -v tinyproxy >/dev/null || { $(APT_INSTALL) tinyproxy-bin; }

# The registry's package would start a service, so tests/support/registry.py only unpacks it.
skopeo:
	@command -v skopeo >/dev/null || { $(APT_INSTALL) skopeo; }

unzip:
	@command -v unzip >/dev/null || { $(APT_INSTALL) unzip; }

e2fsprogs:
	@PATH=$$PATH:/usr/sbin:/sbin command -v mkfs.ext4 >/dev/null || { $(APT_INSTALL) e2fsprogs; }

node:
	@command -v npm >/dev/null || { $(APT_INSTALL) nodejs npm; }
	@node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)' || { echo 'This needs Node.js 20 or later on PATH.'; exit 1; }

lint: .venv/.dev npm-packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix clients/typescript run --silent lint

npm-packages: .venv/.dev node
	@$(BIN)/python -c 'from tests.support.node import install; install("clients/typescript"); install("tests/typescript/consumer")'

bench: .venv/.dev skopeo postgresql e2fsprogs
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps human-eval==1.0.3
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev postgresql
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Debian and Ubuntu ship Python without the part that makes virtual environments.
$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Cellblock needs Python 3.11 or later: set PYTHON to one")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(SUDO) apt-get update && $(SUDO) apt-get install -y python3-venv; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[aws,oidc,postgres,vega,xterm]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	@touch $@
