"""Holds tiny random versions of Transformers' architectures to eager attention, in fp32 on the CPU.

Prints a line for each architecture, and exits with 1 if one differs from eager attention, fails
where eager attention runs, or never calls Tilewise without saying so.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import inspect
import random
import sys
import warnings
from unittest import mock

import huggingface_hub
import numpy as np
import tiny_models
import torch
import transformers
from transformers import masking_utils

import tilewise
import tilewise.transformers
from tilewise._native import call
from tilewise.transformers import _handover, _layer

TOLERANCE = 2e-4  # Of the Euclidean norm. Rounding gives about 1e-6, and a wrong mask about 1e-1.
DOCUMENT_STARTS = (0, 3), (0, 1, -4)  # In each row. Negative ones count from its end.

# Each changes the options of every call that the adapter makes.
FAULTS = {
    "scale": lambda given: given | {"scale": 1.02 * given.get("scale", 8**-0.5)},
    "window": lambda given: {x: given[x] for x in given if not x.startswith("window_")},
    "padding": lambda given: {x: given[x] for x in given if not x.startswith("kv_")},
}


@dataclasses.dataclass
class Report:
    name: str
    passed: list[str] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    warned: list[str] = dataclasses.field(default_factory=list)
    multimodal: bool = False
    calls: int = 0
    has_boolean_masks: bool = False

    @property
    def verdict(self):
        if self.failed:
            return "FAILED"
        if self.refused:
            return "refused"
        if not self.passed:
            return "skipped"
        return "matches" if self.calls else "told"

    def __str__(self):
        lines = [f"{self.name}: {self.verdict} {', '.join(self.passed)}"]
        for kind in ("failed", "refused", "skipped"):
            checks = collections.defaultdict(list)
            for check, why in getattr(self, kind).items():
                checks[why].append(check)
            lines += [f"    {kind} {', '.join(names)}: {why}" for why, names in checks.items()]
        return "\n".join(lines + [f"    warned: {message}" for message in self.warned])


def one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def outputs(model, inputs):
    """Every floating-point output, without the rows of padding tokens."""
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002  Speech models draw from it in training.
    result = model(**inputs)
    values = result.values() if isinstance(result, dict) else result
    values = [x for x in values if torch.is_tensor(x) and x.is_floating_point()]
    if "attention_mask" in inputs:
        real = inputs["attention_mask"].bool()
        values = [x[real] if x.shape[:2] == real.shape else x for x in values]
    return torch.cat([x.flatten() for x in values]).nan_to_num(torch.nan, 0, 0)


def outputs_and_gradients(model, inputs):
    model.zero_grad()
    out = outputs(model, inputs)
    if not out.requires_grad:
        return {"outputs": out}
    out.backward(torch.arange(len(out)).sin())
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
    return {"outputs": out.detach(), "gradients": torch.cat([x.flatten() for x in gradients])}


def checkpointed(model, inputs, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None)  # Its name since 5.2x.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    try:
        return outputs_and_gradients(model.train(), inputs)
    finally:
        model.eval()


def generated(model, inputs, cache):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    result = model.generate(
        **inputs,
        max_new_tokens=3,
        min_new_tokens=3,
        do_sample=False,
        num_beams=1,
        decoder_start_token_id=1,
        cache_implementation=cache,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return {"logits": torch.stack(result.logits).nan_to_num(torch.nan, 0, 0)}


def padded(inputs, side):
    real = torch.ones_like(inputs["input_ids"])
    real[1, {"left": slice(3), "right": slice(-3, None), "holes": slice(1, 3)}[side]] = 0
    # CLIP and its kin pool at the highest token or at the end token, which must not be padding.
    tokens, (lowest, highest) = inputs["input_ids"].clone(), tiny_models.ORDINARY_TOKENS
    is_ordinary = (tokens >= lowest) & (tokens < highest)
    tokens[is_ordinary & (real == 0)] = lowest
    tokens[is_ordinary[:, -1], -1] = tiny_models.SPECIAL_TOKENS["eos_token_id"]
    return inputs | {"input_ids": tokens, "attention_mask": real}


def document_starts(tokens):
    opens = torch.zeros_like(tokens, dtype=torch.bool)
    for row, starts in zip(opens, DOCUMENT_STARTS, strict=True):
        row[list(starts)] = True
    return opens


def packed_by_positions(inputs):
    opens = document_starts(inputs["input_ids"])
    index = torch.arange(opens.shape[1])
    return inputs | {"position_ids": index - (index * opens).cummax(1).values, "use_cache": False}


def packed_by_boundaries(inputs):
    """As a flattening collator does, but without position_ids, so that nothing else can tell."""
    opens = document_starts(inputs["input_ids"]).flatten()
    starts = torch.cat([opens.nonzero()[:, 0], torch.tensor([len(opens)])]).int()
    longest = int(starts.diff().max())
    stated = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    return inputs | stated | {"max_length_q": longest, "max_length_k": longest}


def additive(visible):
    return torch.where(visible, 0, torch.finfo(torch.float32).min)


def eager_attention_with(change):
    """While it lasts, each layer's mask passes through `change`."""

    def get_interface(self, name, eager):
        return lambda layer, q, k, v, attention_mask=None, *others, **keywords: eager(
            layer, q, k, v, change(attention_mask), *others, **keywords
        )

    return mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)


