"""For the tests of calls that a drop-in hands over to PyTorch."""

import contextlib
import re
import warnings

from tilewise._pytorch import fallback

PREFIX = "Tilewise passes this attention call to PyTorch"


@contextlib.contextmanager
def warns_once(reason):
    """The block gives exactly one of Tilewise's warnings, which matches `reason`. PyTorch's own
    warnings are ignored."""
    fallback._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [w for w in caught if str(w.message).startswith(PREFIX)]
    assert [w.category for w in ours] == [RuntimeWarning], [str(w.message) for w in ours]
    assert re.search(reason, str(ours[0].message), re.DOTALL), str(ours[0].message)


@contextlib.contextmanager
def never_hands_over():
    """The block gives none of Tilewise's warnings. PyTorch's own are ignored."""
    fallback._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", PREFIX)
        yield
