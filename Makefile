PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
MARKS ?= not slow
# The quick start's sizes and methods stay out of a run that names a model or data, or has any config of the user's.
SHIPPED := model: ibm-granite/granite-3.1-1b-a400m-instruct dataset: python-stdlib:8
CHOSEN := $(filter-out $(SHIPPED),$(shell grep '^[a-z]' config/config.yaml)) $(wildcard winnow.yaml) \
	$(foreach word,model= dataset= --configfile,$(findstring $(word),$(ARGS)))
QUICK_START := $(if $(strip $(CHOSEN)),,--configfile config/quick-start.yaml)

.PHONY: run test lint env

run: $(READY)
	$(BIN)/snakemake $(QUICK_START) --cores all $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules

env: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
