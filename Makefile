PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Tiny models gain nothing from threads, so each core takes tests of its own.
PYTEST := OMP_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 PYTHONPATH="$(CURDIR)/tests/startup" \
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4

.PHONY: figures lab test lint notebooks oldest lock

figures: .venv/.installed  ## run the notebooks under the quick profile and write figures/quick
	$(BIN)/archlab figures

lab: .venv/.installed  ## open the notebooks in JupyterLab
	$(BIN)/archlab lab

test: lint  ## lint and types, the notebooks under nbval with an empty run store, then the tests, some in a browser
	$(BIN)/python -m compileall -q lib
	store=$$(mktemp -d) && trap 'rm -rf "$$store"' EXIT && \
		ARCHLAB_RUNS=$$store $(PYTEST) --dist loadscope --nbval-lax --nbval-current-env notebooks && \
		ARCHLAB_TRAINED_RUNS=$$store $(PYTEST) --dist worksteal tests

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/.installed  ## refresh the outputs that are committed inside the notebooks
	$(BIN)/archlab figures --refresh

# Not part of `test`: this torch comes with CUDA's libraries, which are a download of several gigabytes.
oldest: OLD := .venv-oldest/bin
oldest:  ## install beside the oldest torch and ipywidgets, which must stay, then run a study and a notebook
	test -d .venv-oldest || $(PYTHON) -m venv .venv-oldest
	$(OLD)/python -m pip install --quiet --no-compile torch==2.9.0 ipywidgets==7.7.1
	$(OLD)/python -m pip install --quiet --no-compile .
	$(OLD)/python -c 'import torch, ipywidgets as w; assert (torch.__version__[:5], w.__version__) == ("2.9.0", "7.7.1")'
	book=$$(mktemp -d) && trap 'rm -rf "$$book"' EXIT && archlab="$(CURDIR)/$(OLD)/archlab" && \
		export ARCHLAB_RUNS=$$book/runs && "$$archlab" init $$book && cd $$book && \
		"$$archlab" compare baseline known-swiglu --protocol none --tokenizer bpe --d-model 32 --steps 20 --seeds 2 --no-tune && \
		"$$archlab" figures 01

lock: .venv/.installed-dev  ## pin the versions that are now in .venv
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("archlab needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing archlab into .venv; this takes a few minutes the first time."
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing archlab and its test tools into .venv; this takes a few minutes the first time."
	$(INSTALL) --editable ".[dev]"
	touch .venv/.installed $@
