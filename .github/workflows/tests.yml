# The linters and the CPU tests. Hosted runners have no GPU: see docs/releasing.md for its tests.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  # The kernels cannot run here, but they must compile, whatever CUDA torch was built for.
  cuda:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { architecture: "7.5", toolkit: "12.8", torch: torch==2.6.0, backend: cu124 }
          - { architecture: "8.0", toolkit: "13.0", torch: torch==2.6.0, backend: cpu }
          - { architecture: "9.0", toolkit: "13.0", torch: torch, backend: cpu }
    env:
      MATCHOPS_CUDA: "1"
      TORCH_CUDA_ARCH_LIST: ${{ matrix.architecture }}
      UV_TORCH_BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install nvcc
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: build
          create-args: >-
            python=3.12 uv cuda-version=${{ matrix.toolkit }} cuda-nvcc cuda-cudart-static
            cuda-cuobjdump cuda-nvdisasm
      - name: Build, and check the module and its machine code
        shell: bash -el {0}
        run: |
          uv pip install --system '${{ matrix.torch }}' 'setuptools>=77' ninja hypothesis numpy pytest
          uv pip install --system --no-build-isolation --no-deps .
          python -m matchops
          python -m pytest tests/test_machine_code.py tests/test_package.py

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: docker://rhysd/actionlint:1.7.12
      - run: shellcheck scripts/*.sh tests/*.sh .ci/run
