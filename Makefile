PYTHON ?= python3
# For example: make install EXTRAS=dev,vllm
EXTRAS ?= dev

BIN := .venv/bin
INSTALLED := .venv/installed-$(EXTRAS)

# vLLM pins its own torch, and a later install of other extras must leave that in place.
# Otherwise take the newest with a GPU, and without one the release that the CPU tests are pinned to.
WITH_VLLM := $(findstring vllm,$(EXTRAS))$(wildcard $(BIN)/vllm)
TORCH ?= $(if $(WITH_VLLM)$(shell command -v nvidia-smi),torch,torch==2.13.0)

.PHONY: install flash-attn demo test test-slow test-standin test-vllm test-cluster test-long test-install lint gpu-check bench-verl
install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[$(EXTRAS)]"
	touch $@

flash-attn:
	$(MAKE) install EXTRAS=flash

demo: install
	$(BIN)/tango-fast demo

test: install
	$(BIN)/pytest -m "not vllm and not slow and not standin and not long and not install and not cluster" -n 2 --dist loadfile

test-slow: install
	$(BIN)/pytest -m "slow and not vllm and not long" -n 2 --dist loadfile

# The trainer's CUDA branches, on a stand-in device.
test-standin: install
	$(BIN)/pytest --standin tests/standin -m "not long" --no-skips -n 2

# vLLM's own release, built for a CPU. It needs g++ and libnuma-dev.
.venv-vllm/installed: pyproject.toml
	$(PYTHON) scripts/build_vllm_cpu.py .venv-vllm
	.venv-vllm/bin/uv pip install --quiet --python .venv-vllm/bin/python -e . trl hypothesis pytest pytest-timeout pytest-xdist
	touch $@

test-vllm: .venv-vllm/installed
	. .venv-vllm/env.sh && python -m pytest -m "vllm and not long and not cluster" --no-skips -n 2 --dist loadfile

# Several nodes on this machine, and real Slurm. It needs root, and Debian's iproute2, slurm-wlm and munge.
test-cluster: install
	$(BIN)/pytest -m "cluster and not vllm" -n 2

# That every extra can be installed. vLLM's environment is the one that has uv.
test-install: .venv-vllm/installed
	. .venv-vllm/env.sh && python -m pytest -m install --no-skips -n 2 tests/test_install.py

# What CI leaves out.
test-long: install .venv-vllm/installed
	$(BIN)/pytest -m "long and not vllm and not standin" -n 2
	$(BIN)/pytest --standin tests/standin -m long -n 2
	. .venv-vllm/env.sh && python -m pytest -m "long and vllm" -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# verl's environment also sees the project's, so both sides of the race run on the same torch and transformers.
# verl asks for an older transformers than ours, so it is installed without its requirements, and those that its
# training engine imports are listed here. Ray is imported, but never started.
.venv-verl/installed: $(INSTALLED)
	$(BIN)/python -m venv --clear .venv-verl
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv-verl/bin/python -c 'import site; print(site.getsitepackages()[0])')/project.pth"
	.venv-verl/bin/pip install --quiet codetiming hydra-core pylatexenc ray tensordict==0.10.0 torchdata
	.venv-verl/bin/pip install --quiet --no-deps verl==0.9.1
	touch $@

# Races our update against verl's, and prints JSON on the last line. For toy sizes: make bench-verl ARGS=--quick
bench-verl: .venv-verl/installed
	@.venv-verl/bin/python -m benchmarks.verl_race --json $(ARGS)

# Installs nothing, so that it runs without a network. For one part: make gpu-check PARTS=update
gpu-check:
	PYTHONPATH=.:kernels $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(PARTS) $(if $(RESULTS),--out $(RESULTS))
