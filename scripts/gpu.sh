#!/usr/bin/env bash
# Run the tests and the benchmarks that concern a GPU. It installs nothing, and its time limits add
# up to under ten minutes.
#
# It needs jax with CUDA, numpy, scipy, pandas, pyarrow, matplotlib, optax, blackjax, rich, filelock,
# jinja2, pytest and hypothesis. CuPy, Numba and diffrax join as peers if they are present.
#
#   scripts/gpu.sh [FOLDER]    logs go to FOLDER (default: gpu-results)
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-gpu-results}
python=${PYTHON:-python3}
mkdir -p "$out"
export XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONPATH=$PWD PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
timeout 25 "$python" -c "import jax; print(jax.devices('gpu')[0].device_kind)" || exit 2
status=0

# Compiling is most of the tests' time, so they run side by side. Even the smallest use the GPU.
check() {
  JAX_DEFAULT_DEVICE=gpu timeout 240 "$python" -m pytest -q -p no:cacheprovider "${@:2}" \
    >"$out/test-$1.log" 2>&1 &
}
check fused tests/simulation/test_fused.py -m "" -k "those_of or half or several"
check fall-back tests/simulation/test_fused.py -m "" -k "faulty or plain_kernel"
SDEBF_NO_FUSED=1 check plain tests/simulation/test_stream.py -m "" -k "kept_paths or exploded"
check paths tests/simulation/test_{noise,simulate}.py
check sweep tests/studies/test_sweep.py -m "" -k "new_grid or exploded"
check evidence tests/evidence/test_{quadrature,reference}.py
for job in $(jobs -p); do wait "$job" || status=1; done
tail -n 1 "$out"/test-*.log

measure() {
  timeout "$1" "$python" -m benchmarks "${@:2}" 2>&1 | tee -a "$out/benchmarks.log" || status=1
}
: >"$out/benchmarks.log"
measure 110 stream-shared stream-own --device gpu --size 100
SDEBF_NO_FUSED=1 measure 80 stream-shared stream-own --device gpu --size 20
measure 90 sweep-wide --size 500
measure 40 keep-paths
exit $status
