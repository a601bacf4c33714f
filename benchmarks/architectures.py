"""How many transformers architectures `mlassay.add` takes, and how many of those verify.

Each is built with random weights, one layer and small sizes. Its config is otherwise the default,
and nothing is downloaded. The exit code is 1 if one is not added, or lacks one of its two forms.

    python benchmarks/architectures.py
    python benchmarks/architectures.py BloomForCausalLM --to cases
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

import mlassay

CONFIGS = ("onnxruntime_cpu_default", "iree_cpu_default")
# Each config takes those of these keys that it has.
SMALL: dict[str, Any] = {"vocab_size": 64, "image_size": 32, "head_dim": 8}
SMALL |= dict.fromkeys(["hidden_size", "d_model", "embed_dim"], 16)
SMALL |= dict.fromkeys(["intermediate_size", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 24)
SMALL |= dict.fromkeys(["num_hidden_layers", "n_layer", "encoder_layers", "decoder_layers"], 1)
SMALL |= dict.fromkeys(["num_attention_heads", "n_head", "num_key_value_heads"], 2)
SMALL |= dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2)
ONE_STAGE = {"depths": [1], "hidden_sizes": [16]}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "BloomForCausalLM": {},
    "DeepseekV3ForCausalLM": {"first_k_dense_replace": 0, "n_routed_experts": 16}
    | dict.fromkeys(["kv_lora_rank", "q_lora_rank", "moe_intermediate_size", "v_head_dim"], 8)
    | dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    "FalconForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "MambaForCausalLM": {},
    "OPTForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "DebertaV2Model": {},
    "ModernBertModel": {"pad_token_id": 0},
    "RobertaModel": {},
    "BartModel": {},
    "WhisperModel": {"pad_token_id": 0, "max_source_positions": 16},
    "Wav2Vec2Model": {"conv_dim": [8, 8], "conv_stride": [20, 20], "conv_kernel": [10, 3]},
    "SiglipModel": {},
    "ConvNextModel": ONE_STAGE | {"num_stages": 1},
    "SegformerModel": ONE_STAGE | {"num_encoder_blocks": 1, "num_attention_heads": [2]},
    "SwinModel": {"depths": [1], "num_heads": [2]},
    "RegNetModel": ONE_STAGE | {"groups_width": 8},
    "YolosModel": {"image_size": [32, 48], "num_detection_tokens": 4},
}


def small_sizes(config_class: Any) -> dict[str, Any]:
    fields = config_class.__dataclass_fields__
    sizes = {key: size for key, size in SMALL.items() if key in fields}
    return sizes | {key: small_sizes(part) for key, part in config_class.sub_configs.items()}


def add(name: str, folder: Path) -> None:
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**small_sizes(kind.config_class) | ARCHITECTURES[name]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=__name__)  # A missing form.
        mlassay.add(model, to=folder, force=True)


def verdict(folder: Path, config: str) -> str:
    for record in mlassay.run(folder, configs=config).records:
        if record.failure:
            return f"{record.failure.kind}: {record.failure.cause}"
        if record.extent != "verified":
            return f"{record.outcome}, {record.extent}: {' '.join(record.unchecked)}"
    return "verified"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--to", type=Path, help="keep the cases in this folder")
    options, counts = parser.parse_args(), Counter[str]()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            folder = Path(options.to or scratch, name)
            try:
                add(name, folder)
            except (mlassay.MlassayError, UserWarning) as error:
                print(f"{name}: not added: {error}", flush=True)
                continue
            counts["added"] += 1
            for config in CONFIGS:
                found = verdict(folder, config)
                counts[f"verified under {config}"] += found == "verified"
                print(f"{name}, {config}: {found}", flush=True)
    for what, count in counts.items():
        print(f"{what}: {count} of {len(options.names)}")
    return int(counts["added"] < len(options.names))


if __name__ == "__main__":
    sys.exit(main())
