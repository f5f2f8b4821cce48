PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train test lint

train: $(VENV)/.train
	$(BIN)/regrow train $(ARGS)

test: lint
	$(BIN)/pytest -n 2 $(ARGS)

# mypy finds a package by its path, so the checkout is linked under the package's name.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tmp=$$(mktemp -d) && trap 'rm -rf "$$tmp"' EXIT && ln -s "$(CURDIR)" "$$tmp/regrow" && \
		MYPYPATH="$$tmp" $(BIN)/mypy -p regrow.pure -p regrow.stateful

# One stamp for each extra. torch goes first, so that no other package chooses its version.
$(VENV)/.train $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
