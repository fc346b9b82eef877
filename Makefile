PYTHON ?= python3
STAGE ?= 2
DEMO_TIMEOUT ?= 600
BENCH_TIMEOUT ?= 3600
RANKS ?= 2
EXAMPLES ?= 200
SEED ?= 1
WORKERS ?= auto
MARKED ?= not matrix
DEEPSPEED ?= 0.20.4
TORCH ?= 2.10.0

VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
FORK := build/fork
FORK_PINS := build/constraints-fork.txt
FORK_SOURCE := $(FORK)/deepspeed-$(DEEPSPEED)

# DeepSpeed's op builder looks for ninja on PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

# In the environment, the pins also reach those in which pip builds DeepSpeed and this package.
# DS_BUILD_OPS=0 keeps DeepSpeed from compiling anything meanwhile.
pinned_by = DS_BUILD_OPS=0 PIP_CONSTRAINT=$(1) PIP_BUILD_CONSTRAINT=$(1)
EVERYTHING := --editable '.[demo,test,lint]' wheel

PYTEST := $(BIN)/pytest --numprocesses $(WORKERS)

# Like coreutils' timeout, which macOS lacks: the alarm outlives the exec, and its signal ends the command.
# torchrun is told to treat that signal as it does SIGTERM, so that it takes its ranks with it.
WITH_TIMEOUT := $(BIN)/python -c \
	'import os, signal, sys; signal.alarm(int(sys.argv[1])); os.execv(sys.argv[2], sys.argv[2:])'
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)
# Its arguments are the timeout and the number of ranks.
torchrun = OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=$(LOOPBACK) $(WITH_TIMEOUT) $(1) \
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(2) \
	--signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGALRM

.PHONY: test matrices gpu hosts simulated quick soak lint demo bench pins newest oldest torch fork fork-test venv

test: $(INSTALLED)
	$(PYTEST) -m '$(MARKED)'

# The cases of the longest tests that `make test` leaves out.
matrices: $(INSTALLED)
	$(PYTEST) -m matrix

# The tests that it leaves out never touch a GPU. The benchmark has one rank, so that it runs over NCCL.
gpu: $(INSTALLED)
	$(PYTEST) --gpu $(addprefix --ignore tests/,activation simulated test_engine_type.py) -m '$(MARKED)'
	$(MAKE) bench RANKS=1 BENCH='--sizes usual --rounds 3 --tensors 300'

# Jobs across two network namespaces. It needs root and iproute2.
hosts: $(INSTALLED)
	$(BIN)/pytest tests/hosts/across_hosts.py

# `make simulated MARKED=` runs all that the simulated device can.
simulated: MARKED = device
simulated: $(INSTALLED)
	$(PYTEST) --simulated -m '$(MARKED)'

quick: $(INSTALLED)
	$(PYTEST) -m quick

soak: $(INSTALLED)
	SOAK_EXAMPLES=$(EXAMPLES) SOAK_SEED=$(SEED) $(PYTEST) tests/gradients/test_random_orders.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(INSTALLED)
	$(call torchrun,$(DEMO_TIMEOUT),2) examples/gan.py --stage $(STAGE)

bench: $(INSTALLED)
	$(call torchrun,$(BENCH_TIMEOUT),$(RANKS)) -m benchmarks $(BENCH)

# `make oldest MARKED=` runs the whole suite.
oldest: MARKED = oldest
oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt MARKED='$(MARKED)'

# The suite on another release of torch, in an environment of its own.
torch: build/constraints-torch-$(TORCH).txt
	$(MAKE) test VENV=.venv-torch-$(TORCH) CONSTRAINTS=$<

build/constraints-torch-%.txt:
	mkdir -p build
	echo torch==$* > $@

# The suite on today's releases of everything but torch, in an environment of its own.
newest:
	rm -rf .venv-newest
	$(MAKE) test VENV=.venv-newest CONSTRAINTS=constraints.in

# Pins what pip would install today. A local version, such as torch's +cpu, is left out.
pins:
	$(PYTHON) -m venv --clear build/pins
	set -e; for name in constraints constraints-oldest; do \
		$(call pinned_by,$$name.in) build/pins/bin/python -m pip install --quiet --dry-run --ignore-installed \
			--report build/pins/report.json $(EVERYTHING); \
		build/pins/bin/python .ci/pins.py $$name.in < build/pins/report.json > $$name.txt; \
	done

# Builds $(FORK)/dist/deepspeed-$(DEEPSPEED)+dsdecouple-*.whl. DS_BUILD_* variables reach DeepSpeed's build.
fork: $(INSTALLED) $(FORK_PINS)
	rm -rf $(FORK)
	$(call pinned_by,$(FORK_PINS)) $(BIN)/python -m pip download --no-deps --no-build-isolation --no-binary deepspeed \
		--dest $(FORK) deepspeed==$(DEEPSPEED)
	tar -xzf $(FORK_SOURCE).tar.gz -C $(FORK)
	cat patches/*.patch | patch -p1 --fuzz=0 --no-backup-if-mismatch -d $(FORK_SOURCE)
	cp -R dsdecouple dsdecouple.pth $(FORK_SOURCE)
	DS_BUILD_STRING=+dsdecouple $(BIN)/python -m build --wheel --no-isolation --outdir $(FORK)/dist $(FORK_SOURCE)

$(FORK_PINS): constraints.txt
	mkdir -p build
	grep -v '^deepspeed==' $< > $@

# In an environment that has nothing but the wheel and what it requires.
# It runs once and imports little of that, so compiling it all to bytecode would be most of the time.
fork-test: fork
	$(PYTHON) -m venv $(FORK)/venv
	$(call pinned_by,$(FORK_PINS)) $(FORK)/venv/bin/python -m pip install --no-compile $(FORK)/dist/*.whl
	$(call torchrun,$(DEMO_TIMEOUT),2) --no-python $(FORK)/venv/bin/python patches/train_with_the_fork.py

venv: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py pyproject.toml $(CONSTRAINTS) dsdecouple.pth
	$(PYTHON) -m venv $(VENV)
	$(call pinned_by,$(CONSTRAINTS)) $(BIN)/python -m pip install $(EVERYTHING)
	touch $@
