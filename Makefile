# PYTHON: the interpreter that .venv is made from. If it has a fitting torch, that one is used.
# TORCH:  pip's arguments for another build of torch, in place of the one chosen for this machine.
# ARGS:   more arguments for `train`, pytest or the benchmark, as in `make run ARGS=epochs=5`.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test bench lint format bytecode clean

run: .venv/.installed bytecode
	$(BIN)/train +experiment=digits $(ARGS)

test: .venv/.installed-dev bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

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

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

.venv/.installed-bench: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	@touch $@
