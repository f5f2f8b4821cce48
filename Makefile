PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
# pip is told not to compile packages to bytecode, which takes most of its time. Python does so for what it imports.
unexport PYTHONDONTWRITEBYTECODE

# Lay the checkout out as the package is installed, in the temporary folder $tmp.
LINK_PACKAGE = tmp=$$(mktemp -d) && trap 'rm -rf "$$tmp"' EXIT && mkdir "$$tmp/regrow" && \
	ln -s "$(CURDIR)/stateful/top_level/__init__.py" "$(CURDIR)/pure" "$(CURDIR)/stateful" "$$tmp/regrow"

.PHONY: train test test-slow test-quick test-bounds test-torch test-device lint docs reinstall

train: $(VENV)/.train
	$(BIN)/regrow train $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# The tests that compile, start other processes, or try many combinations.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

# A first answer: the main behaviour, without the tests that compile, start processes or search at length.
QUICK := tests/pure/test_masks.py tests/pure/test_solvers.py tests/pruning/test_prune.py \
	$(patsubst %,tests/stateful/test_%.py,algorithm_state budgets compact distributions models patterns plain_loop) \
	$(patsubst %,tests/stateful/test_%.py,report schedules sparsify units) \
	$(patsubst %,tests/training/test_%.py,callbacks config)
test-quick: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/pytest -n 2 -x $(QUICK) $(ARGS)

# The properties of the compiled kernels, with every index checked, those of vector loads and stores too.
test-bounds: $(VENV)/.dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 $(patsubst %,property_tests/test_%.py,kernels frozen_kernels compiled_step) $(ARGS)

# All tests against another torch, in an environment of its own: make test-torch TORCH=2.11.0
test-torch:
	$(MAKE) $(VENV)-$(TORCH)/.dev VENV=$(VENV)-$(TORCH)
	$(VENV)-$(TORCH)/bin/pytest -n 2 --dist worksteal $(ARGS)

# The tests and the benchmark for an accelerator, with the torch that is installed already: $(PYTHON)'s, or else that of
# $(VENV). Nothing is added to that environment.
test-device:
	@for python in $(PYTHON) $(BIN)/python; do $$python -c "import torch" 2>/dev/null && break; python=; done; \
		test -n "$$python" || { echo "No torch was found: name a Python that has it, with PYTHON=..."; exit 2; }; \
		$(LINK_PACKAGE) && \
		export PYTHONPATH="$$tmp$${PYTHONPATH:+:$$PYTHONPATH}" && \
		{ $$python -c "import pytest" 2>/dev/null || $$python -m pip install --quiet --target "$$tmp" pytest; } && \
		REGROW_TEST_DEVICE=present $$python -m pytest tests/device $(ARGS) && \
		$$python -m tests.benchmarks.device

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(LINK_PACKAGE) && MYPYPATH="$$tmp" $(BIN)/mypy -p regrow

# The site, in build/docs. A warning, such as a broken link or a public name on no page, is an error.
docs: $(VENV)/.docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --doctree-dir build/doctrees docs build/docs

# One stamp for each extra. torch goes first, so that no other package chooses its version.
# The editable install keeps its links in build/, and is made again if they were deleted.
LINKS_MISSING := $(if $(wildcard build/__editable__.regrow-*),,reinstall)
$(VENV)/.train $(VENV)/.dev $(VENV)/.docs: $(VENV)/.%: pyproject.toml stateful/top_level/__init__.py $(LINKS_MISSING)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH)
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
