# `make demo` and `make test` need only Python 3.11 or later, and set up .venv themselves.
# To run them in an environment that you manage: make test VENV=path INSTALL=no

PYTHON ?= python3
VENV ?= .venv
INSTALL ?= yes

BIN := $(VENV)/bin
PINS := $(wildcard constraints.txt)
with = $(if $(filter no,$(INSTALL)),,$(VENV)/.installed-$(1))

.PHONY: help demo test test-slow

help:
	@echo "make demo       convert a PyTorch U-Net, and segment a 4K image on 4 devices"
	@echo "make test       run the quick tests"
	@echo "make test-slow  run the rest, which download from PyPI"

demo: $(call with,demo)
	$(BIN)/python examples/demo.py demo-output

test: $(call with,dev)
	$(BIN)/python -m pytest -n 2

test-slow: $(call with,dev)
	$(BIN)/python -m pytest -m slow

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "jaxseg needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml $(PINS) | $(BIN)/pip
	$(BIN)/python -m pip install $(addprefix -c ,$(PINS)) -e '.[$*]'
	touch $@
