"""What each table holds."""

from collections.abc import Callable
from functools import partial

from . import forms
from .selection import Cases, Store

Table = Callable[[Store], str]

SERVING = "sweep_decode sweep_speculative sweep_prefill sweep_mixed"
LATENT_DECODING = Cases("sweep_latent", r"latent, .* over \d+$")
TOP_K = Cases("sweep_latent", r", top \d")


def ratios(rows: dict[str, Cases], *, brief: bool = False) -> Table:
    return partial(forms.ratios, rows=rows.items(), brief=brief)


def both_passes(title: str, suite: str, peers: str = "", backend: str = "") -> dict[str, Cases]:
    return {
        f"{title}, forward": Cases(suite, peers=peers, backend=backend),
        f"{title}, backward": Cases(f"{suite}_backward", peers=peers, backend=backend),
    }


def rested_and_sustained(store: Store) -> str:
    rows = []
    for suite, matching in (("forward", "_s8192_"), ("backward", "_s8192_"), ("decode", "")):
        if loaded := store.select(sustained := Cases(suite, matching, sustained=True)):
            title = f"`{suite}`{' at 8k' * bool(matching)}"
            rested = Cases(suite, matching, device=loaded[0].run.device.name)
            rows += [(f"{title}, rested", rested), (f"{title}, sustained", sustained)]
    return forms.ratios(store, rows)


HEADLINE = {
    "`sm90`, forward": Cases("forward"),
    "`sm90`, backward": Cases("backward"),
    "`sm90`, decoding": Cases("decode"),
    "`sm90`, random training problems, forward": Cases("sweep_forward"),
    "`sm90`, random training problems, backward": Cases("sweep_backward"),
    "`sm90`, random serving steps": Cases(SERVING),
    "`sm90`, block masks, both passes": Cases("sweep_masks"),
    "`sm90`, latent decoding": LATENT_DECODING,
    "`sm90`, top-k": TOP_K,
    "`sm90`, head size 512, backward": Cases("wide_backward"),
    "`sm90`, eager steps of whole models": Cases("sweep_models"),
    **both_passes("`sm80`", "older", "flash", "sm80"),
    **both_passes("`sm75`", "older", "efficient", "sm75"),
    **both_passes("`kokkos`, fp16", "older", "flash", "kokkos"),
    **both_passes("`kokkos`, fp32", "fp32"),
    **both_passes("`kokkos`, CPU", "cpu"),
}

TABLES: dict[str, Table] = {
    "headline": ratios(HEADLINE, brief=True),
    "suites": ratios(
        {
            **{f"`{x}`": Cases(x) for x in ("forward", "backward", "models", "short", "options")},
            "`deterministic_backward`": Cases("deterministic_backward", peers="nondeterministic"),
            **both_passes("`packed`", "packed"),
            **both_passes("`uneven`", "uneven"),
        }
    ),
    "forward": partial(forms.by_length, cases=Cases("forward")),
    "backward": partial(forms.by_length, cases=Cases("backward")),
    "sustained": rested_and_sustained,
    "older": ratios(
        both_passes("`sm80`", "older", "flash", "sm80")
        | both_passes("`sm75`", "older", "efficient", "sm75")
    ),
    "training": ratios({"Forward": Cases("sweep_forward"), "Backward": Cases("sweep_backward")}),
    "options": partial(forms.times, cases=Cases("sweep_options")),
    "spreads": ratios(
        {
            f"Standard deviation {spread}": Cases("sweep_spreads", pattern)
            for spread, pattern in ((1, "(full|causal)$"), (5, "spread 5"), (10, "spread 10"))
        }
    ),
    "trained_error": partial(forms.errors, cases=Cases("trained_error")),
    "masks": ratios(
        {
            f"{name.title()}, D = {size}": Cases("sweep_masks", f"/{size}, .*{name}")
            for name in ("forward", "backward")
            for size in (64, 128)
        }
    ),
    "mask_costs": partial(forms.times, cases=Cases("mask_costs", "^(?!.* of the tiles)")),
    "skipped_tiles": partial(forms.times, cases=Cases("mask_costs", " of the tiles")),
    "common": ratios(
        both_passes("fp16", "older", "flash", "kokkos")
        | both_passes("fp32", "fp32")
        | both_passes("Head size 512", "wide", backend="kokkos")
    ),
    "fp32_error": partial(forms.errors, cases=Cases("fp32_error")),
    "latent": ratios(
        {"Latent decoding": LATENT_DECODING, "Top-k": TOP_K} | both_passes("Head size 512", "wide")
    ),
    "wide_decoding": partial(forms.times, cases=Cases("sweep_latent", "KV heads of 512")),
    "models": ratios(
        {
            "Training, one packed row": Cases("sweep_models", "training.* packed$"),
            "Other training": Cases("sweep_models", "training(?!.* packed$)"),
            "Prefill": Cases("sweep_models", "prefill"),
            "Generation": Cases("sweep_models", "generation"),
        }
    ),
    "decode": partial(forms.times, cases=Cases("decode")),
    "serving_suites": ratios(
        {
            "`decode_tokens`: four or eight queries": Cases("decode_tokens"),
            "`decode_paged`: scattered pages": Cases("decode_paged"),
            "`decode_uneven`: uneven lengths, paged": Cases("decode_uneven"),
            "`decode_invariant`: `batch_invariant`": Cases("decode_invariant"),
            "`decode_fp8`: an fp8 cache": Cases("decode_fp8"),
            "`paged`: prefill": Cases("paged"),
            "`mixed`: prefill beside decoding": Cases("mixed"),
        }
    ),
    "serving": ratios(
        {
            "Decoding": Cases("sweep_decode"),
            "2 to 16 draft tokens": Cases("sweep_speculative"),
            "Chunks of prefill": Cases("sweep_prefill"),
            "Mixed": Cases("sweep_mixed"),
        }
    ),
    "edges": partial(forms.times, cases=Cases("sweep_edges")),
    "fp8": ratios({f"D = {size}": Cases("fp8", f"_d{size}/") for size in (64, 128, 256)}),
    "cpu": partial(forms.processors, most=4),
    "cpu_off_grid": ratios(both_passes("fp32", "cpu_off_grid")),
    "long_context": partial(forms.times, cases=Cases("long_context")),
    "overhead": partial(forms.times, cases=Cases("overhead")),
    "ladder": forms.ladder,
}
