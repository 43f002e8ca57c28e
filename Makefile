# Each target needs only Python 3.11 or later, and sets up .venv itself.
# To use an environment that you manage: make test VENV=path INSTALL=no

PYTHON ?= python3
VENV ?= .venv
INSTALL ?= yes
PINS ?= constraints.txt
EXTRA ?= dev
# Further arguments of pytest, for test-oldest.
OPTIONS ?=

BIN := $(abspath $(VENV))/bin
with = $(if $(filter no,$(INSTALL)),,$(VENV)/.installed-$(1))

.PHONY: help install demo test test-slow test-all install-oldest test-oldest lint notebooks

help:
	@echo "make demo       convert a PyTorch U-Net, and segment a 4K image on 4 devices"
	@echo "make test       run the quick tests"
	@echo "make test-slow  run the slow tests that CI runs, which download from PyPI"
	@echo "make test-all   run every test, with the whole zoo"
	@echo "make test-oldest  run the conversion tests on the oldest PyTorch that is supported"
	@echo "make lint       check style, types and the direction of imports"
	@echo "make notebooks  run the notebooks, and store their outputs"

install: $(call with,$(EXTRA))

demo: $(call with,demo)
	"$(BIN)/python" examples/demo.py demo-output

test: install
	"$(BIN)/python" -m pytest -n 2

test-slow: install
	"$(BIN)/python" -m pytest -n 2 --dist worksteal -m 'slow and not exhaustive' --durations 20

# A process keeps the memory of what it has compiled, so the zoo starts with new ones.
test-all: test test-slow
	"$(BIN)/python" -m pytest -n 2 --dist worksteal -m exhaustive --ignore tests/test_zoo.py
	"$(BIN)/python" -m pytest -n 2 --dist worksteal -m exhaustive tests/test_zoo.py

install-oldest:
	$(MAKE) install VENV=.venv-oldest PINS=.ci/constraints-oldest.txt EXTRA=convert,test
	.venv-oldest/bin/python -m pip install -c .ci/constraints-oldest.txt \
		torchvision monai einops scikit-image

test-oldest: install-oldest
	.venv-oldest/bin/python -m pytest -n 2 -m 'not exhaustive' $(OPTIONS) \
		tests/converters tests/generated tests/aten

# mypy and import-linter find modules by folder, so they get the package as it is installed.
lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -Rp jaxseg pyproject.toml build/lint && cp -Rp converters build/lint/jaxseg
	cd build/lint && "$(BIN)/lint-imports" --no-cache
	cd build/lint && "$(BIN)/mypy" --cache-dir ../mypy jaxseg

notebooks: install
	"$(BIN)/python" notebooks/run.py notebooks/*.ipynb

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jaxseg needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml $(PINS) | $(VENV)/bin/pip
	"$(BIN)/python" -m pip install -c $(PINS) -e '.[$*]'
	touch $@
