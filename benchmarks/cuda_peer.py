"""The streamed job as a hand-written CUDA kernel, run through CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.simulation_peers import shared_statistics

THREADS, PATHS = 256, 8  # in a block, and for each thread

# Philox-4x32-10 gives four float32 normals a call. A warp adds its moments once for each step.
SOURCE = r"""
__device__ void normals(unsigned a, unsigned b, unsigned c, float* out) {
    unsigned word[4] = {a, b, c, 0}, key[2] = {1, 2};
    for (int round = 0; round < 10; ++round) {
        const unsigned long long p = 0xD2511F53ull * word[0], q = 0xCD9E8D57ull * word[2];
        word[0] = (q >> 32) ^ word[1] ^ key[0]; word[1] = q;
        word[2] = (p >> 32) ^ word[3] ^ key[1]; word[3] = p;
        key[0] += 0x9E3779B9u; key[1] += 0xBB67AE85u;
    }
    for (int k = 0; k < 4; k += 2) {
        const float radius = sqrtf(-2 * logf((word[k] + 0.5f) / 4294967296.0f));
        __sincosf((int) word[k + 1] * 1.4629181e-9f, &out[k], &out[k + 1]);  // pi / 2^31
        out[k] *= radius; out[k + 1] *= radius;
    }
}

extern "C" __global__ void stream(
    long long n, int steps, const double* phi, double b0, double b1, double* moments, double* truth
) {
    const long long thread = blockIdx.x * (long long) blockDim.x + threadIdx.x;
    const double dt = 1.0 / steps, root = sqrt(dt);
    double x[PATHS] = {}, total = 0;
    for (int t = 0; t < steps; ++t) {
        double sums[4] = {};
        #pragma unroll
        for (int j = 0; j < PATHS; j += 4) {
            float normal[4];
            normals(thread, t, j, normal);
            #pragma unroll
            for (int k = 0; k < 4; ++k) {
                if (thread * PATHS + j + k >= n) continue;
                const double now = x[j + k], drift = phi[t] * (b0 + b1 * now);
                const double dx = drift * dt + root * normal[k];
                sums[0] += dx; sums[1] += now * dx; sums[2] += now; sums[3] += now * now;
                total += drift * (dx - drift * dt / 2);
                x[j + k] = now + dx;
            }
        }
        #pragma unroll
        for (int m = 0; m < 4; ++m) {
            for (int lane = 16; lane; lane /= 2) sums[m] += __shfl_down_sync(~0u, sums[m], lane);
            if (threadIdx.x % 32 == 0) atomicAdd(&moments[4 * t + m], sums[m]);
        }
    }
    atomicAdd(truth, total);
}
"""


def cupy_shared(n: int, g: np.ndarray, xi: np.ndarray, beta: np.ndarray) -> Callable[[], Any]:
    """What `simulation_peers.numba_shared` computes."""
    import cupy

    kernel = cupy.RawKernel(SOURCE, "stream", options=(f"-DPATHS={PATHS}",))
    steps, phi = g.shape[1], cupy.asarray(xi @ g)

    def run() -> Any:
        moments, truth = cupy.zeros((steps, 4)), cupy.zeros(1)
        arguments = (np.int64(n), np.int32(steps), phi, *beta, moments, truth)
        kernel((-(-n // (THREADS * PATHS)),), (THREADS,), arguments)
        return shared_statistics(n, g, moments.get(), truth.get()[0])

    return run
