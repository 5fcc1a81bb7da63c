"""Helpers that the tests share."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def error(actual, expected):
    """Relative L2 distance. Unlike cosine similarity, it sees a wrong overall scale."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()
