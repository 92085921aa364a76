PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
FROM ?= wheel
RELEASES := 0.18.9 0.19.0 0.19.1 0.19.2 0.19.3 0.19.4 0.19.5 0.19.6 0.19.7 0.19.8 0.19.9 0.20.2 0.20.3 0.20.4
# The suite has lists that are exact for one release, so a newer one is tried apart, by test-newest.
PINS ?= deepspeed==$(lastword $(RELEASES))
export PATH := $(abspath $(VENV))/bin:$(PATH)

TORCHRUN := torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2

.PHONY: demo test test-weekly test-simulated test-stages test-budgets test-oldest test-releases test-versions \
	test-frameworks test-newest test-compile stress mutations lint examples benchmarks check-install gpu-check

# torch comes first and alone, so that no other package's range chooses its version.
$(VENV)/.installed: pyproject.toml setup.py Makefile
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(TORCH)
	$(VENV)/bin/pip install --quiet --editable '.[hf,dev]' $(PINS)
	touch $@

demo: $(VENV)/.installed
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/.installed
	$(VENV)/bin/pytest $(ARGS)

test-weekly: $(VENV)/.installed
	$(VENV)/bin/pytest --weekly $(ARGS)

# CI runs the parity, offload and checkpoint tests on two ranks.
SIMULATED ?= tests/backends/test_parity.py tests/state/test_rounding.py tests/checkpoint/engine/test_resume.py \
	tests/api/test_trainable.py tests/checkpoint/test_released.py tests/state/test_whole_tensors.py::test_it_equals_pytorch_in_other_modes \
	-k 'not (1ranks or 3ranks or 4ranks or galore or couples or (test_main_modes and tensors))'

test-simulated: $(VENV)/.installed
	$(VENV)/bin/pytest --weekly --simulated-device $(SIMULATED) $(ARGS)

test-stages: $(VENV)/.installed
	$(VENV)/bin/pytest --stages 0,1,2 $(ARGS)
	$(VENV)/bin/pytest --stages 0,1,2 --simulated-device tests/backends/test_parity.py tests/checkpoint/engine/test_resume.py $(ARGS)
	$(VENV)/bin/pytest --weekly --simulated-device tests/stress $(ARGS)

test-budgets: $(VENV)/.installed
	for keep in none half all; do for device in '' --simulated-device; do \
		TEST_KEEP=$$keep $(VENV)/bin/pytest --weekly $$device tests/backends/test_parity.py tests/stress $(ARGS) || exit; \
	done; done

OLDEST := $(firstword $(RELEASES))
OLDEST_HF := transformers==5.6.0 peft==0.18.1 accelerate==1.11.0

# Parity and checkpoints on two ranks, without the cases that would compile DeepSpeed's ops once for each release.
SHORT ?= tests/test_compat.py tests/backends/test_parity.py tests/checkpoint/engine/test_resume.py \
	tests/checkpoint/engine/test_deepspeed_format.py tests/checkpoint/test_released.py \
	tests/state/test_whole_tensors.py::test_it_equals_pytorch_in_other_modes \
	-k 'not 1ranks and not 3ranks and not 4ranks and not offload and not FusedAdam' \
	--deselect tests/checkpoint/engine/test_resume.py::test_a_run_can_move_between_the_adams

# Such a folder comes before the environment on Python's path, so torch is installed only once.
$(VENV)/deepspeed-%/.installed: | $(VENV)/.installed
	$(VENV)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) deepspeed==$*
	touch $@

.PRECIOUS: $(VENV)/deepspeed-%/.installed
test-deepspeed-%: $(VENV)/deepspeed-%/.installed
	PYTHONPATH=$(abspath $(<D)) TORCH_EXTENSIONS_DIR=$(abspath $(<D))/ops DEEPSPEED_EXT_KERNELS=reference \
		$(VENV)/bin/pytest --weekly $(SHORT) $(ARGS)

test-oldest: test-deepspeed-$(OLDEST)

test-releases: $(RELEASES:%=test-deepspeed-%)

test-versions:
	$(MAKE) test-weekly VENV=$(VENV)/oldest PINS='deepspeed==$(OLDEST) $(OLDEST_HF)'
	$(MAKE) test-weekly VENV=$(VENV)/middle PINS=deepspeed==0.19.6

test-newest:
	$(MAKE) test-weekly VENV=$(VENV)/newest PINS=

test-frameworks: $(VENV)/.installed
	TORCH=$(TORCH) $(VENV)/bin/pytest --timeout 0 tests/commands $(ARGS)

test-compile: $(VENV)/.installed
	TEST_COMPILE=inductor $(VENV)/bin/pytest tests/frameworks/test_compile.py $(ARGS)

stress: $(VENV)/.installed
	STRESS_ACTIONS=10000 $(VENV)/bin/pytest --weekly tests/stress -s

mutations: $(VENV)/.installed
	$(VENV)/bin/python -m tests.mutations

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

check-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) tests/install/run $(FROM)

# It installs nothing, since such a machine may have no network. A failure does not keep the later parts from running.
DEVICE ?= cuda
GPU_TESTS ?= tests/backends/test_parity.py::test_main_modes tests/state/test_rounding.py \
	tests/backends/test_columns.py::test_the_forward_keeps_only_the_chosen_features \
	tests/state/test_whole_tensors.py::test_it_equals_pytorch_in_other_modes -k 'not 1ranks and not 4ranks'

gpu-check:
	$(PYTHON) -c "import torch; torch.zeros(1, device='$(DEVICE)')"
	status=0; \
	$(PYTHON) -m deepspeed_ext.cli selftest --ranks 1 || status=1; \
	$(PYTHON) -m deepspeed_ext.cli selftest --ranks 3 || status=1; \
	$(PYTHON) -m pytest -q tests/ops/test_kernels.py -k $(DEVICE) || status=1; \
	$(PYTHON) -m benchmarks.kernels --device $(DEVICE) --repeats 3 --dtypes bf16 || status=1; \
	$(PYTHON) -m pytest -q $(GPU_TESTS) || status=1; \
	exit $$status

examples: $(VENV)/.installed
	for schedule in columns importance badam lisa stages; do \
		$(TORCHRUN) -m deepspeed_ext.cli run examples/plain_trainer.py examples/configs/$$schedule.json || exit; \
	done
	$(VENV)/bin/python examples/new_tokens.py

benchmarks: $(VENV)/.installed
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/pip install --quiet --no-deps badam==1.4 django==5.2 wagtail==7.0 polib
	for name in columns muon experts whole_step stage2 switch step many_tensors rows badam_pass checkpoint kernels scale rounding learning plots; do \
		python -m benchmarks.$$name || exit; \
	done
