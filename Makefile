PYTHON ?= python3
BIN := .venv/bin
PACKAGED := $(sort $(shell find core probes analyzers daemon cli systemd -type f ! -name '*.o' ! -name '*.pyc'))
# The install is a tree of links: an edit shows at once, but a new file or a changed BPF program needs another.
LISTING := .venv/files-$(firstword $(shell echo $(PACKAGED) | cksum))
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --config-settings editable_mode=strict --editable
# pip does this for any other install. It is two thirds of a start.
COMPILE := $(BIN)/python -m compileall -q build/__editable__*
# PyTorch and the launchers that the tests run, apart from the product's environment.
FRAMEWORKS := .lab/frameworks

.PHONY: run install dev test test-fast test-install test-gpu lab healthy fuzz lint bench dist docs golden clean

run: install
	$(BIN)/stallwatch top

install: $(LISTING)
	@scripts/system-packages run

dev: .venv/dev .venv/speedscope
	@scripts/system-packages test

# The tests on the real kernel need the CPUs to themselves, but for these, which judge no job.
SIDE_BY_SIDE := $(foreach name,file_access kubernetes lost_terminal run_signals run_unwatched,tests/live/test_$(name).py)
test: dev $(FRAMEWORKS)/installed
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest --numprocesses $$(($$(nproc) + 1)) --dist worksteal tests/unit tests/trees tests/files tests/fuzz
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(SIDE_BY_SIDE)
	$(BIN)/pytest tests/live tests/lab $(SIDE_BY_SIDE:%=--ignore=%)
endif

# Needs no root and no system package.
test-fast: .venv/dev
	$(BIN)/pytest --numprocesses auto --dist worksteal $(or $(ARGS),tests/unit)

# Installs from each file of dist/ and from git, on the oldest and the newest Python.
test-install: dist
	$(BIN)/pytest tests/install $(ARGS)

# Installs nothing, so it needs no network. GPU_PYTHON names the Python that has PyTorch for CUDA.
test-gpu:
	@PYTHONPATH=tests$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) -m gpu $(ARGS)

lab: dev $(FRAMEWORKS)/installed
	@scripts/system-packages lab
	PYTHONPATH=tests $(BIN)/python -m lab $(ARGS)

healthy: dev .lab/healthy/installed
	@scripts/system-packages lab
	PYTHONPATH=tests $(BIN)/python -m lab.healthy $(ARGS)

fuzz: .venv/dev
	$(BIN)/pip install --quiet --disable-pip-version-check atheris
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p stallwatch
	$(BIN)/mypy benchmarks scripts setup.py
	$(BIN)/lint-imports --no-cache

BENCHMARKS := cost pauses reaction slowdown requests history flame accept reading traces node_folders \
	wide_node wide_check fleet hung_fleet placement start
bench: .venv/dev $(FRAMEWORKS)/installed
	@scripts/system-packages bench
	for name in $(BENCHMARKS); do PYTHONPATH=tests $(BIN)/python benchmarks/$$name.py || exit; done
	PYTHONPATH=tests $(BIN)/python benchmarks/wide_node.py --watched --threads 5000
	PYTHONPATH=tests $(BIN)/python benchmarks/wide_node.py --followed --threads 5000
	PYTHONPATH=tests $(BIN)/python benchmarks/churn.py --watched

dist: .venv/dev
	@scripts/system-packages run
	$(BIN)/python scripts/dist.py

docs: .venv/dev
	$(BIN)/python -m stallwatch.cli.pages > docs/cases.md

golden: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m support.surface tests/golden

clean:
	rm -rf .venv .lab build dist *.egg-info probes/bpf/*.o

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/system-packages venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check 'pip>=23.1'

$(LISTING): pyproject.toml setup.py $(wildcard probes/bpf/*.c probes/bpf/*.h) | $(BIN)/pip
	$(INSTALL) '.[py-spy]'
	@$(COMPILE)
	@rm -f .venv/files-* && touch $@

# Its schema and its viewer check our output. Without npm, those tests skip.
.venv/speedscope: | $(BIN)/pip
	@cd .venv && npm pack --silent speedscope@1.25.0 >/dev/null 2>&1 && mkdir speedscope && \
		tar -xzf speedscope-*.tgz -C speedscope --strip-components=3 package/dist/release || true

$(FRAMEWORKS)/installed: tests/frameworks.txt | $(BIN)/pip
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	@touch $@

# It sees the frameworks' packages, so that PyTorch is not installed twice.
.lab/healthy/installed: tests/lab/healthy/requirements.txt $(FRAMEWORKS)/installed
	$(PYTHON) -m venv $(@D)
	realpath $(FRAMEWORKS)/lib/*/site-packages > $$(echo $(@D)/lib/*/site-packages)/frameworks.pth
	$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

.venv/dev: $(LISTING)
	@cmp -s pyproject.toml $@ || { $(INSTALL) '.[dev]' && $(COMPILE); }
	@cp pyproject.toml $@
