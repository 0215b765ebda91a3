"""The streamed job as hand-written CUDA kernels, run through CuPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.simulation_peers import own_statistics, shared_statistics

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

// A thread takes its paths in turn, and keeps all their sums in registers. One call of `normals`
// moves the state and its three covariates.
extern "C" __global__ void stream_own(
    long long n, int steps, const double* __restrict__ xi, double b0, double b1, double* totals
) {
    const long long thread = blockIdx.x * (long long) blockDim.x + threadIdx.x;
    const double dt = 1.0 / steps, root = sqrt(dt);
    double sums[39] = {};  // (2, 4) of u, (3, 10) of V / dt, and the truth's
    for (int path = 0; path < PATHS && thread * PATHS + path < n; ++path) {
        double x = 0, a = 0, b = 0, c = 0;
        for (int t = 0; t < steps; ++t) {
            float normal[4];
            normals(thread, t, path, normal);
            const double drift = (xi[0] + xi[1] * a + xi[2] * b + xi[3] * c) * (b0 + b1 * x);
            const double dx = drift * dt + root * normal[0];
            const double g[10] = {1, a, b, c, a * a, a * b, a * c, b * b, b * c, c * c};
            #pragma unroll
            for (int j = 0; j < 4; ++j) { sums[j] += g[j] * dx; sums[4 + j] += g[j] * (x * dx); }
            #pragma unroll
            for (int j = 0; j < 10; ++j) {
                sums[8 + j] += g[j]; sums[18 + j] += g[j] * x; sums[28 + j] += g[j] * (x * x);
            }
            sums[38] += drift * (dx - drift * (dt / 2));
            x += dx;
            a += root * normal[1] - a * dt;
            b += root * normal[2] - b * dt;
            c += root * normal[3] - c * dt;
        }
    }
    #pragma unroll
    for (int m = 0; m < 39; ++m) {
        for (int lane = 16; lane; lane /= 2) sums[m] += __shfl_down_sync(~0u, sums[m], lane);
        if (threadIdx.x % 32 == 0) atomicAdd(&totals[m], sums[m]);
    }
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


def cupy_own(n: int, steps: int, xi: np.ndarray, beta: np.ndarray) -> Callable[[], Any]:
    """What `simulation_peers.numba_own` computes."""
    import cupy

    kernel = cupy.RawKernel(SOURCE, "stream_own", options=(f"-DPATHS={PATHS}",))

    def run() -> Any:
        totals = cupy.zeros(39)
        arguments = (np.int64(n), np.int32(steps), cupy.asarray(xi), *beta, totals)
        kernel((-(-n // (THREADS * PATHS)),), (THREADS,), arguments)
        first, second, (truth,) = np.split(totals.get(), [8, 38])
        return own_statistics(first.reshape(2, 4), second.reshape(3, 10) / steps, truth)

    return run
