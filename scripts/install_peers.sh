#!/usr/bin/env bash
# Installs what tests/peers and the models' benchmark compare with, into $PYTHON's environment.
set -euo pipefail
python=$(realpath -s "$(command -v "${PYTHON:-python}")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pip() { "$python" -m pip --quiet "$@"; }

pip install ptlflow==0.4.2 ninja setuptools wheel
pip download --no-deps --no-build-isolation --dest "$work" spatial-correlation-sampler==0.5.0
tar -xf "$work"/*.tar.gz -C "$work" --strip-components=1

# The sampler does not build as it comes. It names a C++ standard that is too old for newer
# torches, which would choose the right one, and it takes a GPU and CUDA's headers for granted.
sed -i "s/'-std=c++17', //" "$work/setup.py"
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  sed -i 's/^CPU_ONLY = False/CPU_ONLY = True/' "$work/setup.py"
  sed -i '/include <c10\/cuda/d' "$work"/Correlation_Module/*.cpp
fi
pip install --no-deps --no-build-isolation "$work"
