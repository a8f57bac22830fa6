"""tilec.torch.export: the file computes what the model does, at every size that it admits."""

import collections
import runpy
import subprocess

import numpy as np
import pytest
from safetensors import safe_open

import tilec as library

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
nn = torch.nn

from tilec.torch import export  # noqa: E402


class Module(nn.Module):
    """A model made of a function of itself and one input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def run(path, *inputs):
    with safe_open(path.with_suffix(".safetensors"), "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return getattr(library.load(path), path.stem)(*inputs, **weights)


def assert_agrees(path, model, *inputs, **keywords):
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(model(*inputs, **keywords))
    given = torch.utils._pytree.tree_leaves(run(path, *inputs))
    torch.testing.assert_close(given, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_transformer_is_a_loop_with_free_sizes(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=3, n_embd=32, n_head=2, n_positions=16, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config).eval()
    path = export(model, torch.randint(50, (1, 9)), tmp_path, name="gpt")
    text = path.read_text()
    assert "input_ids: i64[batch, sequence]" in text and "logits: f32[batch, sequence, 50]" in text
    assert "for layer in range(3):" in text and "transformer_h_mlp_c_fc_weight[layer]" in text
    assert "N=batch" not in text
    for shape in (3, 16), (1, 1):
        assert_agrees(path, model, torch.randint(50, shape), use_cache=False)
    with pytest.raises(library.Error, match="assert"):
        run(path, torch.randint(50, (2, 17)))
    with pytest.raises(library.Error, match="out of range"):
        run(path, torch.full((2, 9), 50))


def test_inputs_of_one_shape_share_their_sizes(tmp_path):
    class Masked(nn.Module):
        def forward(self, x, mask, other):
            return x * mask[torch.arange(x.shape[0])], other + 1

    given = {"x": torch.randn(1, 4), "mask": torch.randn(1, 4), "other": torch.randn(1, 3)}
    text = export(Masked(), given, tmp_path).read_text()
    assert "mask: f32[batch, sequence]," in text and "other: f32[batch, sequence2]," in text
    assert_agrees(tmp_path / "model.tile", Masked(), *torch.randn(2, 3, 5), torch.randn(3, 2))


def test_views_by_strides(tmp_path):
    def forward(self, x):
        turned = (x * 2).transpose(1, 2) + 1
        windows = (x + 1).as_strided((x.shape[0], 3, 5), (24, 7, 2))
        return self.norm(x), turned.as_strided((x.shape[0], 2, 12), (24, 1, 2)), windows

    model = Module(forward, norm=nn.GroupNorm(2, 4))
    path = export(model, torch.randn(2, 4, 6), tmp_path, free={"x": {0: "batch"}})
    assert_agrees(path, model, torch.randn(3, 4, 6))


def test_layers_that_cannot_overwrite_their_input_are_a_helper(tmp_path):
    def forward(self, x):
        x = first = self.stem(x)
        for block in self.blocks:
            x = torch.relu(x + block(x))
        return {"sum": x + first.flip(0), "same": x, "again": x, "turned": x.T}

    blocks = [nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 8)) for _ in range(4)]
    model = Module(forward, stem=nn.Linear(5, 8), blocks=nn.ModuleList(blocks))
    path = export(model, torch.randn(3, 5), tmp_path)
    assert path.read_text().count("= blocks_block(") >= 3
    assert_agrees(path, model, torch.randn(8, 5))


def test_the_last_layer_of_a_loop_may_give_the_output(tmp_path):
    blocks = [nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 8)) for _ in range(5)]
    model = nn.Sequential(*blocks)
    path = export(model, torch.randn(3, 2, 8), tmp_path)
    assert "for layer in range(4):" in path.read_text()
    assert_agrees(path, model, torch.randn(2, 5, 8))


def test_names_from_the_model_stay_inert(tmp_path):
    names = "range", "scratch", "a)#-*/", "größe", "batch", "x"
    parts = {name: nn.Linear(3 + i, 4 + i) for i, name in enumerate(names)}
    model = nn.Sequential(collections.OrderedDict(parts))
    path = export(model, torch.randn(2, 3), tmp_path)
    assert_agrees(path, model, torch.randn(5, 3))


def test_what_the_model_assumes_of_sizes_is_asserted(tmp_path):
    def forward(_, x):
        return x * 2 if x.shape[1] % 2 else x[:, :2] + 1

    model = Module(forward)
    path = export(model, torch.randn(3, 4), tmp_path, free={"x": {-1: "length"}})
    assert "x: f32[3, length]" in path.read_text()
    assert_agrees(path, model, torch.randn(3, 6))
    with pytest.raises(library.Error, match="assert"):
        run(path, torch.randn(3, 5))

    model = Module(lambda _, x: x + 1 if x.shape[0] == 1 else x - 1)
    path = export(model, torch.randn(3, 4), tmp_path)
    with pytest.raises(library.Error, match="assert"):
        run(path, torch.randn(1, 4))
    x = torch.randn(1, 4)
    assert_agrees(export(model, x, tmp_path), model, x)


def test_what_cannot_be_exported_is_named(tmp_path):
    inner = Module(lambda _, x: torch.linalg.matrix_exp(x))
    x = torch.randn(3, 3)
    with pytest.raises(library.Error, match=r"aten.linalg_matrix_exp.*\(in 1\)"):
        export(nn.Sequential(nn.ReLU(), inner), x, tmp_path)
    with pytest.raises(library.Error, match=r"changes running_mean in place\n.*model.eval"):
        export(nn.BatchNorm1d(3), x, tmp_path)
    with pytest.raises(library.Error, match=r"aten.sin.default: for complex tensors \(in 0\)"):
        export(nn.Sequential(Module(lambda _, x: (x * 1j).sin().real)), x, tmp_path)
    with pytest.raises(library.Error, match="random number"):
        export(nn.Dropout(), x, tmp_path)
    with pytest.raises(library.Error, match="axis 1 of input cannot be free"):
        export(nn.Linear(3, 3), x, tmp_path, free={"input": {1: "width"}})
    with pytest.raises(ValueError, match="the inputs are input"):
        export(nn.Linear(3, 3), x, tmp_path, free={"x": {0: "batch"}})
    assert not list(tmp_path.iterdir())


def sorted_both_ways(_, x):
    return x.sort(dim=-1, descending=True, stable=True), x.sort(dim=0, stable=True), x.median(1)[0]


def test_rows_of_any_length_are_sorted(tmp_path):
    model = Module(sorted_both_ways)
    path = export(model, torch.randn(3, 9), tmp_path, free={"x": {1: "length"}})
    for length in 1, 256, 1300:
        x = torch.randn(3, length).mul(9).round()
        x[0, ::7], x[1, ::5] = torch.nan, -torch.inf
        assert_agrees(path, model, x)


def test_complex_tensors_become_pairs(tmp_path):
    def forward(self, x):
        frames = torch.stft(x, 10, 4, window=self.window, return_complex=True).mT
        return frames.abs(), torch.fft.irfft(frames.conj() * self.turns + 1j)

    model = Module(forward, window=torch.hann_window(10), turns=torch.randn(6, dtype=torch.cfloat))
    assert_agrees(export(model, torch.randn(2, 40), tmp_path), model, torch.randn(3, 27))


def test_a_mixture_of_experts_takes_any_length(tmp_path):
    transformers = pytest.importorskip("transformers")
    mixtral = transformers.models.mixtral.modeling_mixtral
    config = transformers.MixtralConfig(hidden_size=32, intermediate_size=8, num_local_experts=3)
    config._experts_implementation = "grouped_mm"
    model = mixtral.MixtralSparseMoeBlock(config).eval()
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    assert_agrees(export(model, torch.randn(2, 5, 32), tmp_path), model, torch.randn(3, 50, 32))


def test_a_model_without_weights_runs_as_its_file_says(tilec, tmp_path):
    def forward(_, x):
        return x * x.shape[1] ** -0.5 + torch.linspace(0, 1, x.shape[1])

    path, x = export(Module(forward), torch.randn(2, 3), tmp_path), torch.randn(1, 5)
    weights, output = path.with_suffix(".safetensors"), tmp_path / "output.npy"
    tilec("run", path, "--weights", weights, f"x={x.tolist()}", "--out", tmp_path)
    torch.testing.assert_close(torch.from_numpy(np.load(output)), forward(None, x))


def test_only_an_untouched_export_is_replaced(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    path = export(model, x, tmp_path)
    edited = export(model, x, tmp_path).read_text() + "# mine\n"
    path.write_text(edited)
    (tmp_path / "own.safetensors").write_bytes(b"weights")
    for name in "model", "own":
        with pytest.raises(FileExistsError):
            export(model, x, tmp_path, name=name)
    assert path.read_text() == edited and (tmp_path / "own.safetensors").read_bytes() == b"weights"


def test_the_c_program_classifies_as_pytorch_does(tilec, examples, tmp_path):
    pytest.importorskip("timm")
    example = runpy.run_path(examples / "resnet18" / "export.py")
    example["main"](tmp_path)
    weights = "resnet18.safetensors"
    tilec(
        "build", "resnet18.tile", "--weights", weights, "batch=1", "-o", "resnet18.o", cwd=tmp_path
    )
    source = examples / "resnet18" / "classify.c"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-I."]
    subprocess.run(["cc", *flags, source, "resnet18.o", "-o", "classify"], cwd=tmp_path, check=True)
    subprocess.run(["clang-tidy", "--quiet", source, "--", "-isystem."], cwd=tmp_path, check=True)

    y, x = np.mgrid[:224, :224]
    ball = (x - 100) ** 2 + (y - 120) ** 2 < 70**2
    pixels = np.where(ball[..., None], np.stack([255 - y // 4, 170 - y // 3, x // 8], -1), 235)
    pixels = pixels.astype(np.uint8)
    wider = np.pad(pixels.repeat(2, 0).repeat(2, 1), [(0, 0), (26, 26), (0, 0)])
    (tmp_path / "ball.ppm").write_bytes(b"P6\n# a ball\n500 448\n255\n" + wider.tobytes())
    command = ["./classify", weights, "labels.txt", "ball.ppm"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    with torch.no_grad():
        wanted = example["Classifier"]().eval()(torch.from_numpy(pixels)[None])["probabilities"]
    best, labels = wanted[0].topk(5), (tmp_path / "labels.txt").read_text().splitlines()
    assert [line[8:] for line in printed] == [labels[index] for index in best.indices]
    assert [float(line[:7]) for line in printed] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 20, 2, batch_first=True, bidirectional=True),
        lambda: nn.GRU(5, 20, batch_first=True, bias=False),
        lambda: nn.RNN(5, 70, nonlinearity="relu", batch_first=True),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_a_recurrent_layer_takes_any_length(tmp_path, make):
    model = make().eval()
    path = export(model, torch.randn(1, 6, 5), tmp_path)
    assert "input: f32[batch, sequence, 5]" in path.read_text()
    assert_agrees(path, model, torch.randn(3, 9, 5))


def test_pooling_leaves_short_lengths_free(tmp_path):
    model = nn.Sequential(nn.MaxPool1d(2), nn.Conv1d(3, 2, 3, stride=2, padding=1)).eval()
    path = export(model, torch.randn(2, 3, 20), tmp_path, free={"input": {2: "length"}})
    assert_agrees(path, model, torch.randn(2, 3, 5))


def test_a_shifted_sequence_may_be_short(tmp_path):
    model = Module(lambda _, x: torch.cat([torch.ones(2, 1), x[:, :-1] * 2], 1) + x)
    path = export(model, torch.randn(2, 6), tmp_path, free={"x": {1: "length"}})
    for length in 2, 1:
        assert_agrees(path, model, torch.randn(2, length))
