#!/usr/bin/env bash
# Runs the CUDA tests that reach every kernel under compute-sanitizer. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

export MATCHOPS_REQUIRE_CUDA=1
for tool in ${TOOLS:-memcheck racecheck}; do
  # Without torch's caching allocator each tensor is an allocation of its own, with its own bounds.
  allocator=()
  [[ $tool == racecheck ]] || allocator=(PYTORCH_NO_CUDA_MEMORY_CACHING=1)
  env "${allocator[@]}" compute-sanitizer --tool "$tool" --kernel-name kns=matchops --error-exitcode 1 \
    "${PYTHON:-python}" -m pytest -q -m "cuda and not tracing and not large" \
    -k "test_strategy or matches_reference or random_cases or layouts or non_finite" "$@"
done
