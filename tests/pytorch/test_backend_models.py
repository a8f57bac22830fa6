"""Small versions of real architectures under the back end, with nothing left to PyTorch."""

import os
import subprocess
import sys

import pytest

import tilec

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

SMALL = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}


def from_transformers(kind, **sizes):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def text(kind, **sizes):
    ids, mask = torch.randint(99, (2, 13)), torch.arange(13) < torch.tensor([[13], [9]])
    model = from_transformers(kind, vocab_size=99, use_cache=False, **SMALL, **sizes)
    return model, {"input_ids": ids, "attention_mask": mask.long()}


def whisper():
    sizes = {"d_model": 48, "encoder_ffn_dim": 64, "max_source_positions": 15, "decoder_layers": 0}
    model = from_transformers("whisper", encoder_layers=1, **sizes)
    return model.encoder, {"input_features": torch.randn(2, 80, 30)}


def pictures(model, name):
    return model, {name: torch.randn(2, 3, 32, 32)}


def mobilenet():
    whole = timm.create_model("mobilenetv2_100")
    return pictures(torch.nn.Sequential(whole.conv_stem, whole.bn1, whole.blocks[:2]), "input")


MODELS = {
    "bert": lambda: text("bert", intermediate_size=64),
    "gpt2": lambda: text("gpt2", bos_token_id=0, eos_token_id=0),
    "llama": lambda: text("llama", intermediate_size=64, num_key_value_heads=2),
    "vit": lambda: pictures(
        from_transformers("vit", image_size=32, patch_size=8, **SMALL), "pixel_values"
    ),
    "whisper": whisper,
    "resnet": lambda: pictures(
        from_transformers("resnet", depths=[1, 1], hidden_sizes=[32, 48]), "pixel_values"
    ),
    "mobilenet": mobilenet,
}


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def example(name, device):
    model, inputs = MODELS[name]()
    return model.to(device), {key: x.to(device) for key, x in inputs.items()}


@pytest.mark.parametrize("name", MODELS)
def test_inference(name, device):
    model, inputs = example(name, device)
    with torch.no_grad(), tilec.torch.report() as report:
        actual = torch.compile(model.eval(), backend="tilec", fullgraph=True)(**inputs)
        torch.testing.assert_close(first(actual), first(model(**inputs)), rtol=1e-4, atol=1e-5)
    assert report.graphs and not report.left_to_pytorch


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_gradients(name, device):
    model, inputs = example(name, device)
    gradients = []
    with tilec.torch.report() as report:
        for run in (torch.compile(model.eval(), backend="tilec"), model):
            loss = first(run(**inputs)).sin().sum()
            gradients.append(
                torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
            )
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-4)
    assert len(report.graphs) == 2 and not report.left_to_pytorch


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_generate_replays_a_graph_over_a_static_cache(device, monkeypatch):
    sizes = SMALL | {"vocab_size": 99, "intermediate_size": 64, "initializer_range": 0.3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(device).eval()
    prompt = {"inputs": torch.randint(3, 99, (2, 5), device=device), "min_new_tokens": 9}
    prompt |= {"max_new_tokens": 9, "do_sample": False, "pad_token_id": 0}
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(1) or replay(x))
    settings = transformers.CompileConfig(backend="tilec", mode="reduce-overhead")
    with tilec.torch.report() as report:
        actual = model.generate(**prompt, cache_implementation="static", compile_config=settings)
    assert torch.equal(actual, model.generate(**prompt))
    assert len(replays) >= 6 and not report.left_to_pytorch


RANK = """
import os, sys, tilec, torch, torch._dynamo, torch.distributed as dist
folder = sys.argv[1]
model, x = torch.load(f"{folder}/given.pt", weights_only=False)
rank = int(os.fork() == 0)  # so that PyTorch is imported once
dist.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
class Own(torch.nn.Sequential):  # under DDP, Dynamo passes over torch.nn's own classes
    def forward(self, x):
        return self[0](x)
shared = torch.nn.parallel.DistributedDataParallel(Own(model), bucket_cap_mb=1)
with tilec.torch.report() as report:
    torch.compile(shared, backend="tilec")(x.chunk(2)[rank]).square().mean().backward()
assert len(report.graphs) > 2 and not report.left_to_pytorch, report  # cut at the buckets
torch.save([each.grad for each in model.parameters()], f"{folder}/{rank}.pt")
dist.destroy_process_group()
sys.exit(rank == 0 and os.wait()[1] != 0)
"""


def test_two_ranks_give_the_gradients_of_one(tmp_path):
    layers = (
        torch.nn.Linear(20, 600),
        torch.nn.GELU(),
        torch.nn.Linear(600, 600),
        torch.nn.LayerNorm(600),
        torch.nn.Linear(600, 4),
    )
    model, x = torch.nn.Sequential(*layers), torch.randn(8, 20)
    torch.save((model, x), tmp_path / "given.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", RANK, tmp_path], env=environment, check=True, timeout=600)
    model(x).square().mean().backward()
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, [each.grad for each in model.parameters()])
