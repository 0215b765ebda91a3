#!/usr/bin/env bash
# Run the tests and the benchmarks on a GPU, in under ten minutes, without installing anything.
#
# It needs jax, optax, numpy, scipy, pandas, pyarrow, matplotlib, typer, rich, blackjax, pydantic,
# filelock, jinja2, pytest and hypothesis. diffrax and CuPy join as peers if they are present. It also runs on a CPU.
#
#   scripts/gpu.sh [FOLDER]    logs go to FOLDER (default: gpu-results)
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-gpu-results}
python=${PYTHON:-python3}
mkdir -p "$out"
export XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONPATH=$PWD
status=0

# Compiling is most of the tests' time, so the folders run side by side.
for part in simulation kernels evidence selection fitting model; do
  timeout 300 "$python" -m pytest -q -p no:cacheprovider "tests/$part" >"$out/$part.log" 2>&1 &
done
for job in $(jobs -p); do wait "$job" || status=1; done
tail -n 1 "$out"/{simulation,kernels,evidence,selection,fitting,model}.log

size=$("$python" -c "import jax; print(1 if jax.default_backend() == 'cpu' else 20)")
{
  timeout 150 "$python" -m benchmarks stream-shared stream-own keep-paths --size "$size" || status=1
  timeout 130 "$python" -m benchmarks prior-draws mle subsets || status=1
} > >(tee "$out/benchmarks.log") 2>&1
exit $status
