# Every target sets up its own environment in $(VENV), from the first Python of 3.11 or newer on the path.
VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := $(VENV)/bin

# Several processes share one GPU, and by default the first would take most of its memory.
export XLA_PYTHON_CLIENT_PREALLOCATE ?= false

.PHONY: help reproduce benchmark accelerator test lint api
.PRECIOUS: $(VENV)/with-%

help:
	@echo "make reproduce    Run every experiment, and write figures and data to results/"
	@echo "make benchmark    Run the benchmarks, or those named in ARGS, and write their tables to docs/benchmarks/"
	@echo "make accelerator  Check the sweeps on this machine's GPU or TPU, and time them"
	@echo "make test         Run the tests and every example"
	@echo "make lint         Check style, formatting and types"
	@echo "make api          Rebuild docs/api.md from the docstrings"
	@echo "ARGS goes to the program. ARGS=--full adds the long experiments, or the long tests and the notebooks."

reproduce: $(VENV)/with-experiments
	$(BIN)/python experiments/reproduce.py $(ARGS)

benchmark: $(VENV)/with-benchmarks
	set -f; $(BIN)/python experiments/benchmarks/run_benchmarks.py $(ARGS)

accelerator: $(VENV)/with-test
	$(BIN)/python experiments/benchmarks/accelerator.py --tests $(ARGS)

test: $(VENV)/with-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyrefly check --python-interpreter-path $(BIN)/python

api: $(VENV)/with-experiments
	$(BIN)/python tools/api_reference.py

# One stamp for each extra of pyproject.toml that has been installed.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

$(BIN)/pip:
	$(or $(PYTHON),$(error No Python 3.11 or newer is on the path. Name one: make PYTHON=/path/to/python)) -m venv $(VENV)
