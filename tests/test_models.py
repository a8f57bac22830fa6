"""The Python programs in examples/: GPT-2 against transformers, and a layer over two ranks."""

import importlib
import itertools
import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
MODEL = "distilbert/distilgpt2"
PROMPT = "The quick brown fox jumps over the lazy dog, and then"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def peer(torch):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return tokenizer, transformers.GPT2LMHeadModel.from_pretrained(MODEL).requires_grad_(False)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def model(request, examples, torch, peer):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(examples / "gpt2")
        return importlib.import_module("model").GPT2(MODEL, request.param)


def test_gpt2_logits(torch, model, peer):
    tokenizer, reference = peer
    tokens = tokenizer.encode(PROMPT)
    model.length = 0
    parts = [model.forward(part, True) for part in (tokens[:8], tokens[8:-1], tokens[-1:])]
    logits = torch.cat([torch.as_tensor(part).cpu() for part in parts])
    torch.testing.assert_close(
        logits, reference(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-3
    )


def test_gpt2_does_not_compile_as_the_sequence_grows(model):
    tokens = model.generate(list(range(20)))
    assert len(list(itertools.islice(tokens, 3))) == 3
    spent = model.compile_seconds
    assert len(list(itertools.islice(tokens, 20))) == 20
    assert model.compile_seconds == spent


def test_gpt2_text_and_memory(torch, examples, peer, tmp_path):
    tokenizer, reference = peer
    expected = reference.generate(torch.tensor([tokenizer.encode(PROMPT)]), max_new_tokens=20)
    # A child's own peak, which unlike ru_maxrss does not start from this process's.
    script = (
        "import runpy; runpy.run_module('generate', run_name='__main__');"
        f"open({str(tmp_path / 'status')!r}, 'w').write(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", script, PROMPT, "--model", MODEL, "--tokens", "20"]
    printed = subprocess.check_output(command, cwd=examples / "gpt2", text=True)
    assert printed == tokenizer.decode(expected[0]) + "\n"
    peak = int((tmp_path / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    assert peak <= 4 * reference.num_parameters() + 300e6


def test_two_ranks_agree_with_one(torch, examples, tmp_path):
    def run(ranks):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        result = tmp_path / f"{ranks}.pt"
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command += [examples / "sharded_linear.py", "--save", result]
        shared = {"TILEC_CACHE": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(command, env=os.environ | shared, check=True, timeout=300)
        return torch.load(result)

    two, one = run(2), run(1)
    assert one.shape == (64, 1001) and one.std() > 0.5
    torch.testing.assert_close(two, one)
    assert any((tmp_path / "cache").iterdir())
