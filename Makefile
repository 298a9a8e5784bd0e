# Each target installs what it needs into .venv. `make test VENV=path` uses an existing environment as it is.
# ARGS is passed on to the tool, and PINS to pip: `make test PINS="torch==2.9.1" ARGS="-k founding"`.

PYTHON ?= python3
PROGRAMS ?= 20000

ifeq ($(origin VENV), undefined)
VENV := .venv
extra = $(VENV)/.installed-$(1)
endif
BIN := $(VENV)/bin

.PHONY: zoo test lint demo bench bench-sentences sweep conformance engines fuzz soak gpu

test: $(call extra,test)
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

# mypy reads PyTorch's own annotations, so it needs more than the linters.
lint: $(call extra,test) $(call extra,lint)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache

demo: $(call extra,examples)
	$(BIN)/python examples/demo.py

bench: $(call extra,bench)
	$(BIN)/python -m benchmark $(ARGS)

# The library's own back ends pin other releases of transformers, so they have an environment of their own.
bench-sentences: $(call extra,bench)
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/python -m pip install --quiet "sentence-transformers[onnx,openvino]" $(PINS)
	$(BIN)/python -m benchmark sentences --peers .venv/peers/bin/python $(ARGS)

sweep: $(call extra,test)
	$(BIN)/python -m benchmark.operators $(ARGS)

conformance: $(call extra,test)
	$(BIN)/python -m conformance $(ARGS)

engines: $(call extra,engines)
	$(BIN)/python -m pytest -q -m engines $(ARGS)

fuzz: $(call extra,test)
	$(BIN)/python -m pytest -q -n 2 -m fuzz --hypothesis-profile=long --programs=$(PROGRAMS) $(ARGS)

# Without PyTorch's cache each tensor is an allocation of its own, so the sanitizer sees a kernel that strays.
gpu: $(call extra,test)
	$(BIN)/python -m pytest -q -n 8 --gpu tests/gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name regex='^(loops|reduction|scan|scatter|sort|update)_[0-9a-f]+$$' \
		$(BIN)/python -m pytest -q -n 8 --gpu tests/gpu/test_kernels.py -k "not billion"
	$(BIN)/python -m benchmark.gpu $(ARGS)

# Hummingbird pins old releases of libraries that it needs only for other back ends. Ultralytics is under the AGPL, and
# so is in no extra.
zoo: $(call extra,zoo)
	$(if $(call extra,zoo),$(BIN)/python -m pip install --quiet --no-deps hummingbird-ml ultralytics)
	$(BIN)/python -m zoo $(ARGS)

soak: $(call extra,test)
	$(BIN)/python -m benchmark.soak $(ARGS)

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
