PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := cli client common protos scheduler storage worker

.PHONY: install demo test test-grpcio test-lowest test-newest lint typecheck protos reference public simulate bench bench-core

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Matchyard needs Python 3.11 or later: make PYTHON=python3.11 …")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	@touch $@

demo: install
	$(BIN)/python examples/demo.py

# The tests start thousands of processes. Without cached bytecode, each would compile the source again.
# They also spend much of their time waiting, so four at once suit two cores.
test: install
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

# The wire and access tests and a Bazel build, on the transport that `make test` does not take by itself.
test-grpcio:
	MATCHYARD_TRANSPORT=grpcio $(MAKE) test ARGS='-k "not s3-" tests/storage/test_bytestream.py tests/storage/test_cas.py \
		tests/access tests/server/test_execution.py tests/server/test_bots.py \
		tests/builds/test_events.py::test_a_cut_stream_shows_as_disconnected_and_resumes_without_repeats \
		tests/clients/test_bazel.py::test_builds_remotely_and_then_hits_the_cache $(ARGS)'

test-lowest:
	PYTHON=$(PYTHON) .ci/test-lowest $(ARGS)

test-newest:
	.ci/test-newest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the package-dir mapping, so it gets a folder of links that looks installed.
typecheck: install
	@mkdir -p .typecheck/matchyard
	@for package in $(PACKAGES); do ln -sfn ../../$$package .typecheck/matchyard/$$package; done
	$(BIN)/mypy -p matchyard

protos: install
	$(BIN)/python -P protos/generate.py

reference: install
	$(BIN)/python -m tests.reference

# Rewrites tests/compatibility/public.txt, the record of all that docs/compatibility.md calls public.
public: install
	$(BIN)/python -m tests.compatibility.snapshot

SEEDS ?= 5000
simulate: install
	MATCHYARD_SEEDS=$(SEEDS) $(BIN)/pytest -n auto -q tests/core/test_simulation.py

bench: install
	.ci/install-tools bazel9 bubblewrap buildstream buildgrid googletest seaweedfs
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m benchmarks $(ARGS)

bench-core: install
	$(BIN)/python -m benchmarks.core
	$(BIN)/python -m benchmarks.policy
