"""The command on a published model's own weights, checked by --verify and again by NumPy."""

import numpy as np
import pytest
from safetensors import safe_open

pytestmark = pytest.mark.slow
LEFT, RIGHT = "transformer.wpe.weight", "transformer.h.0.attn.c_attn.weight"
HEADS, HEAD_SIZE = 12, 64


def assert_near(actual, expected):
    bound = 5e-5 * (np.abs(expected) + np.sqrt(np.mean(expected**2)))
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) <= bound).all()


def test_matmul_then_attention_on_distilgpt2(tilec, examples, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    model = hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    weights = [f"A={model}:{LEFT}", f"B={model}:{RIGHT}"]
    tilec("run", examples / "matmul.tile", *weights, "--verify", "--out", tmp_path)
    product = np.load(tmp_path / "C.npy")
    with safe_open(model, "numpy") as file:
        assert_near(product, file.get_tensor(LEFT).astype(np.float64) @ file.get_tensor(RIGHT))

    # Each row of the product is one position's queries, keys and values, for all heads.
    q, k, v = product.reshape(1, -1, 3, HEADS, HEAD_SIZE).transpose(2, 0, 3, 1, 4)
    np.savez(tmp_path / "heads.npz", Q=q, K=k, V=v)
    heads = [f"{name}={tmp_path}/heads.npz:{name}" for name in "QKV"]
    tilec("run", examples / "attention.tile", *heads, "--verify", "--out", tmp_path)
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(HEAD_SIZE)
    scores = np.where(np.tri(len(product), dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    assert_near(np.load(tmp_path / "O.npy"), shares / shares.sum(-1, keepdims=True) @ v)
