"""The same sums from one device, four devices and two processes."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth, Uniform
from sdebf_jax.runtime import concurrently
from sdebf_jax.studies import devices, recording
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.stream import pilot, segments, total


def study():
    design = Design(6, x0=Uniform(-1, 1), covariates={"z": CovariateSDE()})
    truth = Truth("linear", [0.5, -1], {"z": 0.5})
    states, centre, scale = pilot(design, truth, seed=1)
    placed, spans = [drifts.linear().place(states)], segments(range(3), [7, 100, 1501])
    sums = total(design, truth, placed, spans, seed=1, centre=centre, scale=scale, chunk=200)
    bare = total(Design(6), Truth("linear", [0.5, -1]), placed, spans, seed=1, chunk=200)
    return np.concatenate([np.ravel(values) for values in jax.tree.leaves((sums, bare))])


@pytest.mark.parametrize(("processes", "each"), [(1, 4), (2, 2)])
def test_agrees_with_one_device(tmp_path, processes, each):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(each)}
    files = [tmp_path / f"{rank}.npz" for rank in range(processes)]
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, file, address, str(processes), str(rank)], env=settings
        )
        for rank, file in enumerate(files)
    ]
    try:
        expected = study()
        assert [worker.wait(timeout=240) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    on_cpu = jax.default_backend() == "cpu"  # elsewhere, float32 noise rounds differently
    tolerance = 1e-10 if on_cpu else 1e-4
    for file in files:
        with np.load(file) as found:
            assert found["devices"] == processes * each
            np.testing.assert_allclose(found["sums"], expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def launcher(monkeypatch):
    """Stands in for JAX's search for a cluster and for its coordinator, so neither runs."""
    from jax._src.clusters import ClusterEnv

    for name in ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    before = jax.config.jax_enable_preemption_service
    with (
        mock.patch.object(jax.distributed, "initialize", autospec=True),
        mock.patch.object(ClusterEnv, "auto_detect_unset_distributed_params", autospec=True) as ask,
    ):
        yield ask
    jax.config.update("jax_enable_preemption_service", before)


def test_under_a_launcher_the_coordinator_binds_its_own_address(launcher):
    launcher.return_value = ("127.0.0.1:7001", 2, 0, [0])
    devices.start_processes()
    jax.distributed.initialize.assert_called_once_with(
        "127.0.0.1:7001", coordinator_bind_address="127.0.0.1:7001"
    )
    assert not jax.config.jax_enable_preemption_service  # which would catch SIGTERM


def test_cluster_without_a_launcher_names_the_other_flags(launcher):
    launcher.return_value = (None, None, None, None)
    with pytest.raises(ValueError, match="--coordinator"):
        devices.start_processes()


def test_worker_threads_keep_the_callers_default_device(monkeypatch):
    seen = []

    def corner(*arguments, original=recording._corner):
        seen.append(jax.default_device.value)
        return original(*arguments)

    monkeypatch.setattr(recording, "_corner", corner)
    with jax.default_device(device := jax.devices()[-1]):
        list(concurrently(lambda _: seen.append(jax.default_device.value), range(4)))
        simulate(Design(6), Truth("linear", [0.5, -1]), 3, seed=1)
    assert len(seen) > 4 and set(seen) == {device}


@pytest.mark.parametrize(
    "given", [("127.0.0.1:1", None, None), ("127.0.0.1:1", 2, 2), (None, 2, 0)]
)
def test_an_incomplete_group_is_refused(given, launcher):
    with pytest.raises(ValueError, match="coordinator's address"):
        devices.start_processes(*given)


def test_an_accelerator_gets_wide_blocks_within_its_memory():
    class Card:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": 2**34}

    room = devices.capacity(Card())
    assert room.lanes >= 10**6 and room.memory <= 2**32


if __name__ == "__main__":
    file, address, processes, rank = sys.argv[1:]
    if int(processes) > 1:
        devices.start_processes(address, int(processes), int(rank))
    with jax.default_device(last := jax.local_devices()[-1]):
        assert devices.local_devices() == [last]
        assert set(concurrently(lambda _: jax.numpy.ones(1).device.id, range(4))) == {last.id}
    np.savez(file, sums=study(), devices=jax.device_count())
