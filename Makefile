PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
FROM ?= wheel
export PATH := $(abspath $(VENV))/bin:$(PATH)

TORCHRUN := torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2

.PHONY: demo test test-simulated test-stages test-budgets stress mutations lint examples benchmarks check-install

# torch comes first and alone, so that no other package's range chooses its version.
$(VENV)/.installed: pyproject.toml setup.py
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(TORCH)
	$(VENV)/bin/pip install --quiet --editable '.[hf,dev]'
	touch $@

demo: $(VENV)/.installed
	$(VENV)/bin/python examples/blockwise.py $(ARGS)

test: $(VENV)/.installed
	$(VENV)/bin/pytest $(ARGS)

# CI runs the parity, offload and checkpoint tests on two ranks.
SIMULATED ?= tests/zero/test_parity.py tests/state/test_rounding.py tests/save_load/test_resume.py \
	tests/api/test_trainable.py tests/checkpoint/test_released.py -k 'not 1ranks and not 3ranks and not 4ranks'

test-simulated: $(VENV)/.installed
	$(VENV)/bin/pytest --simulated-device $(SIMULATED) $(ARGS)

test-stages: $(VENV)/.installed
	$(VENV)/bin/pytest --stages 0,1,2 $(ARGS)
	$(VENV)/bin/pytest --stages 0,1,2 --simulated-device tests/zero/test_parity.py tests/save_load/test_resume.py $(ARGS)
	$(VENV)/bin/pytest --simulated-device tests/stress $(ARGS)

test-budgets: $(VENV)/.installed
	for keep in none half all; do for device in '' --simulated-device; do \
		TEST_KEEP=$$keep $(VENV)/bin/pytest $$device tests/zero/test_parity.py tests/stress $(ARGS) || exit; \
	done; done

stress: $(VENV)/.installed
	STRESS_ACTIONS=10000 $(VENV)/bin/pytest tests/stress -s

mutations: $(VENV)/.installed
	$(VENV)/bin/python -m tests.mutations

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

check-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install/run $(FROM)

examples: $(VENV)/.installed
	for schedule in badam lisa stages; do \
		$(TORCHRUN) -m deepspeed_ext.cli run examples/plain_trainer.py examples/configs/$$schedule.json || exit; \
	done
	$(VENV)/bin/python examples/new_tokens.py

benchmarks: $(VENV)/.installed
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/pip install --quiet --no-deps badam==1.4
	for name in whole_step stage2 switch step rows badam_pass checkpoint kernels scale learning plots; do \
		python -m benchmarks.$$name || exit; \
	done
