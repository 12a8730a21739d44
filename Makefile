PYTHON ?= python3
# Without a GPU, use the torch release that the CPU tests are pinned to. With one, take the newest.
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
# For example: make install EXTRAS=dev,vllm
EXTRAS ?= dev

BIN := .venv/bin
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: install demo test test-slow lint gpu-check
install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[$(EXTRAS)]"
	touch $@

demo: install
	$(BIN)/tango-fast demo

test: install
	$(BIN)/pytest -m "not vllm and not slow" -n 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow -n 2
	TANGO_KILLS=20 $(BIN)/pytest tests/test_resume.py -k random_moments

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it runs without a network. For one part: make gpu-check PARTS=update
gpu-check:
	PYTHONPATH=.:kernels $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(PARTS) $(if $(RESULTS),--out $(RESULTS))
