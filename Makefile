# Every target makes its own environment in .venv. With VENV=DIR it uses that one as it is.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
COMPILED := build/compiled
PYTEST := $(BIN)/python -P -m pytest -n auto --dist loadfile

# The install is editable, so without cached bytecode every start would compile the broker.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(VENV),.venv)
RUNTIME := .venv/.runtime
DEV := .venv/.dev
FUZZ := .venv/.fuzz
endif

.PHONY: run dev test test-long test-compiled test-install lint format typecheck bench chaos cluster-chaos differential fuzz simulation clean

run: $(RUNTIME)
	@exec $(BIN)/keepwhile up $(ARGS)

dev: $(DEV)

test: $(DEV)
	$(PYTEST) -m "not install and not long" $(ARGS)

test-long: $(DEV)
	$(PYTEST) -m long $(ARGS)

test-compiled: $(COMPILED)
	@ls $</keepwhile/*.so >/dev/null 2>&1 || \
		{ rm -r $<; echo "Nothing was compiled. To see why: $(BIN)/pip wheel -v --no-deps ."; exit 1; }
	PYTHONPATH=$(abspath $<) $(PYTEST) -o pythonpath="$< ." -m "not install and not interpreted" $(ARGS)

test-install: $(DEV)
	$(BIN)/python -m pytest -m install tests/system/test_install.py $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

format: $(DEV)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

typecheck: $(DEV)
	$(BIN)/mypy $(ARGS)

bench: $(COMPILED)
	PYTHONPATH=$(abspath $<) $(BIN)/python -m bench $(ARGS)

chaos differential: $(COMPILED)
	PYTHONPATH=$(abspath $<) $(BIN)/python -m tests.system.$@ $(ARGS)

cluster-chaos: $(COMPILED)
	PYTHONPATH=$(abspath $<) $(BIN)/python -m tests.system.hosts $(ARGS)

fuzz simulation: $(DEV)
	$(BIN)/python -m tests.system.$@ $(ARGS)

fuzz: $(FUZZ)

clean:
	rm -rf .venv build dist *.egg-info

# What `pip install .` gives. Ahead on the path, it takes the place of the editable install.
$(COMPILED): $(DEV) $(shell find -L keepwhile buildtools -type f -not -name '*.pyc')
	rm -rf $@ build/lib*
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ .

.venv/.runtime: pyproject.toml setup.py
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Keepwhile needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev-compiled]' \
		>.venv/dev-compiled.log 2>&1 || \
		echo "Qpid Proton needs a C compiler and did not build (.venv/dev-compiled.log): its tests will skip."
	@touch $@

.venv/.fuzz: .venv/.dev
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[fuzz]'
	@touch $@