def eager_attention_that_obeys_boolean_masks():
    """A few models pass one, which "sdpa" obeys, and which eager attention adds to its scores."""
    return eager_attention_with(lambda mask: additive(mask) if is_boolean(mask) else mask)


def is_boolean(mask):
    return torch.is_tensor(mask) and mask.dtype == torch.bool


@contextlib.contextmanager
def eager_attention_within_documents(tokens):
    """Eager attention ignores cu_seq_lens_q, so its masks over the text get the documents here."""
    documents = document_starts(tokens).cumsum(1)
    together = masking_utils.packed_sequence_mask_function(documents)
    made = []

    def mask(*, mask_function, **arguments):
        made.append(mask_function)
        if arguments["q_length"] == arguments["kv_length"] == tokens.shape[1]:
            mask_function = masking_utils.and_masks(mask_function, together)
            arguments["allow_is_bidirectional_skip"] = False
        return masking_utils.eager_mask(mask_function=mask_function, **arguments)

    def if_made_by_hand(mask):
        apart = additive(documents[:, None, :, None] == documents[:, None, None])
        is_of_text = mask is not None and mask.shape[-1] == tokens.shape[1]
        return mask.minimum(apart) if is_of_text and not made else mask

    with (
        mock.patch.dict(masking_utils.AttentionMaskInterface._global_mapping, eager=mask),
        eager_attention_with(if_made_by_hand),
    ):
        yield


def checks(model, inputs):
    """Each is a function of a model. Checkpointing comes last, since it stays switched on."""
    accepted = inspect.signature(model.forward).parameters
    found = {"plain": functools.partial(outputs_and_gradients, inputs=inputs)}
    hardest = prompt = inputs
    if "input_ids" in inputs and "attention_mask" in accepted:
        for side in ("right", "holes", "left"):
            hardest = prompt = padded(inputs, side)
            found[f"{side} padding"] = functools.partial(outputs_and_gradients, inputs=hardest)
    if "input_ids" in inputs and "position_ids" in accepted:
        hardest = packed_by_positions(inputs)
        found["position_ids"] = functools.partial(outputs_and_gradients, inputs=hardest)
    if "input_ids" in inputs:
        stated = packed_by_boundaries(inputs)
        found["cu_seq_lens"] = functools.partial(outputs_and_gradients, inputs=stated)
    if model.can_generate():
        found["generate"] = functools.partial(generated, inputs=prompt, cache=None)
        found["static cache"] = functools.partial(generated, inputs=prompt, cache="static")
    if model.supports_gradient_checkpointing:
        found["checkpointing"] = functools.partial(checkpointed, inputs=hardest, reentrant=False)
        found["reentrant"] = functools.partial(checkpointed, inputs=hardest, reentrant=True)
    return found


def difference(found, expected):
    for name, x in expected.items():
        if name not in found or found[name].shape != x.shape:
            return f"{name} have another shape"
        error = (found[name] - x).norm() / x.norm().clamp_min(1e-30)
        if not error <= TOLERANCE:
            return f"{name} differ by {error:.1e}"
    return None


@contextlib.contextmanager
def observed(report, fault):
    """Counts the calls that Tilewise computes. Yields the query lengths of the layers that were
    given cu_seq_lens_q."""
    lengths = set()

    def counted(framework, names, arrays, given, *others, run=call._run):
        report.calls += "d_out" not in names
        return run(framework, names, arrays, FAULTS[fault](given) if fault else given, *others)

    def attend(module, query, key, value, attention_mask, **keywords):
        report.has_boolean_masks |= is_boolean(attention_mask)
        if keywords.get("cu_seq_lens_q") is not None:
            lengths.add(query.shape[2])
        return _layer.attend(module, query, key, value, attention_mask, **keywords)

    with (
        mock.patch.object(call, "_run", counted),
        mock.patch.dict(transformers.AttentionInterface._global_mapping, tilewise=attend),
    ):
        yield lengths


