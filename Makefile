# The interpreter of .venv, as a version, a name or a path. By default uv finds or downloads the one in .python-version.
PYTHON ?=
SYSTEM_PYTHON := $(or $(PYTHON),python3)
# By default the pinned version, installed into .uv. `make UV=uv` uses the one on the PATH.
UV ?= .uv/bin/uv
UV_BOOTSTRAP := $(filter .uv/bin/uv,$(UV))
BIN := .venv/bin
INSTALLED := .venv/.installed
# With huge pages, glibc spends less time on page faults for large tensors.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest
# uv installs no bytecode, so with this variable every process would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE
# In seconds. Hub downloads raise OverflowError if they inherit a value above 24 days, as some machines set.
export HF_HUB_ETAG_TIMEOUT := 120

.PHONY: demo test test-slow test-all lint install constraints image-test soak nano nano-quality rehearsal
.PHONY: gpu-test gpu-bench gpu-report

demo: $(INSTALLED)
	$(BIN)/python -m scripts.demo out

test: lint
	$(PYTEST) -m 'not slow' --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(INSTALLED)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy --num-workers=auto

install: $(INSTALLED)

.uv/bin/uv: constraints.txt
	$(SYSTEM_PYTHON) -m venv --clear .uv
	.uv/bin/pip install --quiet --constraint constraints.txt uv
	touch $@

# Replaces a .venv that was created for another version of Python.
.venv/.python-version: .python-version | $(UV_BOOTSTRAP)
	$(UV) venv --quiet --clear $(if $(PYTHON),--python $(PYTHON)) .venv
	cp $< $@

$(INSTALLED): .venv/.python-version pyproject.toml constraints.txt | $(UV_BOOTSTRAP)
	$(UV) pip install --python .venv --constraints constraints.txt --build-constraints constraints.txt \
		--editable '.[dev,eval,finetune,ray,train]'
	touch $@

# Pins the latest release of every dependency, for every platform.
constraints: | $(UV_BOOTSTRAP)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-annotate --python-version $$(cat .python-version) \
		--custom-compile-command 'make constraints' --output-file constraints.txt pyproject.toml

# With .venv if there is one, and otherwise with the Python at hand, such as that of a CUDA image.
gpu-test gpu-bench gpu-report: GPU_PYTHON = $(or $(wildcard $(BIN)/python),$(SYSTEM_PYTHON))
REQUIRE_GPU = $(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU.")'
gpu-test:
	$(REQUIRE_GPU)
	$(GPU_PYTHON) -m pytest tests/core

gpu-bench:
	$(GPU_PYTHON) -m omnimask.bench.targets

gpu-report:
	$(REQUIRE_GPU)
	$(GPU_PYTHON) -m scripts.gpu

image-test: $(INSTALLED)
	$(BIN)/python -m scripts.image_test

soak: $(INSTALLED)
	$(BIN)/python -m scripts.soak

# The thresholds stop glibc from unmapping large blocks, whose pages would fault again at every step. Shapes change at
# every step, so a larger oneDNN primitive cache would only fragment the heap.
nano: $(INSTALLED)
	MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=4000000000 ONEDNN_PRIMITIVE_CACHE_CAPACITY=128 \
		$(BIN)/python -m recipes.nano runs/nano omnimask/assets/nano

nano-quality: $(INSTALLED)
	$(BIN)/python -m scripts.nano_quality

rehearsal: $(INSTALLED)
	$(BIN)/python -m scripts.full_size_smoke_test runs/rehearsal
