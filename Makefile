# Every target builds the virtual environment that it needs. PYTEST_ARGS and ARGS are passed on.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TORCH_XLA ?= 2.9.0
# Without a GPU, torch comes from here if it can, which saves gigabytes of CUDA. Set it empty to use pip's own index.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

# Uncached bytecode costs each process that imports torch and transformers twenty seconds.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPATH := $(CURDIR)
# Thousands of runs would push the records of your real ones out of your private folder.
export HF_GUARD_RECORDS := $(CURDIR)/.venv/records

PY := .venv/bin/python
# Tests often wait for processes of their own, so two cores keep three workers busy.
WORKERS ?= 3
PYTEST := -m pytest -q -n $(WORKERS) --dist worksteal $(PYTEST_ARGS)
# The CPU back end is a real second device, and these settings keep torch-xla from looking for a TPU host.
XLA_PY = PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 \
	LD_LIBRARY_PATH="$$(.venv-xla/bin/python -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')" \
	.venv-xla/bin/python

.PHONY: demo test test-habits test-4.57 test-xla test-versions test-gpu test-on-gpu test-kill test-reports test-rollback lint sweep rehearsals faults bench bench-xla docs

demo: .venv/core
	$(PY) examples/demo.py

test: .venv/ready
	$(PY) $(PYTEST) -m "not xla"

# Every habit through every entry point and policy, and once more with a bad id.
test-habits: .venv/ready
	HABITS=all $(PY) $(PYTEST) -m "not xla" tests/habits

test-4.57: .venv-4.57/ready
	.venv-4.57/bin/python $(PYTEST) -m "not xla"

test-xla: .venv-xla/ready
	$(XLA_PY) $(PYTEST) -m xla

# ARGS names releases of transformers; without it, every minor release in the declared range is tried.
test-versions: .venv-versions/ready
	.venv-versions/bin/python -m tests.versions $(ARGS)

# Both use the environment that is active, which needs torch for CUDA. This one needs only the core, peft and pytest.
test-gpu:
	PYTHONPATH=src:. $(PYTHON) -m pytest -q -m gpu $$(grep -rl --include="test_*.py" mark.gpu tests --exclude-dir=gpu) tests/gpu $(PYTEST_ARGS)

# The ordinary tests with their Trainers on the GPU, and their ranks over NCCL. It needs the extra `test`.
ON_GPU = gpu/test_catalogue.py habits rehearsal trainer/test_rollback.py backends/test_choice.py
test-on-gpu:
	TEST_DEVICE=cuda PYTORCH_NVML_BASED_CUDA_CHECK=1 PYTHONPATH=src:. $(PYTHON) $(PYTEST) -m "not xla" \
		-k "not zero2 and not zero3" $(addprefix tests/,$(ON_GPU))

# The thirty public reports on the stock Trainer, and with their remedies.
test-reports: .venv/ready
	REPORTS=all $(PY) $(PYTEST) tests/faults/test_unseen_reports.py

test-kill: .venv/ready
	$(PY) -m tests.faults.kills $(ARGS)

# Every habit with rollback and retry on, and a kill at every change that a rollback makes to the disk.
test-rollback: .venv/ready
	HABITS=recovering KILLS=all $(PY) $(PYTEST) -m "not xla" tests/habits tests/trainer/test_rollback*.py

lint: .venv/ready
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

sweep: .venv/ready
	$(PY) -m benchmarks.sweep.batch $(ARGS)
	$(PY) -m benchmarks.sweep.training $(ARGS)

# ARGS names a set: architectures, habits, faults or look-alikes.
rehearsals: .venv/ready
	$(PY) -m benchmarks.rehearsals $(or $(ARGS),faults)

faults: .venv/peers
	$(PY) -m tests.faults $(ARGS)

# glibc otherwise hands large tensors' memory back at moments that differ between processes, which is most of the noise.
bench bench-xla: export MALLOC_MMAP_MAX_ = 0
bench bench-xla: export MALLOC_TRIM_THRESHOLD_ = 8000000000

bench: .venv/peers
	$(PY) -m benchmarks.overhead $(ARGS)

bench-xla: .venv-xla/ready
	$(XLA_PY) -m benchmarks.overhead $(ARGS)

docs: .venv/ready
	$(PY) -m tests.testbed.codes_page

# $(call environment,TORCH,OTHER REQUIREMENTS)
define environment
	$(PYTHON) -m venv $(@D)
	@if [ -n "$(TORCH_CPU_INDEX)" ] && [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(@D)/bin/pip install -q --no-compile --retries 0 --index-url $(TORCH_CPU_INDEX) '$(1)' 2>/dev/null \
		|| echo "No CPU build of torch at $(TORCH_CPU_INDEX); using pip's own index."; \
	fi
	$(@D)/bin/pip install -q --no-compile '$(1)' $(2)
	@touch $@
endef

.venv/core: setup.cfg
	$(call environment,$(TORCH),-e .)

.venv/ready: .venv/core
	DS_BUILD_OPS=0 .venv/bin/pip install -q --no-compile '$(TORCH)' -e '.[dev]'
	@touch $@

.venv-4.57/ready: setup.cfg
	$(call environment,$(TORCH),-e '.[test]' 'transformers==4.57.*' 'accelerate==1.12.*' 'datasets==4.4.*' 'peft==0.18.*' 'trl==0.29.*')

XLA_REQUIREMENTS = -e '.[examples,report,xla]' torch-xla==$(TORCH_XLA) hypothesis pillow pytest pytest-timeout pytest-xdist
.venv-xla/ready: setup.cfg
	$(call environment,torch==$(TORCH_XLA),$(XLA_REQUIREMENTS))

.venv-versions/ready: setup.cfg
	$(call environment,$(TORCH),-e . pytest pytest-timeout)

.venv/peers: .venv/ready
	.venv/bin/pip install -q trainproof
	@touch $@
