PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-lowest faults lint bench vault

run: .venv/.run
	@$(BIN)/piecework serve

test: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest --numprocesses 3 --dist worksteal $(ARGS)

faults: .venv/.dev
	$(BIN)/python -m tests.faults $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry src

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

vault: .venv/.dev
	$(MAKE) -C vault

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Piecework needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

# Dependency groups need pip 25.1.
.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) 'pip>=25.1'
	$(PIP) --editable '.[buckets,mcp,parquet,postgres,solana]' --group dev
	@touch $@

# Each dependency at its lower bound. uv keeps the other pins of its output file wherever those bounds allow.
.venv-lowest/.installed: .venv/.dev .ci/lowest.py
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python .venv-lowest
	$(BIN)/python .ci/lowest.py > .venv-lowest/bounds.txt
	cp constraints.txt .venv-lowest/pins.txt
	$(BIN)/uv pip compile --quiet --python .venv-lowest pyproject.toml --all-extras --group test \
		--constraints .venv-lowest/bounds.txt --output-file .venv-lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .venv-lowest --requirements .venv-lowest/pins.txt --editable .
	@touch $@

# The peers stay out of the environment that the tests run in.
.venv-bench/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet 'pip>=25.1'
	.venv-bench/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[postgres]' --group bench
	@touch $@
