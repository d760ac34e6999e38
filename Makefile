# PYTHON: the interpreter that .venv is made from. If it has a fitting torch, that one is used.
# TORCH:  pip's arguments for another build of torch, in place of the one chosen for this machine.
# VERSION: the version of torch that `make core` tests, in an environment of its own.
# SHARE:  which of the slow tests `make slow` runs: all, or the number of a share.
# ARGS:   more arguments for `train`, pytest or the benchmark, as in `make run ARGS=epochs=5`.
PYTHON ?= python3
SHARE ?= all
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
ON_ALL_CORES := -n auto --maxprocesses 8 --dist loadfile

.PHONY: run unit test slow core gpu bench lint format bytecode clean

run: $(VENV)/.installed bytecode
	$(BIN)/train +experiment=digits $(ARGS)

# The tests that call parts directly: no process, no compiler, no command line. See tests/tiers.py.
unit: $(VENV)/.installed-dev bytecode
	$(PYTEST) $(ON_ALL_CORES) --unit $(ARGS)

test: $(VENV)/.installed-dev bytecode
	$(PYTEST) $(ON_ALL_CORES) $(ARGS)

# One at a time: some start eight workers, and some need a machine that is otherwise idle.
slow: $(VENV)/.installed-dev bytecode
	$(PYTEST) -v -m slow --slow=$(SHARE) --durations=5 $(ARGS)

CORE := tests/engine/test_compile.py tests/engine/test_fast_kernels.py \
	tests/engine/test_large_models.py tests/engine/test_step.py \
	tests/gpu tests/models/text/test_decoder.py tests/modes/test_drill.py \
	tests/parallel/test_same_as_one_worker.py \
	tests/resilience/test_recovery.py::test_kills_from_outside

core:
	$(if $(VERSION),,$(error Name a version of torch: make core VERSION=2.11.0))
	$(MAKE) test VENV=.venv-torch-$(VERSION) TORCH=torch==$(VERSION) ARGS='$(CORE) $(ARGS)'

# It installs nothing, as such a machine may have no network.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

bench: $(VENV)/.installed-bench bytecode
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -c 'from importlinter.cli import lint_imports_command as main; main()'

format: $(VENV)/.installed-dev
	$(BIN)/python -m ruff check --select I --fix .
	$(BIN)/python -m ruff format .

# Under PYTHONDONTWRITEBYTECODE, every launch would compile the source again.
bytecode: $(VENV)/.installed
	@$(BIN)/python -m compileall -q trainer

clean:
	rm -rf .venv .venv-torch-* .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

$(VENV)/.created:
	scripts/create-venv "$(PYTHON)" $(VENV) $(TORCH)
	@touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.created
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $(VENV)/.installed $@

$(VENV)/.installed-bench: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	@touch $@
