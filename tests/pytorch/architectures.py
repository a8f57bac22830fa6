"""Shallow versions of real architectures, with random weights.

Each takes a width, and gives a model and a function that makes its inputs for a batch and a length.
The length counts tokens, or an image's side in units of 8 pixels.
"""

import torch
import transformers
from torch import nn
from torch.nn import functional

WORDS = 997


def configured(kind, auto="AutoModel", **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, auto).from_config(config)


def layers(width, count=1):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": count}
    return sizes | {"num_attention_heads": max(4, width // 64)}


def words(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None] % 4
    return {"input_ids": torch.randint(3, WORDS, (batch, length)), "attention_mask": mask.long()}


def sentence_pairs(batch, length):
    return words(batch, length) | {
        "decoder_input_ids": torch.randint(3, WORDS, (batch, length - 3))
    }


def labelled_words(batch, length):
    inputs = words(batch, length)
    return inputs | {"labels": inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)}


def pictures(name, side=None):
    return lambda batch, length: {name: torch.randn(batch, 3, *[side or 8 * length] * 2)}


def encoder(kind, **more):
    return lambda width: (configured(kind, vocab_size=WORDS, **layers(width) | more), words)


def decoder(kind, **more):
    tokens = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}

    def make(width):
        sizes = layers(width) | tokens | {"use_cache": False} | more
        model = configured(kind, "AutoModelForCausalLM", **sizes)
        model.loss_type = "ForCausalLM"  # or GPT-2 warns, which breaks its graph
        return model, labelled_words

    return make


