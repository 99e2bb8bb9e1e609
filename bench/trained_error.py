"""RMS errors against fp64 on a pretrained model's own q, k and v, beside the peers.

A trained model's rows are far more peaked than those of normal random inputs, and so round
differently. Capturing needs the model hub but no GPU, and measuring needs a GPU but no hub:

python bench/trained_error.py capture HuggingFaceTB/SmolLM2-135M-Instruct layers.pt
python bench/trained_error.py measure layers.pt [--json FILE]
"""

import argparse
import functools
import importlib
import importlib.util
import statistics
from pathlib import Path
from typing import Any

import reporting
import torch
from against_fp64 import RESULTS, Attention, pytorch, relative_errors
from contenders import FA3
from torch import Tensor
from torch.nn.attention import SDPBackend

import tilewise

TEXT = Path(__file__).parents[1] / "docs" / "semantics.md"
TOKENS = 1024
LAYERS = 5
SDPA_OPTIONS = {"is_causal": True, "enable_gqa": True}


def capture(name: str, path: Path) -> None:
    """Saves causal layers from the first to the last, each as bf16 q, k and v of (1, S, H, D)."""
    import transformers

    layers = []

    def record(
        layer: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        operands = [x.transpose(1, 2) for x in (q, k, v)]
        layers.append([x.bfloat16().contiguous() for x in operands])
        return pytorch(SDPBackend.MATH, *operands, **SDPA_OPTIONS), None

    transformers.AttentionInterface.register("recording", record)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="recording")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        model.float()(tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :TOKENS])
    torch.save([layers[i * (len(layers) - 1) // (LAYERS - 1)] for i in range(LAYERS)], path)


def measure(path: Path, output: Path | None) -> None:
    contenders: dict[str, Attention] = {
        "tilewise": functools.partial(tilewise.attention, causal=True),
        "cudnn": functools.partial(pytorch, SDPBackend.CUDNN_ATTENTION, **SDPA_OPTIONS),
    }
    if importlib.util.find_spec(FA3):
        contenders["fa3"] = functools.partial(
            importlib.import_module(FA3).flash_attn_func, causal=True
        )
    errors: dict[str, list[list[float]]] = {name: [] for name in contenders}
    torch.manual_seed(0)
    for operands in torch.load(path):
        d_out = torch.randn_like(operands[0], device="cuda")
        for name, found in relative_errors(contenders, operands, d_out, **SDPA_OPTIONS).items():
            errors[name].append(found)
    method = f"Relative RMS error against fp64, as a mean over {LAYERS} layers of a trained model."
    report = reporting.Report("trained_error", method, output)
    for i, tensor in enumerate(RESULTS):
        means = {name: statistics.mean(x[i] for x in layers) for name, layers in errors.items()}
        report.add(tensor, {name: {"error": mean} for name, mean in means.items()})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    capturing, measuring = commands.add_parser("capture"), commands.add_parser("measure")
    capturing.add_argument("model")
    for command in (capturing, measuring):
        command.add_argument("file", type=Path)
    measuring.add_argument("--json", type=Path, help=reporting.JSON_HELP)
    arguments = parser.parse_args()
    if arguments.command == "capture":
        capture(arguments.model, arguments.file)
    else:
        measure(arguments.file, arguments.json)


if __name__ == "__main__":
    main()
