"""examples/llama on tiny models. tests/pytorch/test_llama_model.py runs a real one."""

import collections
import re
import subprocess
import sys

import numpy as np
import pytest

import tilec as package
from llama_files import (
    BLOCKS,
    EXAMPLE,
    TYPES,
    TinyModel,
    changed,
    faulty_files,
    mixed_model,
    plain_model,
    random_matrix,
)

# isort: split
from build_program import SAMPLE, builds_of
from engine import Engine
from gguf_file import GGUFFile, ModelError
from tile_source import MAX_ROWS, kernel_source
from tokenizer import Tokenizer
from weights import Weights

KERNELS = package.loads(kernel_source())
TOKENS = np.random.default_rng(1).integers(0, 300, (2, MAX_ROWS + 44))
# The most that a result may be off, as a share of the largest.
EXACT, ROUNDED = 2e-5, 0.04


def assert_near(actual, expected, bound):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= bound * np.abs(expected).max()


def engine_for(model, folder, *arguments, **options):
    return Engine(Weights(GGUFFile(model.save(folder / "model.gguf"))), *arguments, **options)


def check_product(format, rows, exact, **options):
    random = np.random.default_rng(0)
    stored, weights = random_matrix(random, format, 11, 512)
    x = random.normal(size=(rows, 512)).astype(np.float32)
    x[:, :256] *= np.arange(rows)[:, None] != 1  # blocks of zeros have no scale
    y = KERNELS.linear.options(**options)(x, stored, format=TYPES[format], exact=exact)
    assert_near(y, x @ weights.T, EXACT if exact else 0.015)


@pytest.mark.parametrize("format", TYPES)
def test_a_format_is_decoded_as_described(format):
    for exact in (False, True):
        check_product(format, 2, exact, target="interp")


