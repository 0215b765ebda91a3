"""Draw example studies for the docs: `python -m scripts.figures power horizon`."""

import io
import sys
from pathlib import Path

from PIL import Image

import sdebf_jax as sb

FIGURES = Path(__file__).parents[1] / "docs" / "figures"

if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(result := sb.read_study(name).run())
        result.plot().savefig(picture := io.BytesIO(), format="png", dpi=100)
        small = Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
        small.save(FIGURES / f"{name}.png", optimize=True)
