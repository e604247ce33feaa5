"""`convert.py MODEL FILE` downloads a SmolLM2 model, and writes it as an 8-bit GGUF file for llama.cpp.

llama.cpp's own converter needs PyTorch, which is larger than the model.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
}


def add_tokenizer(writer, tokenizer):
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])


def rotary_order(rows, head_size):
    """Transformers rotates a head's row N with its row N + half. llama.cpp rotates neighbours."""
    head, place = np.divmod(np.arange(rows), head_size)
    return head * head_size + place // 2 + place % 2 * (head_size // 2)


def add_weights(writer, file, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    with safe_open(file, "numpy") as stored:
        for key in stored.offset_keys():
            name, weights = names.get_name(key, [".weight"]), stored.get_tensor(key)
            assert weights.dtype == ml_dtypes.bfloat16
            weights = weights.astype("float32")
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                weights = weights[rotary_order(len(weights), config["hidden_size"] // config["num_attention_heads"])]
            if name.endswith("norm.weight"):
                writer.add_tensor(name, weights)
            else:
                writer.add_tensor(name, gguf.quantize(weights, eight_bits), raw_dtype=eight_bits)


def convert(model, target):
    config, tokenizer = (
        json.loads(Path(hf_hub_download(model, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(target, "llama")
    for size, key in SIZES.items():
        getattr(writer, f"add_{size}")(config[key])
    add_tokenizer(writer, tokenizer)
    add_weights(writer, hf_hub_download(model, "model.safetensors"), config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