@pytest.mark.parametrize("format", BLOCKS)
def test_a_format_is_decoded_in_registers(format):
    number, weights, size, *_ = BLOCKS[format]
    sizes = {"M": 1, "N": 512, "K": 1024, "B": 1024 // weights, "Bytes": size}
    assert "decoding form" in str(KERNELS.linear.explain(**sizes, T="u8", format=number))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_the_compiled_products_of_the_k_formats(format):
    for rows in (1, 21):
        check_product(format, rows, False)


@pytest.mark.parametrize(
    "make",
    [
        plain_model,
        mixed_model,
        lambda: TinyModel(
            "Q4_K Q8_0 Q6_K Q4_K Q5_K Q2_K Q6_K Q6_K", 256, 256, (2, 1, 128), layers=1
        ),
    ],
    ids=["plain", "mixed", "k"],
)
@pytest.mark.parametrize("exact", [False, True])
def test_the_kernels_mean_the_model(tmp_path, make, exact):
    model = make()
    engine = engine_for(model, tmp_path, 3, exact=exact, target="interp")
    logits = [engine.forward(TOKENS[0, :2]), engine.forward(TOKENS[0, 2:3])]
    assert_near(np.vstack(logits), model.logits(TOKENS[0, :3])[1:], EXACT if exact else ROUNDED)


def test_sequences_of_different_lengths_are_decoded_together(tmp_path):
    model = mixed_model()
    engine = engine_for(model, tmp_path, 12, sequences=2)
    expected = [model.logits(tokens[:12]) for tokens in TOKENS]
    assert_near(engine.forward(TOKENS[0, :9], every_position=True)[0], expected[0][:9], ROUNDED)
    assert_near(engine.forward(TOKENS[1, :4], 1, every_position=True)[0], expected[1][:4], ROUNDED)
    logits = engine.forward([TOKENS[0, 9:11], TOKENS[1, 4:6]])
    assert_near(logits, np.stack([expected[0][10], expected[1][5]]), ROUNDED)
    for tokens, error in [([1, 2], "1 to 12 tokens, not 13"), ([300], "0 to 299"), ([-1], "0 to")]:
        with pytest.raises(ValueError, match=error):
            engine.forward(tokens)


@pytest.mark.slow
def test_a_long_prompt_goes_in_parts(tmp_path):
    model = plain_model()
    engine = engine_for(model, tmp_path, 400, exact=True, threads=2)
    assert_near(engine.forward(TOKENS[0]), model.logits(TOKENS[0])[-1:], EXACT)


@pytest.mark.slow
def test_a_gpu_mapping_agrees(tilec, tmp_path):
    tilec.require("opencl")
    model = mixed_model()
    engine = engine_for(model, tmp_path, 6, target="opencl")
    expected = model.logits(TOKENS[0, :6])
    assert_near(engine.forward(TOKENS[0, :3], every_position=True)[0], expected[:3], ROUNDED)
    logits = engine.forward(TOKENS[0, 3:6], every_position=True)[0]
    assert_near(logits, expected[3:], ROUNDED)
    assert (engine.kernels["sample"](logits, 0, 0.05, 0, 0) == logits.argmax(-1)).all()


@pytest.mark.slow
@pytest.mark.nvrtc
def test_the_kernels_compile_for_cuda(tilec, tmp_path):
    weights = Weights(GGUFFile(mixed_model().save(tmp_path / "model.gguf")))
    (tmp_path / "llama.tile").write_text(kernel_source())
    parts = [weights.embedding, *weights.layers[0], weights.head]
    for build in [SAMPLE, *(next(builds_of(part, weights, False)) for part in parts)]:
        options = "--target", "cuda", "--arch", "sm_80", "-o", "k.o"
        tilec("build", f"llama.tile:{build.kernel}", *build.arguments, *options, cwd=tmp_path)
        assert (tmp_path / "k.o").read_bytes().count(b"\x7fELF") == 2  # the card's code within


def test_tokens_are_drawn_by_their_probabilities():
    shares = np.zeros(700)
    shares[[3, 255, 256, 699]] = 0.5, 0.3, 0.19, 0.01
    with np.errstate(divide="ignore"):
        logits = np.tile(2 * np.log(shares), (2000, 1)).astype(np.float32)
    counts = collections.Counter(KERNELS.sample(logits, 2, 0.05, 7, 0))
    assert sorted(counts) == [3, 255, 256]
    assert all(abs(count / 2000 - shares[token] / 0.99) < 0.04 for token, count in counts.items())
    assert 699 in KERNELS.sample(logits, 2, 0, 7, 0)
    assert (KERNELS.sample(logits, 2, 0, 7, 1) != KERNELS.sample(logits, 2, 0, 7, 0)).any()
    logits[1, 400], logits[2, 600] = np.nan, logits[2, 3]
    assert KERNELS.sample(logits, 0, 0.05, 7, 0)[:3].tolist() == [3, -1, 3]


def test_a_faulty_file_is_refused_with_its_cause(tmp_path):
    other_format = changed(tensors={"blk.0.ffn_up.weight": (21, (40, 24), np.zeros(1))})
    for index, (content, cause) in enumerate([*faulty_files(), (other_format, "is IQ3_S; the")]):
        path = tmp_path / f"{index}.gguf"
        path.write_bytes(content)
        with pytest.raises(ModelError, match=f"{index}.gguf: .*{re.escape(cause)}"):
            Weights(GGUFFile(path))


def test_no_damage_to_the_header_gets_past_the_checks(tmp_path):
    whole, random, refused = changed(), np.random.default_rng(0), 0
    for index in range(300):
        content = bytearray(whole)
        content[random.integers(whole.index(b"ffn_down") + 40)] = random.integers(256)
        (tmp_path / f"{index}.gguf").write_bytes(content)
        try:
            Weights(GGUFFile(tmp_path / f"{index}.gguf"))
        except ModelError:
            refused += 1
    assert refused > 250


def vocabulary(model, tokens, special, **more):
    named = {"model": model, "tokens": tokens, **more}
    named["token_type"] = [3 if token in special else 1 for token in tokens]
    return {f"tokenizer.ggml.{key}": value for key, value in named.items()}


def pieces_of(folder, metadata, text):
    (folder / "words.gguf").write_bytes(changed(metadata))
    tokenizer = Tokenizer(GGUFFile(folder / "words.gguf"))
    tokens = tokenizer.encode(text)
    pieces = [metadata["tokenizer.ggml.tokens"][token] for token in tokens]
    return pieces, b"".join(map(tokenizer.decode, tokens)).decode()


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "a bc Ġa <e> 11 11 Ã © Ċ"),
        ("smollm", "a bc Ġa <e> 1 1 1 1 Ã © Ċ"),
        ("llama-bpe", "<s> abc Ġa <e> 11 1 1 Ã © Ċ"),
    ],
)
def test_byte_level_words_are_merged_by_rank(tmp_path, pre, expected):
    tokens = ["<s>", "<e>", *"abc1ĠĊÃ©", "ab", "bc", "abc", "Ġa", "11"]
    merges = ["b c", "a b", "ab c", "Ġ a", "1 1"]
    metadata = vocabulary("gpt2", tokens, tokens[:2], merges=merges, pre=pre, bos_token_id=0)
    assert pieces_of(tmp_path, metadata, "abc a<e>1111é\n") == (expected.split(), "abc a1111é\n")


