"""Markers for single values of a parametrized test."""

from collections.abc import Iterable

import pytest


def mark_slow(values: Iterable[object], *slow_values: object) -> list[object]:
    """Return `values` for `parametrize`, with the `slow` marker on those in `slow_values`."""
    return [pytest.param(value, marks=pytest.mark.slow) if value in slow_values else value for value in values]
