PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
TITAN_VENV ?= $(HOME)/.cache/torch-5d/torchtitan-0.4.0
INSTALLED := .venv/.installed

# Ranks are processes: one thread each, talking over loopback.
export OMP_NUM_THREADS := 1
export GLOO_SOCKET_IFNAME ?= $(if $(filter Darwin,$(shell uname)),lo0,lo)

# Each dimension against one process, and the quickest tests of the parts.
QUICK := tests/test_invariant.py::TestOneDimension tests/test_structure.py tests/test_plan.py tests/core tests/kernels \
	tests/pipeline/test_schedules.py tests/pipeline/test_table.py tests/checkpoint/test_saving.py \
	tests/config/test_source.py tests/train/test_records.py tests/docs/test_pages.py

.PHONY: demo test test-quick test-slow test-long lint bench bench-trainers bench-overhead gpu-check gpu-wheels bench-memory bench-saving bench-health bench-planner sweep soak dry-runs versions test-install test-titan-newest

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	@# Off the path, since transformers and torch would import them in every test's process.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/fp8 torchao==0.18.0
	$(if $(filter Linux,$(shell uname)),$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/triton triton==3.6.0)
	touch $@

demo: $(INSTALLED)
	$(BIN)/torch-5d train demo --nproc 16 --device cpu

test: $(INSTALLED)
	$(BIN)/pytest -q -m "not slow and not long" $(ARGS)

test-quick: $(INSTALLED)
	$(BIN)/pytest -q -m "not slow and not long" $(QUICK) $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m "slow and not long" $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[bench]"
	PATH="$(abspath $(BIN)):$$PATH" python -m benchmarks.step $(ARGS)

bench-trainers: $(INSTALLED)
	$(BIN)/python -m benchmarks.trainers $(ARGS)

bench-overhead: $(INSTALLED)
	for part in alone host setup drift; do $(BIN)/python -m benchmarks.overhead $$part || exit; done
	$(BIN)/python -m benchmarks.repack

# Not in .venv, whose torch may be a CPU's.
gpu-check:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--dest .wheels --requirement benchmarks/gpu/wheels.txt

bench-memory: $(INSTALLED)
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.memory tiles $(ARGS)
	$(BIN)/python -m benchmarks.memory pipeline

bench-saving: $(INSTALLED)
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.saving $(ARGS)

bench-health: $(INSTALLED)
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.health $(ARGS)

bench-planner: $(INSTALLED)
	$(BIN)/python -m benchmarks.planner_fit
	$(BIN)/python -m benchmarks.planner_real bytes
	$(BIN)/python -m benchmarks.planner_real time

# What follows takes too long, or too much disk, for CI.

test-long: $(INSTALLED)
	$(BIN)/pytest -q -m long $(ARGS)

sweep: $(INSTALLED)
	$(BIN)/python -m scripts.sweep $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python scripts/soak.py $(ARGS)

dry-runs: $(INSTALLED)
	$(BIN)/python scripts/dry_runs.py $(ARGS)

versions:
	$(PYTHON) scripts/versions.py $(ARGS)

test-install:
	$(PYTHON) scripts/install.py --torch "$(TORCH)" $(ARGS)

test-titan-newest:
	$(PYTHON) -m venv $(TITAN_VENV)
	$(TITAN_VENV)/bin/pip install --quiet torch==2.15.0 torchtitan==0.4.0 "tokenizers<1"
	$(TITAN_VENV)/bin/python -m tests.titan.newest $(ARGS)
