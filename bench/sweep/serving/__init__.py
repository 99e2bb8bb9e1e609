"""Steps of an inference engine."""

from .contenders import absent_peers, contenders
from .fixed import EDGES, RAMP
from .problems import draw

__all__ = ["EDGES", "RAMP", "absent_peers", "contenders", "draw"]
