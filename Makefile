PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
OTHER_SUITES := browser clients deploy real_engines
PYTEST = -m pytest --quiet --numprocesses 2 --dist loadfile $(addprefix --ignore tests/,$(OTHER_SUITES)) $(ARGS)

export PATH := $(PATH):$(CURDIR)/.cache/redis/bin

.PHONY: run demo test test-clients test-engines lint bench soak redis postgres

run: .venv/installed
	$(BIN)/responses-gateway $(if $(UPSTREAM),--upstream '$(UPSTREAM)')

demo: .venv/installed-demo
	$(BIN)/python -m demo

test: redis postgres
ifdef COVERAGE
	$(BIN)/coverage erase
	$(BIN)/coverage run $(PYTEST)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report
else
	$(BIN)/python $(PYTEST)
endif

test-clients: redis
	tests/clients/run $(ARGS)

test-engines: redis
	tests/real_engines/run $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: redis
	$(BIN)/python -m bench $(ARGS)

soak: redis postgres
	$(BIN)/python -m soak $(ARGS)

redis: .venv/installed-dev
	@$(BIN)/python -m tests.support.redis_program

postgres: .venv/installed-dev
	@$(BIN)/python -m tests.support.postgres_program

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or newer is needed: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, with the $* extra"
	@$(INSTALL) --editable '.[$*]'
	@touch .venv/installed $@
