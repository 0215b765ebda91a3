"""Warnings that travel with a result."""

from typing import NamedTuple


class Notice(NamedTuple):
    """Something that the user should know before relying on a result."""

    code: str  # stable, for scripts
    message: str  # the finding and the remedy