def t5(width):
    sizes = {"d_model": width, "d_ff": 3 * width, "d_kv": 64, "num_heads": max(2, width // 64)}
    sizes |= {"num_layers": 1, "feed_forward_proj": "gated-gelu", "use_cache": False}
    return configured("t5", "AutoModelForSeq2SeqLM", vocab_size=WORDS, **sizes), sentence_pairs


def bart(width):
    sizes = {"d_model": width, "vocab_size": WORDS, "use_cache": False}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_ffn_dim": 3 * width, f"{side}_attention_heads": 4}
    return configured("bart", **sizes), sentence_pairs


def clip(width):
    text = layers(width) | {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"max_position_embeddings": 512}
    model = configured("clip", text_config=text, vision_config=layers(width))
    return model, lambda *sizes: words(*sizes) | pictures("pixel_values", 224)(*sizes)


def whisper(width):
    sizes = {"d_model": width, "encoder_ffn_dim": 3 * width, "encoder_attention_heads": 4}
    model = configured(
        "whisper", encoder_layers=1, decoder_layers=0, max_source_positions=15, **sizes
    )
    return model.encoder, lambda batch, _: {"input_features": torch.randn(batch, 80, 30)}


def wav2vec2(width):
    sizes = {"conv_dim": [width] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 2]}
    sizes |= {"num_conv_pos_embeddings": 32, "apply_spec_augment": False, "layerdrop": 0.0}
    model = configured("wav2vec2", **layers(width), **sizes)
    return model, lambda batch, length: {"input_values": torch.randn(batch, 80 * length)}


def vision(kind, side=None, **more):
    return lambda width: (configured(kind, **more), pictures("pixel_values", side))


def vit(width):
    return configured("vit", image_size=32, patch_size=8, **layers(width)), pictures(
        "pixel_values", 32
    )


def from_timm(name, parts, side=None):
    """The stem and the first blocks, which have every kind of layer that the rest have."""

    def make(_):
        import timm

        return nn.Sequential(*parts(timm.create_model(name))), pictures("input", side)

    return make


class UNet(nn.Module):
    """As diffusion models have them."""

    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.time, self.down = nn.Linear(32, width), nn.Conv2d(width, width, 3, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(8, n * width), nn.SiLU(), nn.Conv2d(n * width, width, 3, padding=1)
            )
            for n in (1, 3)
        )
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.up = nn.ConvTranspose2d(width, width, 4, 2, 1)

    def forward(self, x, t):
        angles = t[:, None] * torch.exp(-torch.arange(16, device=t.device, dtype=t.dtype) / 4)
        x = self.first(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        low = self.down(x + self.blocks[0](x))
        cells = functional.avg_pool2d(low, 2).flatten(2).mT
        seen = self.attention(cells, cells, cells, need_weights=False)[0]
        seen = seen.mT.unflatten(2, [size // 2 for size in low.shape[2:]])
        low = low + functional.interpolate(seen, scale_factor=2.0, mode="bilinear")
        joined = torch.cat([x, self.up(low), functional.interpolate(low, scale_factor=2.0)], 1)
        return self.last(self.blocks[1](joined))


def unet(width):
    return UNet(width // 4), lambda b, n: pictures("x")(b, n // 2) | {"t": torch.rand(b)}


def restyler(width):
    c = width // 8
    model = nn.Sequential(
        *(
            nn.ReflectionPad2d(3),
            nn.Conv2d(3, c, 7),
            nn.InstanceNorm2d(c, affine=True),
            nn.PReLU(c),
        ),
        *(nn.Conv2d(c, 4 * c, 3, padding=2, dilation=2), nn.PixelShuffle(2), nn.Mish()),
        *(
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(c, 3, 5, padding="same", padding_mode="replicate"),
            nn.Tanh(),
        ),
    )
    return model, pictures("input")


def video(width):
    c = width // 8
    model = nn.Sequential(
        *(nn.Conv3d(3, c, (3, 5, 5), (1, 2, 2), (1, 2, 2)), nn.BatchNorm3d(c), nn.ReLU()),
        *(nn.MaxPool3d(2), nn.Conv3d(c, 2 * c, 3, padding=1), nn.AdaptiveAvgPool3d(1)),
    )
    return model, lambda batch, length: {"input": torch.randn(batch, 3, 8, 4 * length, 4 * length)}


class Detector(nn.Module):
    """A YOLO's blocks, with attention over channels and over pixels, and a warp by optical flow."""

    def __init__(self, width):
        super().__init__()
        self.stem, self.inner = nn.Conv2d(12, width, 1), nn.Conv2d(width // 2, width // 2, 3, 1, 1)
        self.squeeze, self.look = nn.Conv2d(2 * width, 2 * width, 1), nn.Conv2d(2, 1, 7, 1, 3)
        self.flow = nn.Conv2d(2 * width, 2, 3, 1, 1)

    def forward(self, x):
        x = torch.cat([x[..., i::2, j::2] for i in range(2) for j in range(2)], 1)
        a, b = functional.hardswish(self.stem(x)).chunk(2, 1)
        x = torch.cat([a, b, b + self.inner(b), functional.max_pool2d(b, 5, 1, 2)], 1)
        x = x * self.squeeze(functional.adaptive_max_pool2d(x, 1)).sigmoid()
        x = x * self.look(torch.cat([x.mean(1, True), x.amax(1, True)], 1)).sigmoid()
        grid = self.flow(x).tanh().permute(0, 2, 3, 1)
        return functional.grid_sample(x, grid, align_corners=False)


def detector(width):
    return Detector(width // 8), pictures("x")


class Recurrent(nn.Module):
    """Dynamo traces the cells, though not `nn.LSTM` and `nn.GRU`."""

    def __init__(self, width):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(width, width), nn.GRUCell(width, width)

    def forward(self, x):
        first, second, outputs = None, None, []
        for step in x.unbind(1):
            first = self.lstm(step, first)
            outputs.append(second := self.gru(first[0], second))
        return torch.stack(outputs, 1)


def recurrent(width):
    return Recurrent(width), lambda batch, _: {"x": torch.randn(batch, 3, width)}


class Recommender(nn.Module):
    """DLRM."""

    def __init__(self, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(WORDS, 64, mode=x) for x in ("sum", "mean"))
        self.bottom = nn.Sequential(nn.Linear(13, width), nn.ReLU(), nn.Linear(width, 64))
        self.top = nn.Sequential(nn.Linear(67, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, dense, ids, offsets, clicked):
        x = self.bottom(dense)
        features = torch.stack([x, *(table(ids, offsets) for table in self.tables)], 1)
        rows, columns = torch.tril_indices(3, 3, -1, device=x.device)
        logits = self.top(torch.cat([x, (features @ features.mT)[:, rows, columns]], 1))[:, 0]
        return logits, functional.binary_cross_entropy_with_logits(logits, clicked)


def dlrm(width):
    def inputs(batch, length):
        rows = batch * length
        offsets = torch.randint(5 * rows, (rows,)).sort().values
        given = {"dense": torch.randn(rows, 13), "ids": torch.randint(WORDS, (5 * rows,))}
        return given | {"offsets": offsets - offsets[0], "clicked": torch.rand(rows).round()}

    return Recommender(width), inputs


class GraphAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project, self.score = nn.Linear(width, width), nn.Linear(2 * width, 1)

    def forward(self, x, edges):
        (source, target), x = edges, self.project(x)
        scores = functional.leaky_relu(self.score(torch.cat([x[source], x[target]], 1)))[:, 0]
        zeros = scores.new_zeros(len(x))
        top = zeros.scatter_reduce(0, target, scores.detach(), "amax", include_self=False)
        weights = (scores - top[target]).exp().to(x.dtype)
        weights = weights / zeros.index_add(0, target, weights)[target]
        return functional.elu(
            torch.zeros_like(x).index_add(0, target, weights[:, None] * x[source])
        )


def graph_attention(width):
    def inputs(batch, length):
        nodes = batch * length
        return {"x": torch.randn(nodes, width), "edges": torch.randint(nodes, (2, 6 * nodes))}

    return GraphAttention(width), inputs


GROUPED = {"num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 2} | GROUPED
ARCHITECTURES = {
    "bert": encoder("bert"),
    "deberta": encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "modernbert": encoder("modernbert", num_hidden_layers=2, local_attention=8, pad_token_id=0),
    "gpt2": decoder("gpt2"),
    "llama": decoder("llama", **GROUPED),
    "qwen3": decoder("qwen3", **GROUPED),
    "gemma2": decoder("gemma2", sliding_window=8, attn_implementation="eager", **GROUPED),
    "neox": decoder("gpt_neox"),
    "bloom": decoder("bloom"),
    "mixtral": decoder("mixtral", num_local_experts=4, **EXPERTS),
    "mamba2": lambda width: decoder(
        "mamba2", num_heads=width // 32, n_groups=1, chunk_size=8, state_size=16
    )(width),
    "mamba": decoder("mamba"),
    "t5": t5,
    "bart": bart,
    "clip": clip,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "vit": vit,
    "swin": vision("swin", 112, image_size=112, depths=[2, 1], num_heads=[3, 6]),
    "convnext": vision("convnextv2", num_stages=2, depths=[1, 1], hidden_sizes=[96, 192]),
    "segformer": vision("segformer", num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[32, 64]),
    "resnet": vision("resnet", depths=[1, 1], hidden_sizes=[32, 48]),
    "mobilenet": from_timm("mobilenetv2_100", lambda m: (m.conv_stem, m.bn1, m.blocks[:2])),
    "efficientnet": from_timm(
        "tf_efficientnet_b0",
        lambda m: (m.conv_stem, m.bn1, m.blocks[0], m.blocks[1][0], m.blocks[2][0]),
    ),
    "regnet": from_timm("regnety_008", lambda m: (m.stem, m.s1)),
    "densenet": from_timm(
        "densenet121",
        lambda m: (m.features[:3], *list(m.features.denseblock1.values())[:1], nn.AvgPool2d(2)),
    ),
    "unet": unet,
    "restyler": restyler,
    "video": video,
    "detector": detector,
    "recurrent": recurrent,
    "dlrm": dlrm,
    "graph_attention": graph_attention,
}
