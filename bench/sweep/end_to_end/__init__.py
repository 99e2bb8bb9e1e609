"""Whole steps of Transformers' models, beside attn_implementation="sdpa"."""

from .contenders import absent_peers, contenders
from .steps import STEPS

__all__ = ["STEPS", "absent_peers", "contenders"]
