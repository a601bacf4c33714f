PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Extra pytest arguments, as in: make suite ARGS="--config-files iree_gfx90a_default"
ARGS ?=

.PHONY: suite test lint migraphx

suite: .venv/run.stamp
	$(BIN)/pytest suites/sdxl -n auto --maxprocesses 8 \
		--results-file build/results.json \
		$(if $(GITHUB_STEP_SUMMARY),,--summary-file build/summary.md) $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest tests -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

migraphx:
	scripts/install_migraphx.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/dev.stamp: .venv/run.stamp
	$(INSTALL) --editable '.[dev,export]'
	touch $@
