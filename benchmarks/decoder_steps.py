"""Check a decoder with its real weights over a prefill and 8 steps, and then plant a fault.

The steps take the tokens that the model itself picks. The fault writes one layer's new key and
value one position early. Attention cannot tell, so only the checks of the cache can find it. The
exit code is 1 unless every step verifies, and the fault is red in just the steps that have it.

    python benchmarks/decoder_steps.py --to cases/smollm2

A case that is already in that folder is used again.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import mlassay

CONFIGS = ["onnxruntime_cpu_default", "iree_cpu_default"]
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is Paris, and the capital of Italy is"
STEPS = 8
FAULTY = ("cache.layers.15.keys", "cache.layers.15.values")


def add(folder: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(prompt, min_new_tokens=STEPS, max_new_tokens=STEPS, do_sample=False)
    print(f"{prompt.numel()} tokens and {STEPS} more: {tokenizer.decode(tokens[0])!r}", flush=True)
    cache, parts = transformers.DynamicCache(), tokens.split([prompt.numel()] + [1] * STEPS, dim=1)
    calls = [{"input_ids": part, "cache": cache} for part in parts]
    mlassay.add(f"hf://{REPOSITORY}", to=folder, calls=calls)


def write_one_position_early(path: Path, caches: Collection[str]) -> None:
    """Make an ONNX model put the new entries of these inputs before their last old one."""
    model = onnx.load(path, load_external_data=False)
    for name, bound in (("first", 0), ("last", -1), ("end", sys.maxsize)):
        model.graph.initializer.append(numpy_helper.from_array(np.array([bound]), f"fault.{name}"))
    for cache in caches:
        (concat,) = (n for n in model.graph.node if n.op_type == "Concat" and n.input[0] == cache)
        axis, head, tail = (f"fault.{cache}.{part}" for part in ("axis", "head", "tail"))
        model.graph.initializer.append(
            numpy_helper.from_array(np.array([helper.get_node_attr_value(concat, "axis")]), axis)
        )
        concat.input[:] = [head, *concat.input[1:], tail]
        for part, start, stop in ((head, "first", "last"), (tail, "last", "end")):
            inputs = [cache, f"fault.{start}", f"fault.{stop}", axis]
            model.graph.node.insert(0, helper.make_node("Slice", inputs, [part]))
    onnx.save(model, path)


def verdicts(folder: Path, config: str) -> list[str]:
    found = []
    for record in mlassay.run(folder, configs=config).records:
        wrong = [output.name for output in record.outputs if not output.matches]
        verdict = f"{record.outcome}, {record.extent}"
        if record.failure:
            verdict = f"{record.failure.cause}: {', '.join(wrong)}"
        print(f"{config}, {record.variant}, {len(record.outputs)} outputs: {verdict}", flush=True)
        found.append(verdict)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--to", type=Path, help="keep the case in this folder")
    parser.add_argument("--config-files", nargs="+", default=CONFIGS)
    options, is_right = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        folder, faulty = options.to or Path(scratch, "case"), Path(scratch, "faulty")
        if not (folder / "case.json").exists():
            add(folder)
        for config in options.config_files:
            is_right &= verdicts(folder, config) == ["passed, verified"] * (1 + STEPS)
        print("With the fault:")
        shutil.copytree(folder, faulty)
        write_one_position_early(faulty / "model.onnx", FAULTY)
        red = f"wrong numbers: {', '.join(name + '.after' for name in FAULTY)}"
        # The prefill has no old entries, so it cannot put a new one before them.
        is_right &= verdicts(faulty, CONFIGS[0]) == ["passed, verified"] + [red] * STEPS
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
