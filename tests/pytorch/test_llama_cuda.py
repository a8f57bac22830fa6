"""examples/llama on a card, with tiny models of random weights."""

import subprocess
import sys

import numpy as np
import pytest

from llama_files import EXAMPLE, TinyModel, mixed_model

# isort: split
from engine import Engine
from gguf_file import GGUFFile
from weights import Weights

pytestmark = pytest.mark.slow

pytest.importorskip("torch")

TOKENS = np.random.default_rng(1).integers(0, 300, (2, 48))
EXACT, ROUNDED = 2e-5, 0.04
FORMATS = {name: f"{name} " * 8 for name in ("F16", "BF16", "Q8_0", "Q4_0")}
FORMATS["Q4_K_M"] = "Q4_K Q4_K Q6_K Q4_K Q4_K Q4_K Q6_K Q6_K"


@pytest.fixture(autouse=True)
def card(tilec):
    tilec.require("cuda")


def engine_for(model, folder, **options):
    weights = Weights(GGUFFile(model.save(folder / "model.gguf")))
    return Engine(weights, TOKENS.shape[1], device="cuda", **options)


def assert_near(actual, expected, bound):
    assert np.abs(actual - expected).max() <= bound * np.abs(expected).max()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("exact", [False, True])
def test_a_prompt_and_then_a_graph_give_the_models_logits(tmp_path, format, exact):
    model = TinyModel(FORMATS[format], 256, 512, (4, 2, 64))
    engine = engine_for(model, tmp_path, exact=exact)
    expected, bound = model.logits(TOKENS[0]), EXACT if exact else ROUNDED
    assert_near(engine.forward(TOKENS[0, :37], every_position=True)[0], expected[:37], bound)
    assert_near(engine.forward(TOKENS[0, 37:38]).cpu().numpy(), expected[37:38], bound)
    tokens = [*TOKENS[0, :39], *engine.decode_by_graph(int(TOKENS[0, 38]), (0, 0, 0))]
    logits = model.logits(tokens[:-1])[38:]
    assert len(logits) == engine.context - 38
    assert_near(logits[np.arange(len(logits)), tokens[39:]], logits.max(-1), 2 * bound)


@pytest.mark.parametrize(
    ("formats", "width", "hidden", "heads"),
    [
        ("Q4_0 Q5_1 Q8_0 IQ4_NL Q5_0 Q4_1 Q4_0 Q8_0", 800, 2208, (8, 8, 100)),
        ("Q3_K Q2_K Q5_K IQ4_XS Q4_K Q3_K Q6_K Q2_K", 1280, 2816, (10, 2, 128)),
    ],
    ids=["blocks of 32", "blocks of 256"],
)
def test_one_token_of_a_model_with_odd_sizes(tmp_path, formats, width, hidden, heads):
    model = TinyModel(formats, width, hidden, heads, layers=1)
    engine, expected = engine_for(model, tmp_path), model.logits(TOKENS[0, :2])
    for at in range(2):
        assert_near(engine.forward(TOKENS[0, at : at + 1]).cpu().numpy(), expected[at], ROUNDED)


def test_sequences_of_different_lengths_are_decoded_together(tmp_path):
    model = mixed_model()
    engine = engine_for(model, tmp_path, sequences=2)
    expected = [model.logits(tokens) for tokens in TOKENS]
    engine.forward(TOKENS[0, :9])
    engine.forward(TOKENS[1, :4], 1)
    for step in range(3):
        logits = engine.forward([[TOKENS[0, 9 + step]], [TOKENS[1, 4 + step]]]).cpu().numpy()
        assert_near(logits, np.stack([expected[0][9 + step], expected[1][4 + step]]), ROUNDED)


def test_the_command_streams_the_text_that_a_cpu_gives(tmp_path):
    model = TinyModel(FORMATS["Q4_0"])
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [f"\u2581w{number}" for number in range(model.vocabulary - len(pieces))]
    model.metadata |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.scores": [0.0] * len(pieces),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(pieces) - 259),
    }
    command = [sys.executable, EXAMPLE / "chat.py", model.save(tmp_path / "model.gguf"), "Hello"]
    on_cpu, on_card = (
        subprocess.run(
            [*command, "--tokens=24", "--exact", "--temperature=1", "--seed=1", "--device", device],
            capture_output=True,
            check=True,
        )
        for device in ("cpu", "cuda")
    )
    assert on_card.stdout == on_cpu.stdout
    assert b"reply: 24 tokens" in on_card.stderr
