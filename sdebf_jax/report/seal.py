"""A report ends in its own checksum, which tells it from an edited one and from other pages."""

import hashlib
from pathlib import Path

from sdebf_jax.output_files import check_destination

# How a report of version 0.1.0 ends. It has no checksum, and no later report has this line.
_UNSEALED = b'<p class="aside">sdebf_jax 0.1.0</p>\n</section>\n</body>\n</html>'


def sealed(page: bytes) -> bytes:
    return page + f"\n<!-- sha256 {hashlib.sha256(page).hexdigest()} -->\n".encode()


def check_page(path: Path, force: bool) -> None:
    """Refuse a place where a report cannot be written, or where it would replace other work."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is a web page, so its name must end in .html, unlike {path}.")
    check_destination(path, _is_report, force)


def _is_report(path: Path) -> bool:
    content = path.read_bytes()
    page = content.rpartition(b"\n<!-- sha256 ")[0]
    return content == sealed(page) or content.endswith(_UNSEALED)
