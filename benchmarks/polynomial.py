"""From a panel's arrays to a chosen polynomial drift, beside StochasticForceInference."""

from collections.abc import Callable

import numpy as np

import sdebf_jax as sb
from benchmarks.harness import Contest, Peer, Scale, job

STEPS = 500
HORIZON = 5.0
DEGREE = 5
BETA = (0.3, 1.0, -0.4, -1.0)


def force_inference_powers(states: np.ndarray, dt: float, degree: int) -> set[int]:
    """The powers of x, up to `degree`, that StochasticForceInference keeps.

    It runs in float32 with its estimators for clean data, its fastest settings.
    """
    from SFI import OverdampedLangevinInference, TrajectoryCollection
    from SFI.bases import monomials_up_to

    inference = OverdampedLangevinInference(
        TrajectoryCollection.from_arrays(X=states.T[:, :, None], dt=dt)
    )
    inference.compute_diffusion_constant(method="MSD")
    inference.infer_force_linear(monomials_up_to(degree, dim=1, rank="vector"), preset="KM")
    inference.sparsify_force(criterion="PASTIS")
    return set(np.asarray(inference.force_support).tolist())


@job("polynomial")
def chosen_polynomial(scale: Scale) -> Contest:
    n = scale(20_000, quick=200)
    design = sb.Design(steps=STEPS, horizon=HORIZON, x0=sb.Uniform(-1.5, 1.5))
    states = sb.simulate(design, sb.Truth("poly:3", BETA), n, seed=0).state.reshape(n, -1)
    time = np.linspace(0, HORIZON, STEPS + 1)

    def ours() -> int:
        ranking = sb.select(
            sb.Panel.from_arrays(time, states), drifts=f"poly:0-{DEGREE}", plain=True
        )
        return ranking.best.drift.size - 1

    def prepare() -> Callable[[], int]:
        import SFI  # noqa: F401

        return lambda: max(force_inference_powers(states, HORIZON / STEPS, DEGREE), default=-1)

    peer = Peer(prepare, lambda mine, theirs: mine == theirs == len(BETA) - 1, target=10, repeats=2)
    description = f"{n * STEPS:,} increments, sigma estimated, degrees 0 to {DEGREE} compared"
    return Contest(
        description, ours, {"StochasticForceInference": peer}, 3, n * STEPS, "increments"
    )
