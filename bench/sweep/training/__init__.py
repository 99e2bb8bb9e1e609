"""Forward and backward passes of training."""

from .contenders import absent_peers, contenders
from .fixed import OPTIONS, SPREADS
from .problems import draw

__all__ = ["OPTIONS", "SPREADS", "absent_peers", "contenders", "draw"]
