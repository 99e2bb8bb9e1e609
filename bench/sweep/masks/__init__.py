"""Both passes under block masks, beside compiled FlexAttention."""

from .contenders import absent_peers, contenders
from .problems import PROBLEMS

__all__ = ["PROBLEMS", "absent_peers", "contenders"]
