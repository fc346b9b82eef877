PYTHON ?= python3
STAGE ?= 2
DEMO_TIMEOUT ?= 600
EXAMPLES ?= 200
SEED ?= 1

VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# DeepSpeed's op builder looks for ninja on PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Like coreutils' timeout, which macOS lacks: the alarm outlives the exec, and its signal ends the command.
# torchrun is told to treat that signal as it does SIGTERM, so that it takes its ranks with it.
WITH_TIMEOUT := $(BIN)/python -c \
	'import os, signal, sys; signal.alarm(int(sys.argv[1])); os.execv(sys.argv[2], sys.argv[2:])'
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)

.PHONY: test soak lint demo venv

test: $(INSTALLED)
	$(BIN)/pytest

soak: $(INSTALLED)
	SOAK_EXAMPLES=$(EXAMPLES) SOAK_SEED=$(SEED) $(BIN)/pytest tests/gradients/test_random_orders.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(INSTALLED)
	OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=$(LOOPBACK) $(WITH_TIMEOUT) $(DEMO_TIMEOUT) \
		$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		--signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGALRM \
		examples/gan.py --stage $(STAGE)

venv: $(INSTALLED)

# DS_BUILD_OPS=0 keeps DeepSpeed from compiling anything while it installs.
$(INSTALLED): setup.cfg setup.py pyproject.toml constraints.txt dsdecouple.pth
	$(PYTHON) -m venv $(VENV)
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --constraint constraints.txt --editable '.[demo,test,lint]'
	touch $@
