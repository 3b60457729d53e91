#!/usr/bin/env bash
# Builds what is released, and tests it as users get it. Needs uv. Run it in the checkout.
#
#   dist.sh                          all of the below, in dist/
#   dist.sh build FOLDER             a repaired wheel and the sdist
#   dist.sh repair WHEEL FOLDER      tags a wheel as manylinux, and checks its size
#   dist.sh test WHEEL [TORCH...]    the tests, beside each TORCH: requirements such as 'torch==2.6.0'
#   dist.sh source SOURCE [TORCH]    installs an sdist or a git+ URL with pip, and checks it
#
# That builds with TORCH if it is given, and otherwise in pip's isolated environment.
# PYTHON is the interpreter, and ARGS go to pytest. UV_TORCH_BACKEND=cpu makes torch CPU-only.
set -euo pipefail

python=${PYTHON:-python3}
most_bytes=100000000 # PyPI's limit
oldest='torch==2.6.0 torchvision'
newest='torch torchvision'
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
  echo "dist.sh: $*" >&2
  exit 1
}

# Replaces $work/env by an environment with these requirements.
environment() {
  rm -rf "$work/env"
  uv venv --quiet --seed --python "$python" "$work/env"
  uv pip install --quiet --python "$work/env" "$@"
}

build() {
  uv build --quiet --python "$python" --sdist --out-dir "$1"
  uv build --python "$python" --wheel --out-dir "$work/built"
  repair "$work"/built/*.whl "$1"
}

repair() {
  environment auditwheel patchelf
  # The module must use the OpenMP runtime that torch has loaded, and not bring a second one.
  PATH=$work/env/bin:$PATH auditwheel repair --exclude libgomp.so.1 -w "$work/repaired" "$1"
  local wheel bytes
  wheel=$(echo "$work"/repaired/*.whl)
  bytes=$(stat -c %s "$wheel")
  ((bytes < most_bytes)) || fail "${wheel##*/} has $bytes bytes, and PyPI takes $most_bytes"
  mkdir -p "$2"
  mv "$wheel" "$2"
  echo "dist.sh: $2/${wheel##*/} has $bytes bytes"
}

test_wheel() {
  local wheel=$1 torch requirements args
  shift
  (($#)) || set -- "$oldest" "$newest"
  read -ra args <<<"${ARGS:-}"
  for torch; do
    read -ra requirements <<<"$torch"
    environment "$wheel" "${requirements[@]}" -r requirements-test.txt
    "$work/env/bin/python" -m matchops
    "$work/env/bin/python" -m pytest -q "${args[@]}"
  done
}

install_source() {
  local requirements options=(--quiet --no-cache-dir)
  read -ra requirements <<<"${2:-torch}"
  if (($# > 1)); then
    requirements+=('setuptools>=77' ninja)
    options+=(--no-build-isolation)
  fi
  environment "${requirements[@]}"
  [[ $1 == git+* ]] || set -- "$(realpath "$1")"
  (cd "$work" && env/bin/pip install "${options[@]}" "$1" && env/bin/python -m matchops)
}

everything() {
  rm -f dist/matchops-*
  build dist
  test_wheel dist/matchops-*.whl
  UV_TORCH_BACKEND=cpu test_wheel dist/matchops-*.whl "$newest"
  install_source dist/matchops-*.tar.gz "$oldest"
  UV_TORCH_BACKEND=cpu install_source dist/matchops-*.tar.gz "$newest"
  MATCHOPS_CUDA=0 install_source "git+file://$PWD"
}

command -v uv >/dev/null || fail "uv is not on PATH: pip install uv"
case ${1:-}:$# in
  :0) everything ;;
  build:2) build "$2" ;;
  repair:3) repair "$2" "$3" ;;
  test:1) fail "test needs a wheel" ;;
  test:*) test_wheel "${@:2}" ;;
  source:[23]) install_source "${@:2}" ;;
  *) fail "unknown arguments: $*"$'\n'"$(sed -n '4,8s/^#//p' "$0")" ;;
esac