SCORES = {"<s>": 0, "</s>": 0, "▁": -9, "a": -9, "b": -9, "▁a": -3, "ab": -1, "▁ab": -4, "bb": -2}
SCORES |= {f"<0x{byte:02X}>": 0 for byte in range(256)}
SENTENCEPIECE = vocabulary(
    "llama", list(SCORES), ["<s>", "</s>"], scores=[*map(float, SCORES.values())]
)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    expected = ["<s>", "▁ab", "b", "▁a", "<0xC3>", "<0xA9>", "</s>", "▁", "bb", "b"]
    assert pieces_of(tmp_path, SENTENCEPIECE, "abb aé</s>bbb") == (expected, " abb aé bbb")


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"model": "bert"}, "tokenizer is 'bert'"),
        ({"model": "gpt2", "pre": "new"}, "pre-tokenizer is 'new'"),
        ({"scores": [1.0]}, "scores has 1 entries"),
        ({"eos_token_id": 999}, "999, which is no token"),
    ],
)
def test_a_faulty_vocabulary_is_refused(tmp_path, change, error):
    metadata = SENTENCEPIECE | {f"tokenizer.ggml.{key}": value for key, value in change.items()}
    with pytest.raises(ModelError, match=error):
        pieces_of(tmp_path, metadata, "a")


def generate(*arguments):
    command = [sys.executable, EXAMPLE / "chat.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_the_command_streams_the_likeliest_text(tmp_path):
    model = plain_model()
    words = ["<s>", "▁", "x", *(f"[{token}]" for token in range(3, 300))]
    model.metadata |= vocabulary("llama", words, ["<s>"], add_space_prefix=False)
    model.metadata["tokenizer.chat_template"] = "{{ bos_token }}x{{ messages[0].content }}"
    model.add_matrix("output", "F32", 300, 24)
    tokens = [0, 2, 1, 2]
    for _ in range(5):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    model.metadata["tokenizer.ggml.eos_token_id"] = tokens[-1]
    reply = tokens[4 : tokens.index(tokens[-1], 4)]
    done = generate(model.save(tmp_path / "model.gguf"), " x", "--exact")
    assert reply and done.stdout == "".join(words[token] for token in reply) + "\n", done.stderr

    done = generate(tmp_path / "absent.gguf", "x")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"error: {tmp_path}/absent.gguf: no such file or folder\n"


@pytest.mark.slow
def test_the_c_program(tmp_path):
    model, program = plain_model(), tmp_path / "llama"
    model.metadata["tokenizer.ggml.eos_token_id"] = int(model.logits(TOKENS[1, :3])[-1].argmax())
    path = model.save(tmp_path / "model.gguf")
    subprocess.run([sys.executable, EXAMPLE / "build_program.py", path, "-o", program], check=True)
    dynamic = subprocess.check_output(["readelf", "-d", program], text=True)
    assert re.findall(r"NEEDED.*\[(.*)\]", dynamic) == ["libc.so.6"]

    def run(*arguments):
        return subprocess.run([program, *arguments], capture_output=True, text=True)

    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist()]
    call = [path, *map(str, prompts), "--tokens", "4", "--threads", "2"]
    done = run(*call, "--endless", "--logits", tmp_path / "logits")
    replies = np.array([line.split() for line in done.stdout.splitlines()], int).T
    logits = np.fromfile(tmp_path / "logits", np.float32).reshape(4, 2, -1)
    assert (replies == logits.argmax(-1).T).all()
    for index, (prompt, reply) in enumerate(zip(prompts, replies)):
        assert_near(logits[:, index], model.logits([*prompt, *reply])[-5:-1], 2e-3)
    assert run(*call).stdout.split()[1:4:2] == [str(replies[1, 0]), "-"]
    assert len(run(path, str([7] * 399), "--endless").stdout.split()) == 2

    refusals = [([path, "1,300"], "'300' is no token"), ([path, ""], "has 0 tokens")]
    refusals += [
        ([path, "1", "--threads", "0"], "from 1 to"),
        ([path, "1", "--logits", path], "is the model"),
    ]
    refusals += [
        ([mixed_model().save(tmp_path / "other.gguf"), "1"], "give the file to build_program.py")
    ]
    for index, (content, cause) in enumerate(faulty_files()):
        (tmp_path / f"{index}.gguf").write_bytes(content)
        if cause != "[41, 24]":  # a model of other sizes has no kernels
            refusals.append(([tmp_path / f"{index}.gguf", "1"], cause))
    for arguments, cause in refusals:
        done = run(*arguments)
        assert (done.returncode, done.stdout) == (1, "") and cause in done.stderr
