PYTHON ?= python3
# The CUDA major version of the driver: cu13 or cu12.
CUDA ?= cu13
BIN := .venv/bin
NATIVE := $(wildcard src/gemmweave/runtime/native/*)
C_FILES = $(shell find src tests -name '*.cuh' -o -name '*.cu' -o -name '*.[ch]' -o -name '*.[ch]pp')

.PHONY: run test lint format bench clean

run: .venv/.run
	$(BIN)/gemmweave run examples/mlp.json

test: lint
	$(BIN)/pytest -n auto

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: .venv/.test
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	@$(BIN)/clang-format -i $(C_FILES)

bench: .venv/.bench
	$(BIN)/python -m benchmarks

clean:
	rm -rf .venv build dist src/*.egg-info src/gemmweave/runtime/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(CUDA)]'
	touch $@

.venv/.test .venv/.bench: .venv/.%: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(CUDA),$*]'
	touch $@ .venv/.run
