PYTHON ?= python3
STAGE ?= 2
DEMO_TIMEOUT ?= 600
BENCH_TIMEOUT ?= 3600
RANKS ?= 2
EXAMPLES ?= 200
SEED ?= 1
WORKERS ?= auto
MARKED ?=
DEEPSPEED ?= 0.20.4
TORCH ?= 2.10.0

VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
FORK := build/fork
FORK_SOURCE := $(FORK)/deepspeed-$(DEEPSPEED)

# DeepSpeed's op builder looks for ninja on PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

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

.PHONY: test gpu simulated quick soak lint demo bench compat newest oldest torch fork fork-test venv

test: $(INSTALLED)
	$(PYTEST) -m '$(MARKED)'

# The tests that it leaves out never touch a GPU. The benchmark has one rank, so that it runs over NCCL.
gpu: $(INSTALLED)
	$(PYTEST) --gpu $(addprefix --ignore tests/,activation simulated test_engine_type.py) -m '$(MARKED)'
	$(MAKE) bench RANKS=1 BENCH='--sizes usual --rounds 3 --tensors 300'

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

compat: newest test oldest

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

newest: $(INSTALLED)
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --constraint $(CONSTRAINTS) --upgrade \
		deepspeed accelerate lightning pytorch-lightning

# Builds $(FORK)/dist/deepspeed-$(DEEPSPEED)+dsdecouple-*.whl. DS_BUILD_* variables reach DeepSpeed's build.
fork: $(INSTALLED)
	rm -rf $(FORK)
	DS_BUILD_OPS=0 $(BIN)/python -m pip download --no-deps --no-build-isolation --no-binary deepspeed \
		--dest $(FORK) deepspeed==$(DEEPSPEED)
	tar -xzf $(FORK_SOURCE).tar.gz -C $(FORK)
	cat patches/*.patch | patch -p1 --fuzz=0 --no-backup-if-mismatch -d $(FORK_SOURCE)
	cp -R dsdecouple dsdecouple.pth $(FORK_SOURCE)
	DS_BUILD_STRING=+dsdecouple $(BIN)/python -m build --wheel --no-isolation --outdir $(FORK)/dist $(FORK_SOURCE)

# In an environment that has nothing but the wheel and what it requires.
# It runs once and imports little of that, so compiling it all to bytecode would be most of the time.
fork-test: fork
	$(PYTHON) -m venv $(FORK)/venv
	$(FORK)/venv/bin/python -m pip install --no-compile --constraint constraints.txt $(FORK)/dist/*.whl
	$(call torchrun,$(DEMO_TIMEOUT),2) --no-python $(FORK)/venv/bin/python patches/train_with_the_fork.py

venv: $(INSTALLED)

# DS_BUILD_OPS=0 keeps DeepSpeed from compiling anything while it installs.
$(INSTALLED): setup.cfg setup.py pyproject.toml constraints.txt $(CONSTRAINTS) dsdecouple.pth
	$(PYTHON) -m venv $(VENV)
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --constraint $(CONSTRAINTS) --editable '.[demo,test,lint]'
	touch $@
