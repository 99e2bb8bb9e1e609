"""Pickles written by version 0.1, such as a saved model that holds `sdpa`, name this module."""

from ._pytorch.sdpa import sdpa

__all__ = ["sdpa"]
