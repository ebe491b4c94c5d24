PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
OLDEST_TRITON := $(VENV)/triton-3.6.0

.PHONY: demo test test-quick test-versions test-windows test-oldest-triton campaign lint docs bench
.PHONY: gpu gpu-test gpu-bench metal

demo: $(READY)
	$(BIN)/python -m examples.demo $(if $(SCAN),"$(SCAN)") $(ARGS)
	$(if $(SCAN),,$(BIN)/python -m examples.segmentation.generated)

# Idle OpenMP threads must sleep, or the test processes would spin against each other.
test test-quick: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(SELECT) $(ARGS)

test-quick: SELECT = -m "not slow"

test-versions:
	$(PYTHON) -m tools.versions $(addprefix --torch ,$(TORCH)) $(ARGS)

test-windows: $(READY)
	$(BIN)/python -m tools.windows $(ARGS)

test-oldest-triton: $(READY) $(OLDEST_TRITON)
	SPARSE3D_TEST_TRITON=$(OLDEST_TRITON) $(BIN)/python -m pytest -n 2 tests/backends/test_triton.py $(ARGS)

campaign: $(READY)
	PYTHONPATH=tests $(BIN)/python -m campaign $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.cpu $(if $(WORKLOADS),"$(WORKLOADS)") $(ARGS)
	$(BIN)/python -m benchmarks.layers $(if $(WORKLOADS),"$(WORKLOADS)")

metal: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.backends.mps.is_available() else 'PyTorch finds no Apple GPU.')"
	SPARSE3D_TEST_DEVICE=mps $(BIN)/python -m pytest -q --tb=short -m gpu $(ARGS)

# These use $(PYTHON) as it is, and install nothing. The benchmarks run even if a test fails.
gpu:
	$(MAKE) --keep-going --jobs 1 gpu-test gpu-bench

gpu-test gpu-bench: export PYTHONPATH := $(CURDIR):$(CURDIR)/shared$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-test gpu-bench: export PYTHONUNBUFFERED := 1
gpu-test: WORKERS = $(shell $(PYTHON) -c "import os, xdist; print('--dist worksteal -n', min(16, os.cpu_count()))" 2>/dev/null)
gpu-test:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
	SPARSE3D_TEST_DEVICE=cuda OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --tb=short -m gpu $(WORKERS)

gpu-bench:
	$(PYTHON) -m benchmarks.gpu $(if $(WORKLOADS),"$(WORKLOADS)") --minutes 3.5 $(ARGS)
	$(PYTHON) -m benchmarks.gpu_layers --minutes 1

$(OLDEST_TRITON): | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.6.0

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[torch,mlx,onnx,simplify,examples,dev]"
	touch $@
