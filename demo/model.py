"""A small model: its maker's weights, repacked as the 8-bit GGUF file that llama.cpp reads."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tqdm import tqdm

FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")


class Model(NamedTuple):
    """A model of the SmolLM2 family, at one revision."""

    name: str
    revision: str

    @property
    def repository(self) -> str:
        return f"HuggingFaceTB/{self.name}"


def fetch_model(model: Model, cache: Path) -> Path:
    packed = cache / f"{model.name}-Q8_0.gguf"
    if not packed.exists():
        print(f"Downloading {model.repository} (Apache-2.0)")
        source = cache / model.name
        for name in FILES:
            hf_hub_download(model.repository, name, revision=model.revision, local_dir=source)
        _repack(source, source / packed.name)
        (source / packed.name).rename(packed)
        shutil.rmtree(source)
    return packed


def _repack(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _add_dimensions(writer, config)
    _add_tokenizer(writer, source)
    _add_weights(writer, source, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def _add_weights(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with SafetensorsLocal(source / "model.safetensors") as tensors:
        for name, tensor in tqdm(tensors.items(), desc="Repacking it for llama.cpp", unit=" tensors"):
            weights = _as_floats(tensor)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weights = _interleave_halves(weights, head_size)
            kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
            layer = names[name.removesuffix(".weight")]
            writer.add_tensor(f"{layer}.weight", gguf.quantize(weights, kind), raw_dtype=kind)


def _as_floats(tensor: LocalTensor) -> NDArray[np.float32]:
    return gguf.dequantize(np.asarray(tensor.mmap_bytes()), gguf.GGMLQuantizationType.BF16).reshape(tensor.shape)


def _interleave_halves(weights: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Rotary embeddings pair row i of a head with row i + half in the source, and with row i + 1 in llama.cpp."""
    rows = np.arange(len(weights)).reshape(-1, 2, head_size // 2)
    return weights[rows.transpose(0, 2, 1).ravel()]
