import atexit
import os
import shutil
import tempfile

import hypothesis
import jax

os.environ["SDEBF_NO_CACHE"] = "1"
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Compiling is most of a run, so its workers and subprocesses share what they compile."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.mkdtemp(prefix="sdebf-tests-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        settings = {"compilation_cache_dir": folder, "persistent_cache_min_compile_time_secs": 0.1}
        for name, value in settings.items():
            os.environ[f"JAX_{name.upper()}"] = str(value)
            jax.config.update(f"jax_{name}", value)
    if getattr(config.option, "dist", None) == "load":  # neighbours share shapes and fixtures
        config.option.dist = "worksteal"
