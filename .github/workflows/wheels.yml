# Builds the wheels and the sdist, and tests them as installed. release.yml publishes them.
name: wheels

on:
  workflow_call:
  workflow_dispatch:
  pull_request:
    paths:
      - .github/workflows/wheels.yml
      - MANIFEST.in
      - kernels/**
      - pyproject.toml
      - scripts/dist.sh
      - setup.py

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the CUDA image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: pipx run cibuildwheel==4.4.0 --only ${{ matrix.python }}-manylinux_x86_64 --output-dir dist
      - if: matrix.python == 'cp312'
        run: pipx run build --sdist
      - run: pipx run twine check --strict dist/*
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist/
          if-no-files-found: error

  test:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        torch: [torch]
        backend: [cpu]
        include:
          - { python: "3.12", torch: torch==2.6.0, backend: cu124 }
          - { python: "3.12", torch: torch, backend: cu130 }
    env:
      PYTHON: ${{ matrix.python }}
      TORCH: ${{ matrix.torch }}
      UV_TORCH_BACKEND: ${{ matrix.backend }}
      OMP_NUM_THREADS: 1
      ARGS: -n auto --dist worksteal
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: pipx install uv
      - run: scripts/dist.sh test dist/*-cp"${PYTHON/./}"-*.whl "$TORCH torchvision"

  # These runners have no nvcc, so this is the CPU-only build.
  source:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: pipx install uv
      - run: scripts/dist.sh source dist/*.tar.gz torch==2.6.0
      - run: scripts/dist.sh source "git+file://$PWD@$GITHUB_SHA"
