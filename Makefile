PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Extra pytest arguments, as in: make suite ARGS="--config-files iree_gfx90a_default"
ARGS ?=

PROVIDER := build/onnxruntime-migraphx

.PHONY: suite test test-quick test-guides test-provider lint reference migraphx onnxruntime-migraphx

suite: .venv/run.stamp
	$(BIN)/pytest suites/sdxl -n auto --maxprocesses 8 \
		--results-file build/results.json \
		$(if $(GITHUB_STEP_SUMMARY),,--summary-file build/summary.md) $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest tests -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-quick: .venv/dev.stamp
	$(BIN)/pytest tests -n auto --maxprocesses 8 --dist worksteal -m 'not slow' $(ARGS)

test-guides: .venv/dev.stamp
	$(BIN)/pytest tests/docs/follow_guides.py -n auto --maxprocesses 8 $(ARGS)

test-provider: .venv/dev.stamp onnxruntime-migraphx
	$(BIN)/pytest tests/provider $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/run.stamp
	$(BIN)/mlassay check --write-schemas schemas
	$(BIN)/python scripts/write_reference.py

migraphx:
	scripts/install_migraphx.sh

onnxruntime-migraphx: $(PROVIDER)/installed.stamp

# An environment of its own, since the package owns the same folder as onnxruntime.
$(PROVIDER)/installed.stamp: scripts/onnxruntime-migraphx.txt
	$(PYTHON) -m venv --clear $(PROVIDER)
	$(PROVIDER)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/dev.stamp: .venv/run.stamp
	$(INSTALL) --editable '.[dev,export]'
	touch $@
