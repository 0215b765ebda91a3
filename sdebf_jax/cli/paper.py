"""`sdebf paper`."""

from typing import Annotated

from sdebf_jax.cli.model_options import Seed, flag
from sdebf_jax.cli.output import JsonFlag, emit

REPLICATES = "Draws of the whole design, to count how often its conclusions hold. Default: 1."


def paper(
    seed: Seed = 0,
    replicates: Annotated[int, flag(REPLICATES, "R")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Run the paper's simulation study, beside its published tables."""
    from sdebf_jax.studies import paper as study

    emit(study.paper(seed, replicates), as_json)
