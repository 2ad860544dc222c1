PYTHON ?= python3
# Installed first and by itself, so that nothing else chooses a build of torch.
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The GPU host that `make gpu-kit` is for.
KIT_PYTHON ?= 3.12
KIT_MACHINE ?= x86_64

PIP := .venv/bin/python -m pip install --quiet
PYTEST := python -m pytest -n auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
ACCELERATORS := $(filter-out plugins/cpu,$(wildcard plugins/*))
KIT_PLATFORMS := $(patsubst %,--platform manylinux%_$(KIT_MACHINE),2014 _2_17 _2_28 _2_31)
NATIVE := plugins/cpu/CMakeLists.txt $(shell find plugins/cpu/csrc -type f)

# ccache goes by the compiler's name, and each Python would choose another.
export CXX
# Tests start hundreds of processes, and each would compile core anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test slow test-old test-xla test-kit sanitize sanitize-address sanitize-thread lint dev
.PHONY: test-xla-old gpu-kit

run: .venv/.cpu
	.venv/bin/core generate $(MODEL) "The capital of France is" --temperature 0 --max-tokens 32

test: dev
	.venv/bin/$(PYTEST)

slow: dev .venv/.ci
	.venv/bin/$(PYTEST) -m slow

test-old:
	.venv-old/bin/$(PYTEST) tests plugins/cpu/tests plugins/neuron/tests

test-xla:
	.venv-xla/bin/python -m pytest plugins/neuron/tests/xla

# Without a replay in place, all of conformance takes this stack too long.
test-xla-old:
	.venv-xla-old/bin/python -m pytest plugins/neuron/tests/xla/test_users.py \
	  plugins/neuron/tests/xla/test_conformance.py \
	  -k "test_users or against_transformers[llama-bf or windows/ or same_as_reference[777"

test-kit: gpu-kit
	.venv/bin/python -m pytest -m slow plugins/gpu-kernels/tests/kit_rehearsal.py
	.venv-kit/bin/python -m pip install --quiet --no-index --no-deps --upgrade \
	  --target .venv-kit/brought gpu-kit/*.whl
	PYTHONPATH=$(CURDIR)/.venv-kit/brought .venv-kit/bin/python -m pytest -m slow -k sm_90 \
	  plugins/gpu-kernels/tests/kernels/test_compilation.py

gpu-kit: .venv/.dev
	rm -rf gpu-kit
	.venv/bin/python -m pip download --quiet --dest gpu-kit --no-deps --only-binary :all: \
	  --python-version $(KIT_PYTHON) $(KIT_PLATFORMS) --requirement benchmarks/first_contact/wheels.txt
	.venv/bin/python -m pip wheel --quiet --wheel-dir gpu-kit --no-deps --no-build-isolation \
	  . $(addprefix plugins/,gpu-kernels cuda rocm xpu)

sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: dev .venv/.ci
	.ci/sanitize $(@:sanitize-%=%)

lint: dev .venv/.ci
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

dev: .venv/.cpu .venv/.dev

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) --editable .
	touch $@

.venv/.cpu: .venv/.core plugins/cpu/pyproject.toml $(NATIVE)
	$(PIP) --editable plugins/cpu
	touch $@

.venv/.dev: .venv/.core requirements-dev.txt $(ACCELERATORS:=/pyproject.toml)
	$(PIP) --requirement requirements-dev.txt
	$(PIP) --no-build-isolation $(addprefix --editable=,$(ACCELERATORS))
	touch $@

.venv/.ci: .venv/.dev requirements-ci.txt compat/vllm/pyproject.toml
	$(PIP) --requirement requirements-ci.txt
	$(PIP) --no-build-isolation --editable compat/vllm
	touch $@
