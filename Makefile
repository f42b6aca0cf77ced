PYTHON ?= python3
recipe ?= smollm2-135m
texts ?= ../shared/text
BIN := .venv/bin
CONDA ?= micromamba
# The folder with llama.cpp's programs, which only the benchmarks use.
LLAMA_CPP ?= .venv/llama.cpp/bin

# These reach the shell as variables, so that spaces and quotes in a path stay text.
export recipe source output texts LLAMA_CPP

.PHONY: build install test lint bench bench-large help

build: install ## Build and validate a recipe: make [recipe=NAME] [source=ID_OR_DIR] [output=DIR]
	@$(BIN)/quantkiln build "$$recipe" $(if $(source),--source "$$source") $(if $(output),--output "$$output")

install: .venv/.installed ## Install into .venv

# Tiny models gain nothing from threads, so each core gets a process.
test: install ## Run the tests
	OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: install ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench $(LLAMA_CPP) ## Compare with the vendors' tools on SmolLM2-135M: make bench [texts=DIR]
	$(BIN)/python -m benchmarks.vendors "$$texts"

bench-large: .venv/.bench $(LLAMA_CPP) ## The other families, SmolLM2-1.7B, and the shipped recipes at full size
	$(BIN)/python -m benchmarks.layouts "$$texts"
	$(BIN)/python -m benchmarks.large "$$texts"
	$(BIN)/python -m benchmarks.full_size "$$texts/../families"
	$(BIN)/python -m benchmarks.one_block "$$texts/../families"

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 20

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	@touch $@

.venv/.bench: .venv/.installed
	$(BIN)/pip install --editable '.[bench]'
	@touch $@

.venv/llama.cpp/bin: | .venv/.installed
	$(CONDA) create --yes --prefix "$(CURDIR)/.venv/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
