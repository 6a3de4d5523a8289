PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint bench bench-all bench-gpu soak fuzz

demo: .venv/has-base
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/python -m compileall -q webloader
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

# Whole training jobs on several ranks, a Ray cluster, an S3 server, and the longest comparisons with a release.
test-slow: .venv/has-test
	$(BIN)/python -m compileall -q webloader
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ARGS="photos --photos FOLDER" uses your own JPEGs, and ARGS=--write updates docs/.
bench: .venv/has-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-all: .venv/has-bench
	for name in peers engine index blocks mixing media workers order remote feeds ray; do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

bench-gpu: .venv/has-bench
	$(BIN)/python -m benchmarks.gpu $(ARGS)

soak: .venv/has-test
	$(BIN)/python tests/soak.py

fuzz: .venv/has-fuzz
	$(BIN)/python tests/fuzz.py -max_total_time=600

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv. With torch, that can take minutes."
	$(BIN)/python -m pip install -q -e ".$(if $(filter base,$*),,[$*])"
	touch $@
