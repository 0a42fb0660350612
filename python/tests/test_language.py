"""Generating text, with a checkpoint that always says the letter after the last one."""

import json
import string
from pathlib import Path

import numpy as np
import pytest

import tensorkiln

TOKENS = [*string.ascii_lowercase, *"012345"]
WIDTH = len(TOKENS)


def write_checkpoint(folder: Path) -> None:
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "vocab_size": WIDTH,
        "max_position_embeddings": 64,
    }
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1,
        **sizes,
    }
    config |= {"num_attention_heads": 2, "rms_norm_eps": 1e-5, "eos_token_id": TOKENS.index("0")}
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {token: at for at, token in enumerate(TOKENS)},
            "merges": [],
        },
        "decoder": {"type": "Fuse"},
    }
    template = {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}{{ ending }}"}
    for name, contents in (
        ("config", config),
        ("tokenizer", tokenizer),
        ("tokenizer_config", template),
    ):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    layer, one = "model.layers.0", np.eye(WIDTH)
    weights = {
        "model.embed_tokens": one,
        "lm_head": 20 * np.roll(one, 1, 0),
        "model.norm": np.ones(WIDTH),
    }
    weights |= {f"{layer}.{name}_layernorm": np.ones(WIDTH) for name in ("input", "post_attention")}
    weights |= {f"{layer}.self_attn.{name}_proj": 0 * one for name in "qkvo"}
    weights |= {f"{layer}.mlp.{name}_proj": 0 * one for name in ("gate", "up", "down")}
    header, data = {}, b""
    for name, weight in weights.items():
        start, data = len(data), data + weight.astype("<f4").tobytes()
        header[f"{name}.weight"] = {
            "dtype": "F32",
            "shape": weight.shape,
            "data_offsets": [start, len(data)],
        }
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.fixture(scope="module")
def alphabet(tmp_path_factory: pytest.TempPathFactory) -> tensorkiln.LanguageModel:
    write_checkpoint(folder := tmp_path_factory.mktemp("alphabet"))
    return tensorkiln.LanguageModel(folder)


def test_text_tokens_and_messages(alphabet: tensorkiln.LanguageModel) -> None:
    assert alphabet.generate("abc", max_tokens=4) == alphabet.generate([2], max_tokens=4) == "defg"
    assert alphabet.generate([{"role": "user", "content": "w"}]) == "xyz"
    assert (
        alphabet.decode(alphabet.encode_chat([{"role": "user", "content": "w"}], ending="e"))
        == "we"
    )


def test_streams_are_independent_and_say_why_they_end(alphabet: tensorkiln.LanguageModel) -> None:
    first, second = alphabet.stream("a", stop="e"), alphabet.stream("w")
    assert [next(it).text for it in (first, second, first, second)] == ["b", "x", "c", "y"]
    assert ["".join(token.text for token in it) for it in (first, second)] == ["d", "z"]
    assert (first.end, second.end) == ("stop_text", "stop_token")


def test_a_cancelled_generation_leaves_the_model_usable(alphabet: tensorkiln.LanguageModel) -> None:
    tokens = alphabet.stream("a")
    with pytest.raises(tensorkiln.Cancelled), tensorkiln.CancelToken() as token:
        token.cancel()
        list(tokens)
    del tokens
    assert alphabet.generate("a", max_tokens=2) == "bc"


def test_mistakes(alphabet: tensorkiln.LanguageModel, tmp_path: Path) -> None:
    for prompt in [-1], [WIDTH], "a" * 100, [{"content": "a"}]:
        with pytest.raises(tensorkiln.Error):
            alphabet.generate(prompt)  # type: ignore[arg-type]
    with pytest.raises(tensorkiln.Error, match="temperature"):
        alphabet.generate("a", temperature=-1)
    with pytest.raises(tensorkiln.Error, match="absent"):
        tensorkiln.LanguageModel(tmp_path / "absent")
