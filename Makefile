PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/.installed

PEER := .envs/transfer-queue
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: test test-slow demo lint bench bench-more

test: $(STAMP)
	$(BIN)/pytest -n 2

test-slow: $(STAMP)
	$(BIN)/pytest -m slow

demo: $(STAMP)
	$(BIN)/headrace demo

bench: $(STAMP) $(PEER)/.installed
	$(BIN)/python -m benchmarks.compare --peer $(PEER)/bin/python $(ARGS)

bench-more: $(STAMP)
	$(BIN)/python -m benchmarks.stress zero_copy two_processes clients scattered beside_a_giant memory safety
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.picking
	$(BIN)/python -m benchmarks.pipelining

lint: $(STAMP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# torch goes in first, by its exact version, so that pip takes a CPU build where one is on offer.
$(STAMP): pyproject.toml dropin/pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt $(TORCH)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]' -e ./dropin
	touch $@

$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install -q $(TORCH)
	$(PEER)/bin/pip install -q -c constraints.txt TransferQueue==0.1.11
	touch $@

include tests/ranges.mk
