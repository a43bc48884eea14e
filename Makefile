# Every target sets up .venv by itself: Python 3.11 or later and make are all that it needs.

PYTHON ?= python3
BIN := .venv/bin
# Many tests start a process, which would otherwise compile the package again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist loadfile
# 8 is the newest 8.x.
MONGODB_VERSIONS := 7.0 8.0 8

.PHONY: demo test lint soak test-versions bench bench-quick bench-peer browser schema
.NOTPARALLEL:

demo: .venv/.installed-local
	$(BIN)/materializer demo

test: .venv/.installed-dev browser
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.javascript.toolchain tsc --project tests/javascript

schema: .venv/.installed-dev
	$(BIN)/materializer schema > materializer/files/view.schema.json

soak: .venv/.installed-dev browser
	$(BIN)/pytest -m soak -s

# MATERIALIZER_MONGOD is emptied because it would win over the version.
test-versions: .venv/.installed-dev browser
	for version in $(MONGODB_VERSIONS); do \
		echo "MongoDB $$version"; \
		MATERIALIZER_MONGOD= MATERIALIZER_MONGODB_VERSION=$$version $(PYTEST) || exit 1; \
	done

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks

bench-quick: .venv/.installed-bench
	$(BIN)/python -m benchmarks --quick

bench-peer:
	python3 -m venv build/pathway
	build/pathway/bin/pip install 'pathway==0.33.*' 'opentelemetry-api==1.38.*' 'opentelemetry-sdk==1.38.*' pymongo

browser: .venv/.installed-dev
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| $(BIN)/playwright install chromium

# One stamp for each extra, so that the demo does not wait for the test tools.
.venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
