PYTHON ?= python3
BIN := .venv/bin

KERNELS := $(wildcard webloader/kernels/*.[ch])
C_FLAGS = -std=gnu11 -ffp-contract=off -I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
SANITIZERS := -O2 -g -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED := ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc

# A copy of the package in build/$(1), whose kernels the command $(2) compiles.
define build_copy
	rm -rf build/$(1) && mkdir -p build/$(1) && cp -R webloader build/$(1)
	$(2) $(C_FLAGS) -shared -fPIC $(filter %.c,$(KERNELS)) -o build/$(1)/webloader/kernels/_native.abi3.so
endef

# The README's tests in an environment of their own, build/$(1), on Python $(2). $(3) is for uv's resolver.
define test_in
	$(BIN)/uv venv -q --allow-existing --python $(2) build/$(1)
	$(BIN)/uv pip install -q --python build/$(1) --upgrade $(3) -e ".[test]"
	PYTHONDONTWRITEBYTECODE= build/$(1)/bin/python -m pytest -q -n 2 -m "not slow" $(ARGS)
endef

.PHONY: demo test test-newest test-oldest test-slow test-sanitized lint wheel bench bench-all bench-gpu soak fuzz

demo: .venv/has-base
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/python -m compileall -q webloader
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

# The newest Python for which every dependency has a wheel, or the path of one. uv fetches it if it is missing.
NEWEST_PYTHON ?= 3.14
test-newest: .venv/has-versions
	$(call test_in,newest,$(NEWEST_PYTHON))

# The lowest versions that pyproject.toml allows together.
USERS_EXTRAS := s3 gs az hf audio video ray hdf5 parquet huggingface
test-oldest: .venv/has-versions
	mkdir -p build
	$(BIN)/uv pip compile -q pyproject.toml $(USERS_EXTRAS:%=--extra %) --python-version 3.11 \
	    --resolution lowest-direct > build/oldest.txt
	$(call test_in,oldest,3.11,--constraints build/oldest.txt)

# Whole training jobs on several ranks, a Ray cluster, an S3 server, and the longest comparisons with a release.
test-slow: .venv/has-test
	$(BIN)/python -m compileall -q webloader
	$(BIN)/python -m pytest -q -n 2 -m slow

# The kernels' property tests under AddressSanitizer and UBSan. It needs Linux.
test-sanitized: .venv/has-test
	$(call build_copy,sanitized,gcc $(SANITIZERS))
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" $(SANITIZED) \
	    PYTHONPATH=build/sanitized $(BIN)/python -P -m pytest -q -n 2 --capture=sys tests/decode/test_kernels.py tests/formats/test_walker.py

wheel: .venv/has-base
	$(BIN)/python -m pip wheel -q --no-deps --wheel-dir dist .
	$(BIN)/python -m zipfile --list dist/webloader-*.whl | grep '_native.*so'

lint: .venv/has-lint
	$(call build_copy,warnings,$(CC) -O3 -Wall -Wextra -Wshadow -Werror)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ARGS="photos --photos FOLDER" uses your own JPEGs, and ARGS=--write updates docs/.
bench: .venv/has-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-all: .venv/has-bench
	for name in peers rows engine index blocks mixing media workers order remote feeds ray; do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

bench-gpu: .venv/has-bench
	$(BIN)/python -m benchmarks.gpu $(ARGS)

soak: .venv/has-test
	$(BIN)/python tests/support/soak.py

# It needs Linux and clang. TARGETS=jpeg picks one, and SECONDS_EACH=1200 gives each more time.
TARGETS ?= jpeg png tar formats
SECONDS_EACH ?= 300
fuzz: .venv/has-fuzz
	$(call build_copy,fuzz,clang $(SANITIZERS) -fsanitize=fuzzer-no-link)
	for target in $(TARGETS); do \
	    LD_PRELOAD="$$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" $(SANITIZED) \
	    PYTHONPATH=build/fuzz $(BIN)/python tests/support/fuzz.py $$target -max_total_time=$(SECONDS_EACH) || exit; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml setup.py $(KERNELS) | $(BIN)/python
	@echo "Installing into .venv. With torch, that can take minutes."
	$(BIN)/python -m pip install -q -e ".$(if $(filter base,$*),,[$*])"
	touch $@
