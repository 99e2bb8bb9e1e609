"""Steps at which serving kernels tend to fall off a cliff."""

from ..models import Model
from .problems import Step

LLAMA = Model("Llama-3-8B", 32, 8, 128, 128)


def _even(batch: int, queries: int, keys: int, model: Model = LLAMA, **options: int) -> Step:
    return Step(model, (queries,) * batch, (keys,) * batch, **options)  # type: ignore[arg-type]


EDGES = (
    _even(16, 8, 8192),
    _even(16, 9, 8192),
    _even(1, 9, 65536),
    _even(1, 16, 65536, Model("Llama-3-70B", 8, 1, 128, 128)),
    _even(1, 128, 65536),
    Step(LLAMA, (1,) * 63 + (16,), (2048,) * 63 + (65536,)),
    _even(1, 2048, 16384),
    _even(1, 2048, 16384, fp8_cache=True),
    _even(1, 2048, 16384, Model("gpt-oss", 64, 8, 64, 64), fp8_cache=True),
    _even(1, 2048, 16384, page_size=1),
    _even(64, 1, 8192, Model("Falcon-7B", 71, 1, 64, 64)),
    _even(64, 1, 4096, Model("MiMo-V2-Flash", 64, 4, 192, 128)),
    _even(64, 1, 16384, shared_pages=True),
    _even(1, 300, 300),
)

# Each number of queries that fills a tile of 16 or 64 GQA-packed rows, and one more.
_FULL = 1, 2, 4, 8, *range(16, 512, 16)
RAMP = tuple(_even(1, n, 65536) for n in sorted({*_FULL, *(n + 1 for n in _FULL), 512}))
