"""The same sums from one device, four devices and two processes."""

import os
import socket
import subprocess
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest

from sdebf_jax import runtime
from sdebf_jax.kernels.spans import Kernel, StreamTask, reduce_spans
from sdebf_jax.model import drifts
from sdebf_jax.model.design import CovariateSDE, Design, Truth, Uniform
from sdebf_jax.runtime import concurrently, float64
from sdebf_jax.studies import devices, planning, recording
from sdebf_jax.studies.devices import start_processes
from sdebf_jax.studies.processes import gather
from sdebf_jax.studies.simulate import simulate
from sdebf_jax.studies.stream import pilot, segments, total
from sdebf_jax.studies.system import build_system


def study():
    design = Design(6, x0=Uniform(-1, 1), covariates={"z": CovariateSDE()})
    truth = Truth("linear", [0.5, -1], {"z": 0.5})
    states, centre, scale = pilot(design, truth, seed=1)
    placed, spans = [drifts.linear().place(states)], segments(range(3), [7, 100, 1501])
    sums = total(design, truth, placed, spans, seed=1, centre=centre, scale=scale, chunk=200)
    bare = total(Design(6), Truth("linear", [0.5, -1]), placed, spans, seed=1, chunk=200)
    return np.concatenate([np.ravel(values) for values in jax.tree.leaves((sums, bare))])


@pytest.mark.slow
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
def launcher():
    """An empty environment, and a stand-in for JAX's coordinator, so that nothing listens."""
    before = jax.config.jax_enable_preemption_service
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.object(socket, "gethostname", return_value="localhost"),
        mock.patch.object(jax.distributed, "initialize", autospec=True) as initialize,
    ):
        yield initialize
    jax.config.update("jax_enable_preemption_service", before)


@pytest.mark.parametrize(
    ("environment", "address"),
    [
        ({"JAX_COORDINATOR_PORT": "7001"}, "localhost:7001"),
        ({"JAX_COORDINATOR_PORT": "7001", "SLURMD_NODENAME": "127.0.0.1"}, "127.0.0.1:7001"),
        (
            {
                "JAX_COORDINATOR_PORT": "7",
                "OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1,127.0.0.2:9",
            },
            "127.0.0.1:7",
        ),
        ({"JAX_COORDINATOR_ADDRESS": "127.0.0.1:7002", "SLURM_JOB_ID": "5"}, "127.0.0.1:7002"),
        (
            {"JAX_COORDINATOR_ADDRESS": "localhost:1", "JAX_COORDINATOR_BIND_ADDRESS": "[::1]:1"},
            "[::1]:1",
        ),
    ],
)
def test_under_a_launcher_the_coordinator_binds_its_own_address(launcher, environment, address):
    os.environ.update(environment)
    start_processes()
    launcher.assert_called_once_with(coordinator_bind_address=address)
    assert not jax.config.jax_enable_preemption_service  # which would catch SIGTERM


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "OMPI_MCA_orte_hnp_uri"])
def test_the_processes_of_one_job_agree_on_a_port(launcher, variable):
    def port(job):
        with mock.patch.dict(os.environ, {variable: job}):
            start_processes()
            dialled = os.environ["JAX_COORDINATOR_PORT"]
        launcher.assert_called_with(coordinator_bind_address=f"localhost:{dialled}")
        return int(dialled)

    assert 1024 < port("41") == port("41") != port("42") < 65536


def test_cluster_without_a_launcher_names_the_other_flags(launcher):
    with pytest.raises(ValueError, match="--coordinator"):
        start_processes()
    launcher.assert_not_called()


def test_a_failure_of_the_transport_is_told_from_bad_input(monkeypatch):
    from jax.experimental import multihost_utils

    monkeypatch.setattr(multihost_utils, "process_allgather", mock.Mock(side_effect=ValueError))
    with pytest.raises(ConnectionError):
        gather(np.ones(1))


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
        start_processes(*given)


@float64()
def test_an_accelerator_gets_wide_blocks_within_its_memory(monkeypatch):
    """By the compiler's own count of the bytes that the planned call needs."""
    limit = 2**30  # too little for the widest block
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit})
    monkeypatch.setattr(runtime, "platform", lambda: "gpu")
    monkeypatch.setattr(runtime, "local_devices", lambda: [card])
    system = build_system(Design(4, covariates={"z": CovariateSDE()}), Truth("zero"), seed=0)
    placed = [drifts.get(name).place(np.linspace(-1, 1, 9)) for name in ("linear", "tanh(b0*x)")]
    spans, room = segments([0], [10**8]), devices.capacity()
    plan = planning.plan(system, placed, spans, room, None, None, Kernel.PLAIN)

    reducers = tuple(drift.reducer for drift in placed)
    task = StreamTask(system, reducers, np.zeros(1), np.ones(1), np.False_, None)
    call = jax.jit(lambda *arrays: reduce_spans(*arrays, plan.members, plan.groups, Kernel.PLAIN))
    used = call.lower(task, planning.idle_share(plan).spans).compile().memory_analysis()
    held = runtime.calls_in_flight() * (used.temp_size_in_bytes + used.output_size_in_bytes)
    assert limit / 20 < held < limit


if __name__ == "__main__":
    file, address, processes, rank = sys.argv[1:]
    if int(processes) > 1:
        start_processes(address, int(processes), int(rank))
    with jax.default_device(last := jax.local_devices()[-1]):
        assert runtime.local_devices() == [last]
        assert set(concurrently(lambda _: jax.numpy.ones(1).device.id, range(4))) == {last.id}
    np.savez(file, sums=study(), devices=jax.device_count())
