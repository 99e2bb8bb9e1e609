"""Forward and backward passes of training."""

from .contenders import absent_peers, contenders
from .problems import draw

__all__ = ["absent_peers", "contenders", "draw"]
