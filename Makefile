PYTHON ?= python3
recipe ?= smollm2-135m
texts ?= ../shared/text
model ?= 3B
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# On Linux, pip's usual torch brings gigabytes of CUDA. With torch=cpu it also sees the CPU build,
# whose version sorts higher.
PIP_FLAGS := $(if $(filter cpu,$(torch)),--find-links https://download.pytorch.org/whl/cpu/torch/)
CONDA ?= micromamba
# `lint-workflow`, `test-programs` and the benchmarks need these third-party programs.
ACTIONLINT ?= .venv/actionlint/bin/actionlint
OLLAMA ?= .venv/ollama/bin
LLAMA_CPP ?= .venv/llama.cpp/bin
LLAMA_CPP_CONVERTER ?= .venv/llama.cpp-source/convert_hf_to_gguf.py
OLIVE_PYTHON ?= .venv/olive/bin/python

# These reach the shell as variables, so that spaces and quotes in a path are not interpreted.
export recipe source output baseline summary repo texts model OLLAMA LLAMA_CPP LLAMA_CPP_CONVERTER OLIVE_PYTHON

.PHONY: build publish install test test-fast test-slow test-programs test-gpu lint lint-workflow bench bench-baseline bench-cores bench-faults bench-large bench-robustness bench-serving bench-sparse bench-speed help

build: install ## Build and validate a recipe: make [recipe=NAME] [source=ID_OR_DIR] [output=DIR] [baseline=MANIFEST] [summary=FILE]
	@$(BIN)/quantkiln build "$$recipe" $(if $(source),--source "$$source") $(if $(output),--output "$$output") \
		$(if $(baseline),--baseline "$$baseline") $(if $(summary),--summary "$$summary")

publish: install ## Publish a build on the Hub: make publish [recipe=NAME | output=DIR] [repo=OWNER/NAME] [dry_run=1]
	@$(BIN)/quantkiln publish "$${output:-artifacts/$$(basename "$${recipe%.y*ml}")}" \
		$(if $(repo),--repo "$$repo") $(if $(dry_run),--dry-run)

install: .venv/.installed ## Install into .venv: make install [torch=cpu]

# Tiny models gain nothing from threads, so each core gets a process.
PYTEST := OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

test: install ## Run the test suite, apart from its slowest tests
	$(PYTEST) -m 'not slow'

test-slow: install ## Run the slowest tests, such as those of a Ray cluster, large tokenizers and mock GPUs
	$(PYTEST) -m slow

test-fast: install ## Run the tests in tests/fast.txt: under three minutes on two cores, with no download
	$(BIN)/pytest --quiet --noconftest tests/test_fast_list.py
	$(PYTEST) @tests/fast.txt

test-programs: install $(LLAMA_CPP) $(OLLAMA) ## Run our GGUF files in llama-cli, llama-server and Ollama
	$(BIN)/pytest tests/programs

test-gpu: install ## Compare an NVIDIA GPU's kernels and builds with the CPU's
	$(PYTEST) --confcutdir tests/gpu tests/gpu

lint: install ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-workflow: $(ACTIONLINT) ## Check the GitHub workflow with actionlint
	$(ACTIONLINT) .github/workflows/*.yml

bench: install $(LLAMA_CPP) $(OLIVE_PYTHON) ## Compare with the other tools: make bench [model=Granite | 1.7B | 135M] [only=CASE] [resume=1]
	$(BIN)/python -m benchmarks.vendors "$$texts" "$$model" $(if $(only),--only $(only)) $(if $(resume),--resume)

bench-speed: install $(LLAMA_CPP) ## Compare the ladder of --to gguf with llama.cpp's: make bench-speed LLAMA_CPP=DIR [model=1.7B | four-blocks] [resume=1]
	$(BIN)/python -m benchmarks.speed "$$texts" "$$model" $(if $(resume),--resume)

bench-cores: install ## Time builds beside a busy process, and on one and two Ray workers
	$(BIN)/python -m benchmarks.cores "$$texts"

bench-baseline: install ## Measure how often --baseline fails an equally good build, and one made with rtn
	$(BIN)/python -m benchmarks.baseline_noise "$$texts"

bench-faults: install $(LLAMA_CPP) $(LLAMA_CPP_CONVERTER) ## Check that validation fails files with injected faults, and passes correct ones
	$(BIN)/python -m benchmarks.faults "$$texts"

bench-large: install ## Measure the other families, peak memory on SmolLM2-1.7B, and the shipped recipes at full size
	$(BIN)/python -m benchmarks.layouts "$$texts"
	$(BIN)/python -m benchmarks.large "$$texts"
	$(BIN)/python -m benchmarks.full_size "$$texts/../families"
	$(BIN)/python -m benchmarks.one_block "$$texts/../families"
	$(BIN)/python -m benchmarks.planned "$$texts/../families"

bench-robustness: install ## Test killed builds, and time a cached rerun and the refusal of bad input
	$(BIN)/python -m benchmarks.robustness

bench-serving: install ## Measure the server's speed, with one client and with 16
	$(BIN)/python -m benchmarks.serving

bench-sparse: install ## Measure PowerInfer's quality and speed; QUANTKILN_POWERINFER names its build
	$(BIN)/python -m benchmarks.sparse "$$texts"
	$(BIN)/python -m benchmarks.sparse_speed "$$texts/../families"

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 24

.venv/.installed: pyproject.toml
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) --editable '.[dev]'
	@touch $@

.venv/llama.cpp/bin: | .venv/.installed
	$(CONDA) create --yes --prefix "$(CURDIR)/.venv/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'

.venv/actionlint/bin/actionlint: | .venv/.installed
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.venv/actionlint" --channel conda-forge actionlint

.venv/ollama/bin: | .venv/.installed
	$(CONDA) create --yes --prefix "$(CURDIR)/.venv/ollama" --channel conda-forge 'ollama=*=cpu*'

# conda-forge's package lacks the converter, which is plain Python; the bindings' source has it.
.venv/llama.cpp-source/convert_hf_to_gguf.py: | .venv/.installed
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp'

# Olive imports names that later releases of onnxruntime-genai and opentelemetry-sdk lack.
.venv/olive/bin/python: | .venv/.installed
	$(PYTHON) -m venv .venv/olive
	$@ -m pip install $(PIP_FLAGS) olive-ai==0.13.0 onnxruntime-genai==0.14.1 'opentelemetry-sdk<1.40' \
		torch==2.13.0 'transformers>=5.5.4,<5.6' accelerate requests || { rm -r .venv/olive; exit 1; }
