# Every target sets up what it needs: a virtual environment, the dependencies and the build.
PYTHON ?= python3
TORCH ?= torch==2.14.1
BIN := .venv/bin
KERNELS := $(shell find kernels -type f)

# With no GPU to build for, the oldest architecture that has every kernel shows that they compile.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep ^GPU),)
export TORCH_CUDA_ARCH_LIST ?= 9.0
endif

.PHONY: demo test test-peers lint format build bench sanitize clean

demo: build
	$(BIN)/python examples/stereo.py $(ARGS)

test: lint build
	$(BIN)/python -m matchops
	$(BIN)/python -m pytest $(ARGS)

test-peers: build .venv/peers
	$(BIN)/python -m pytest tests/peers $(ARGS)

lint: .venv/dependencies
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	mkdir -p build/typed && ln -sfn ../../ops build/typed/matchops
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

format: .venv/dependencies
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(KERNELS)

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

sanitize: build
	PYTHON=$(BIN)/python tests/sanitize.sh $(ARGS)

clean:
	rm -rf build dist out *.egg-info ops/*.so

.venv/dependencies: requirements-dev.txt requirements-test.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -r requirements-dev.txt
	touch $@

.venv/installed: .venv/dependencies pyproject.toml
	@echo "Compiling matchops; the first time takes a few minutes"
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

.venv/peers: .venv/dependencies scripts/install_peers.sh
	PYTHON=$(BIN)/python scripts/install_peers.sh
	touch $@
