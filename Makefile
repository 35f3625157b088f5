PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
INSTALLED := .venv/.installed

# Ranks are processes: one thread each, talking over loopback.
export OMP_NUM_THREADS := 1
export GLOO_SOCKET_IFNAME ?= $(if $(filter Darwin,$(shell uname)),lo0,lo)

.PHONY: demo test test-slow lint bench

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/torch-5d train demo --nproc 16 --device cpu

test: $(INSTALLED)
	$(BIN)/pytest -q -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.step $(ARGS)
