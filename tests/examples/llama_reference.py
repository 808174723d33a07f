"""What Hugging Face transformers generates, for test_llama.py to compare with.

Run this file, with PyTorch and transformers installed, to write llama_reference.json again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_suffix(".json")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."

# It has what SmolLM2 lacks: a head of its own, several files, and Llama 3.1's scaled positions.
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "vocab_size": 61,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "rope_theta": 100.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
}
TINY_PROMPTS = [[5, 17, 3, 60, 22], [41, 0, 9, 9, 30]]


def write_tiny_checkpoint(folder):
    from safetensors.numpy import save_file

    rng = np.random.RandomState(0)  # Unlike default_rng, its stream never changes.

    def draw(prefix, shapes):
        return {
            f"{prefix}{name}.weight": np.float32(rng.normal(len(shape) == 1, 0.25, shape))
            for name, shape in shapes.items()
        }

    layer = {
        "self_attn.q_proj": (96, 36),
        "self_attn.k_proj": (48, 36),
        "self_attn.v_proj": (48, 36),
        "self_attn.o_proj": (36, 96),
        "mlp.gate_proj": (50, 36),
        "mlp.up_proj": (50, 36),
        "mlp.down_proj": (36, 50),
        "input_layernorm": (36,),
        "post_attention_layernorm": (36,),
    }
    rest = {"model.embed_tokens": (61, 36), "model.norm": (36,), "lm_head": (61, 36)}
    files = [draw("model.layers.0.", layer), draw("model.layers.1.", layer), draw("", rest)]
    index = {}
    for number, tensors in enumerate(files):
        save_file(tensors, folder / (name := f"model-{number}.safetensors"))
        index |= dict.fromkeys(tensors, name)
    index = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(TINY))


def record():
    import torch
    import transformers

    def generate(source, prompts):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        prompts = torch.tensor(prompts)
        mask = torch.ones_like(prompts)
        tokens = model.generate(prompts, attention_mask=mask, max_new_tokens=32, do_sample=False)
        return tokens[:, prompts.shape[1] :].tolist()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    (tokens,) = generate(MODEL, [prompt])
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_checkpoint(Path(folder))
        tiny_tokens = generate(folder, TINY_PROMPTS)
    entries = {
        "recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "prompt": prompt,
        "tokens": tokens,
        "text": tokenizer.decode(tokens),
        "tiny_tokens": tiny_tokens,
    }
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
