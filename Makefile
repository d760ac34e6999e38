# PYTHON: the interpreter that .venv is made from. If it has a fitting torch, that one is used.
# TORCH:  pip's arguments for another build of torch, in place of the one chosen for this machine.
# SHARE:  which of the slow tests `make slow` runs: all, or the number of a share.
# ARGS:   more arguments for `train`, pytest or the benchmark, as in `make run ARGS=epochs=5`.
PYTHON ?= python3
SHARE ?= all
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
ON_ALL_CORES := -n auto --maxprocesses 8 --dist loadfile

.PHONY: run unit test slow bench lint format bytecode clean

run: .venv/.installed bytecode
	$(BIN)/train +experiment=digits $(ARGS)

# The tests that call parts directly: no process, no compiler, no command line. See tests/tiers.py.
unit: .venv/.installed-dev bytecode
	$(PYTEST) $(ON_ALL_CORES) --unit $(ARGS)

test: .venv/.installed-dev bytecode
	$(PYTEST) $(ON_ALL_CORES) $(ARGS)

# One at a time: some start eight workers, and some need a machine that is otherwise idle.
slow: .venv/.installed-dev bytecode
	$(PYTEST) -v -m slow --slow=$(SHARE) --durations=5 $(ARGS)

bench: .venv/.installed-bench bytecode
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -c 'from importlinter.cli import lint_imports_command as main; main()'

format: .venv/.installed-dev
	$(BIN)/python -m ruff check --select I --fix .
	$(BIN)/python -m ruff format .

# Under PYTHONDONTWRITEBYTECODE, every launch would compile the source again.
bytecode: .venv/.installed
	@$(BIN)/python -m compileall -q trainer

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

.venv/.created:
	scripts/create-venv "$(PYTHON)" .venv $(TORCH)
	@touch $@

.venv/.installed: pyproject.toml .venv/.created
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml .venv/.created
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch .venv/.installed $@

.venv/.installed-bench: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	@touch $@