def compare(report, fault, caught):
    try:
        config = tiny_models.config_of(report.name)
        tiny_models.expect_tiny(report.name, config)
        eager = tiny_models.build(report.name, config, "eager")
        if not any("Att" in type(x).__name__ for x in eager.modules()):
            raise ValueError("it has no attention")
        inputs = tiny_models.inputs_for(eager)
    except Exception as error:
        report.skipped["everything"] = one_line(error)
        return
    media = [name for name in inputs if name.startswith(("pixel_values", "input_f", "input_v"))]
    report.multimodal = bool(media) and any(name.endswith("input_ids") for name in inputs)
    if not media and any(hasattr(config, f"{x}_config") for x in ("vision", "audio")):
        report.skipped["images and sound"] = "it takes none of the forms of input that are tried"
    try:
        ours = tiny_models.build(report.name, config, "tilewise")
    except Exception as error:
        report.failed["construction"] = one_line(error)
        return

    for name, check in checks(eager, inputs).items():
        try:
            if (report.name, name) == ("wavlm", "reentrant"):
                raise ValueError("its backward pass never ends")
            expected = check(eager)
            if not all(x.isfinite().all() for x in expected.values()):
                raise ValueError("its results are not finite")
        except Exception as error:
            report.skipped[name] = f"with eager attention, {one_line(error)}"
            continue
        try:
            with observed(report, fault) as lengths:
                found = check(ours)
        except Exception as error:
            refused = isinstance(error, tilewise.Unsupported)
            (report.refused if refused else report.failed)[name] = one_line(error)
            continue
        ignored = any("ignores cu_seq_lens_q" in str(x.message) for x in caught)
        if name == "cu_seq_lens" and inputs["input_ids"].shape[1] in lengths and not ignored:
            with eager_attention_within_documents(inputs["input_ids"]):
                expected = check(eager)
        elif report.has_boolean_masks and difference(found, expected):
            with eager_attention_that_obeys_boolean_masks():
                expected = check(eager)
        if problem := difference(found, expected):
            report.failed[name] = problem
        else:
            report.passed.append(name)


def sweep(name, fault=None):
    tilewise.transformers.register()
    _handover._warn.cache_clear()
    report = Report(name)
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
    ):
        warnings.simplefilter("always")
        compare(report, fault, caught)
    report.warned = [str(x.message) for x in caught if "tilewise" in x.filename.split("/")[-4:]]
    if report.passed and not report.calls and not report.warned:
        report.failed["everything"] = "it never calls Tilewise, and there is no warning"
    return report


def sample(count, seed):
    return random.Random(seed).sample(tiny_models.architectures(), count)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="that many, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="for --sample")
    parser.add_argument("--plant", choices=FAULTS, help="a fault, to see the sweep fail")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(tiny_models.architectures()):
        parser.error(f"Transformers has no model type {min(unknown)}")

    drawn = sample(arguments.sample, arguments.seed) if arguments.sample else []
    reports = []
    for name in arguments.names + drawn or tiny_models.architectures():
        reports.append(sweep(name, arguments.plant))
        print(reports[-1], flush=True)

    verdicts = collections.Counter(report.verdict for report in reports)
    matching = [report for report in reports if report.verdict == "matches"]
    passed = collections.Counter(check for report in matching for check in report.passed)
    print(f"\nTransformers {transformers.__version__}, PyTorch {torch.__version__}")
    print(f"{verdicts['matches']} match eager attention on Tilewise,", end=" ")
    print(f"{sum(report.multimodal for report in matching)} of them with text and images or sound")
    print("   ", ", ".join(f"{check} {count}" for check, count in passed.items()))
    print(f"{verdicts['told']} match on attention code of their own, and warn of it")
    print(f"{verdicts['refused']} raise tilewise.Unsupported")
    print(f"{verdicts['skipped']} skipped")
    print(f"{verdicts['FAILED']} FAILED", *(x.name for x in reports if x.failed))
    return 1 if verdicts["FAILED"] else 0


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sys.exit(main())
