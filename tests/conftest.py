import os

import hypothesis
import jax

os.environ["SDEBF_NO_CACHE"] = "1"
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
