"""The cases of the Rust benchmarks in PyTorch, timed the same way. Prints one line of JSON per case.

python benches/pytorch.py norm|train [CASE ...]

The step benchmark with --pytorch, and the host cases of the train benchmark, run this by themselves, in turns
with their own sides.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
ADAPTER = torch.cuda.get_device_name() if GPU else "CPU"
ROUNDS = 11 if GPU else 3
SCALE = 1024.0

Figures = dict[str, float | int | None]
Shapes = list[list[int]]


def seconds_per_step(step: Callable[[], None], steps: int) -> float:
    """From an idle device to an idle device."""
    wait = torch.cuda.synchronize if GPU else torch.cpu.synchronize
    wait()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return (time.perf_counter() - started) / steps


def milliseconds(step: Callable[[], None]) -> float:
    seconds_per_step(step, 3)
    steps = min(max(int(0.02 / seconds_per_step(step, 1)), 1), 10)
    return round(1e3 * statistics.median(seconds_per_step(step, steps) for _ in range(ROUNDS)), 3)


def optimizer_step(shapes: Shapes, channels_last: bool) -> Callable[[], None]:
    """GradScaler with fused AdamW. Its gradients are f32, and it keeps no half copy of the weights."""

    def random(shape: list[int]) -> torch.Tensor:
        layout = torch.channels_last if channels_last and len(shape) == 4 else torch.contiguous_format
        return torch.rand(shape, device=DEVICE).contiguous(memory_format=layout)

    params = [nn.Parameter(random(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.rand_like(param)
    optimizer = torch.optim.AdamW(params, lr=1e-3, eps=1e-5, weight_decay=1e-4, fused=True)
    # The fused step unscales the gradients in place. Any other scale would drive them to subnormals.
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1.0)
    loss = torch.ones(1, device=DEVICE)

    def step() -> None:
        scaler.scale(loss)
        scaler.step(optimizer)
        scaler.update()

    return step


class Cnn(nn.Module):
    def __init__(self, group_norm: bool) -> None:
        super().__init__()
        batch, side, channels, blocks = (64, 56, 128, 8) if GPU else (16, 24, 8, 3)
        self.images = torch.rand(batch, 3, side, side, device=DEVICE)
        self.targets = torch.randint(16, [batch], device=DEVICE)
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.GroupNorm(4, channels) if group_norm else nn.Identity(),
            )
            for _ in range(blocks)
        )
        self.head = nn.Linear(channels, 16)

    def forward(self) -> torch.Tensor:
        x = self.stem(self.images).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return F.cross_entropy(self.head(x.mean([2, 3])), self.targets)


class Transformer(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        batch, length, vocabulary = (32, 512, 256) if GPU else (16, 64, 32)
        width, heads, layers = (768, 12, 6) if GPU else (32, 4, 2)
        if fused:
            batch, length, vocabulary = (8, 512, 50_257) if GPU else (2, 256, 4096)
            width, heads, layers = (768, 12, 6) if GPU else (128, 4, 2)
        dropout = 0.1 if fused else 0.0
        self.text = torch.randint(vocabulary, [batch, length], device=DEVICE)
        self.targets = torch.randint(vocabulary, [batch * length], device=DEVICE)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length, device=DEVICE)
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self) -> torch.Tensor:
        x = self.encoder(self.tokens(self.text) + self.positions.weight, self.mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), self.targets)


def normalized(into: int, out: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(into, out, size, stride, size // 2, bias=False), nn.BatchNorm2d(out))


class Bottleneck(nn.Module):
    def __init__(self, into: int, inner: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            normalized(into, inner, 1),
            nn.ReLU(inplace=True),
            normalized(inner, inner, 3, stride),
            nn.ReLU(inplace=True),
            normalized(inner, 4 * inner, 1),
        )
        self.shortcut = nn.Identity() if into == 4 * inner else normalized(into, 4 * inner, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Channels-last, which suits cuDNN's tensor cores."""

    def __init__(self) -> None:
        super().__init__()
        batch, side, classes = (64, 224, 1000) if GPU else (4, 16, 16)
        width, stages = (64, [3, 4, 6, 3]) if GPU else (8, [1, 1])
        self.images = torch.randn(batch, side, side, 3, device=DEVICE).permute(0, 3, 1, 2)
        self.targets = torch.randint(classes, [batch], device=DEVICE)
        self.layers = nn.Sequential(normalized(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        channels = width
        for stage, count in enumerate(stages):
            for block in range(count):
                self.layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])
        self.to(memory_format=torch.channels_last)

    def forward(self) -> torch.Tensor:
        return F.cross_entropy(self.layers(self.images), self.targets)


class Gpt2Block(nn.Module):
    """With PyTorch's fused attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(2, [3, self.heads, -1]).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        batch, length, vocabulary = (8, 1024, 50_257) if GPU else (2, 32, 257)
        width, heads, layers = (768, 12, 12) if GPU else (32, 2, 2)
        self.text = torch.randint(vocabulary, [batch, length], device=DEVICE)
        self.targets = torch.randint(vocabulary, [batch * length], device=DEVICE)
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        blocks = [Gpt2Block(width, heads) for _ in range(layers)]
        self.layers = nn.Sequential(nn.Dropout(0.1), *blocks, nn.LayerNorm(width))
        for matrix in (it for it in self.parameters() if it.dim() == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self) -> torch.Tensor:
        hidden = self.layers(self.tokens(self.text) + self.positions.weight)
        return F.cross_entropy(F.linear(hidden.flatten(0, 1), self.tokens.weight), self.targets)


class Projection(nn.Linear):
    """With a `rank`, its weight is frozen and it has a LoRA adapter."""

    def __init__(self, into: int, out: int, rank: int) -> None:
        super().__init__(into, out, bias=False)
        nn.init.normal_(self.weight, std=0.02)
        self.factors = nn.ParameterList(
            [torch.randn(rank, into) / into, torch.zeros(out, rank)] if rank else []
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = F.linear(x, self.weight)
        return (
            output + F.linear(2 * F.linear(x, self.factors[0]), self.factors[1]) if self.factors else output
        )


class LlamaBlock(nn.Module):
    """With PyTorch's fused attention."""

    def __init__(self, width: int, inner: int, depth: int, key_heads: int, rank: int) -> None:
        super().__init__()
        self.depth = depth
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.project = nn.ModuleList(Projection(width, it, rank) for it in [width, *[key_heads * depth] * 2])
        self.merge = Projection(width, width, rank)
        self.gate, self.up = Projection(width, inner, rank), Projection(width, inner, rank)
        self.down = Projection(inner, width, rank)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        query, key, value = (it(normed).unflatten(2, [-1, self.depth]).transpose(1, 2) for it in self.project)
        query, key = (it * cos + it.roll(self.depth // 2, 3) * sin for it in [query, key])
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """All cases but `llama` have checkpointing, and the chunked loss where PyTorch has that."""

    def __init__(self, case: str, half: torch.dtype) -> None:
        super().__init__()
        rank = 8 if case == "llama-lora" else 0
        sizes = (49_152, 576, 1536, 30, 64, 3) if GPU or rank else (4096, 128, 352, 12, 32, 4)
        vocabulary, width, inner, layers, depth, key_heads = sizes
        batch, length = (8, 1024) if GPU else (1, 32) if rank else (2, 512)
        length *= 4 if case == "llama-lean-long" else 1
        self.is_lean = case != "llama"
        # With fewer rows than columns it only costs memory.
        self.chunks = self.is_lean and hasattr(F, "linear_cross_entropy") and batch * length >= width
        self.text = torch.randint(vocabulary, [batch, length], device=DEVICE)
        self.targets = torch.randint(vocabulary, [batch * length], device=DEVICE)
        angles = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(0, depth, 2) / depth)
        angles = torch.cat([-angles, angles], 1).to(DEVICE)
        self.turns = angles.cos().to(half), angles.sin().to(half)
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(LlamaBlock(width, inner, depth, key_heads, rank) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-6)
        for name, param in self.named_parameters():
            if rank and "factors" not in name:
                param.requires_grad_(False).data = param.to(half)

    def forward(self) -> torch.Tensor:
        x = self.tokens(self.text)
        for block in self.blocks:
            x = (
                checkpoint(block, x, *self.turns, use_reentrant=False)
                if self.is_lean
                else block(x, *self.turns)
            )
        hidden = self.norm(x).flatten(0, 1)
        if self.chunks:
            options = nn.LinearCrossEntropyOptions()
            return F.linear_cross_entropy(hidden, self.tokens.weight, self.targets, options=options)
        return F.cross_entropy(F.linear(hidden, self.tokens.weight), self.targets)


class TinyEncoder(nn.Module):
    """Its step is all the host's."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        batch, length, width, heads = 2, 8, 16, 2
        self.x = torch.randn(batch, length, width, device=DEVICE)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length, device=DEVICE)
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self) -> torch.Tensor:
        return self.encoder(self.x, self.mask, is_causal=True).float().square().mean()


@dataclass
class Trainer:
    """Autocast, GradScaler for f16, and fused AdamW. The network gives its own loss, on a fixed batch."""

    net: nn.Module
    dtype: torch.dtype
    for_graph: bool = False
    caches_casts: bool = True

    def __post_init__(self) -> None:
        params = self.net.to(DEVICE).parameters()
        self.optimizer = torch.optim.AdamW(
            params, lr=1e-4, eps=1e-5, weight_decay=1e-4, fused=True, capturable=self.for_graph
        )
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=SCALE, enabled=self.dtype == torch.float16)

    def loss(self) -> torch.Tensor:
        if self.dtype == torch.float32:
            return self.net()
        with torch.autocast(DEVICE, self.dtype, cache_enabled=self.caches_casts and not self.for_graph):
            return self.net()

    def step(self) -> None:
        self.scaler.scale(self.loss()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def stepper(self) -> Callable[[], None]:
        """The step, or the replay of its CUDA graph. With a fused optimizer, the scaler reads nothing."""
        if not self.for_graph:
            return self.step
        aside = torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            for _ in range(3):
                self.step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        replay: Callable[[], None] = graph.replay
        return replay


def take_turns() -> None:
    """The first line of input is the case. Each later one is a number of steps to time."""
    case = json.loads(sys.stdin.readline())
    if "layers" in case:
        # The CPU stands in for a GPU's host. It is fastest with one thread, and without casts.
        torch.set_num_threads(1)
        dtype = torch.float16 if GPU else torch.float32
        trainer = Trainer(TinyEncoder(case["layers"]), dtype, case["graph"])
        step = trainer.stepper()
    else:
        step = optimizer_step(case["shapes"], case["channels_last"])
    print(f"{torch.__version__} on {ADAPTER}, threads: {torch.get_num_threads()}", flush=True)
    for line in sys.stdin:
        print(seconds_per_step(step, int(line)), flush=True)


def time_training(case: str, dtype: torch.dtype) -> tuple[float, int | None]:
    """Milliseconds per step, and bytes in use after a forward pass."""
    before = torch.cuda.memory_allocated()
    is_cnn = case.startswith("cnn")
    net = Cnn(case == "cnn-groupnorm") if is_cnn else Transformer(case == "transformer-fused")
    trainer = Trainer(net, dtype)
    ms = milliseconds(trainer.step)
    loss = trainer.loss()
    in_use = torch.cuda.memory_allocated() - before
    if not loss.isfinite():
        raise ArithmeticError(f"the loss of {case} is {loss.item()}")
    return ms, in_use if GPU else None


REAL_MODELS = {"resnet50": ResNet, "gpt2": Gpt2}
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def time_real_model(model: str, precision: str) -> Figures:
    """The peak comes after cuDNN's trials. It includes the batch, the weights and the optimizer's state."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    is_captured = precision == "captured"
    trainer = Trainer(REAL_MODELS[model](), DTYPES["f16" if is_captured else precision], is_captured and GPU)
    first_loss = trainer.loss().item()
    step = trainer.stepper()
    step()
    torch.cuda.empty_cache()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    figures: Figures = {
        "ms": milliseconds(step),
        "peak_bytes": torch.cuda.max_memory_allocated() - before if GPU else None,
        "reserved_bytes": torch.cuda.max_memory_reserved() if GPU else None,
        "parameters": sum(it.numel() for it in trainer.net.parameters()),
    }
    last_loss = trainer.loss().item()
    if not last_loss < first_loss:
        raise ArithmeticError(f"the loss of {model} went from {first_loss} to {last_loss}")
    return figures | {"first_loss": round(first_loss, 3), "last_loss": round(last_loss, 3)}


def peak_on_cpu(trainer: Trainer) -> int:
    """The weights and the optimizer's state, and the most that the allocator adds to them in a step."""
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.step()
    events = [it for it in profile.profiler.kineto_results.events() if it.name() == "[memory]"]
    changes = (it.nbytes() for it in sorted(events, key=lambda it: it.start_ns()))
    state = (it for moments in trainer.optimizer.state.values() for it in moments.values())
    return int(sum(it.nbytes for it in [*trainer.net.parameters(), *state]) + max(accumulate(changes)))


LLAMAS = ["llama", "llama-lean", "llama-lean-long", "llama-lora"]


def time_llama(case: str) -> Figures:
    """In f16 on a GPU, as ours is. The CPU has fused kernels for bf16."""
    torch.cuda.empty_cache()
    before, half = torch.cuda.memory_allocated(), torch.float16 if GPU else torch.bfloat16
    # The cache would hold a half copy of every weight through the whole forward pass.
    trainer = Trainer(Llama(case, half), half, caches_casts=case == "llama")
    trainer.step()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    ms = milliseconds(trainer.step)
    peak = torch.cuda.max_memory_allocated() - before if GPU else peak_on_cpu(trainer)
    return {"ms": ms, "peak_bytes": peak, "chunked_loss": trainer.net.chunks}


def time_cross_entropy() -> Figures:
    """Forward and backward from f16 logits, which autocast widens."""
    rows, classes = (4096, 50_257) if GPU else (512, 4096)
    logits = torch.randn(rows, classes, device=DEVICE).half().requires_grad_()
    targets = torch.randint(classes, [rows], device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE, torch.float16):
            loss = F.cross_entropy(logits, targets)
        torch.autograd.grad(loss * SCALE, logits)

    return {"ms": milliseconds(step)}


def time_train(case: str) -> Figures:
    if case == "cross-entropy":
        return time_cross_entropy()
    if case in LLAMAS:
        return time_llama(case)
    if (model := case.split("-")[0]) in REAL_MODELS:
        return time_real_model(model, case.removeprefix(f"{model}-"))
    ms, in_use = time_training(case, torch.float16)
    f32_ms, f32_in_use = time_training(case, torch.float32)
    return {"ms": ms, "f32_ms": f32_ms, "bytes": in_use, "f32_bytes": f32_in_use}


NORM_SHAPES = {
    "resnet": [32, 64, 28, 28],
    "stem": [8, 3, 224, 224],
    "deep": [32, 2048, 7, 7],
    "mlp": [512, 1024],
    "resnet-channels-last": [32, 64, 28, 28],
}
ROW_NORMS = {"layer-norm": nn.LayerNorm, "rms-norm": nn.RMSNorm}
ROW_SHAPE = [32, 512, 768] if GPU else [8, 256, 768]


def time_norm(case: str) -> Figures:
    """Forward and backward, with a multiplication and a sum as the loss. BatchNorm has f32 parameters."""
    name = case.removesuffix("-f16")
    shape = NORM_SHAPES.get(name, ROW_SHAPE)
    dtype = torch.float16 if case.endswith("-f16") else torch.float32
    layout = torch.channels_last if "channels-last" in case else torch.contiguous_format
    x, upstream = (torch.rand(shape, device=DEVICE).to(dtype, memory_format=layout) for _ in range(2))
    if name in ROW_NORMS:
        norm = ROW_NORMS[name](shape[-1], eps=1e-5, device=DEVICE, dtype=dtype)
    else:
        norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1], device=DEVICE)
    wanted = [x.requires_grad_(), *norm.parameters()]

    def step() -> None:
        torch.autograd.grad((norm(x) * upstream).sum(), wanted)

    return {"ms": milliseconds(step)}


BENCHMARKS: dict[str, tuple[Callable[[str], Figures], list[str]]] = {
    "norm": (time_norm, [case + suffix for suffix in ["", "-f16"] for case in [*NORM_SHAPES, *ROW_NORMS]]),
    "train": (
        time_train,
        ["transformer", "cnn", "cnn-groupnorm", "transformer-fused", "cross-entropy", *LLAMAS]
        + [f"{model}-{dtype}" for model in REAL_MODELS for dtype in [*DTYPES, "captured"]],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("cases", nargs="*")
    args = parser.parse_args()
    measure, cases = BENCHMARKS[args.benchmark]
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()!r}; the cases are {', '.join(cases)}")

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    # Burn's f32 products are TF32 wherever the GPU has that.
    torch.backends.cuda.matmul.allow_tf32 = True
    about = {"adapter": ADAPTER, "pytorch": torch.__version__, "large": GPU}
    for case in args.cases or cases:
        print(json.dumps({"case": case} | measure(case) | about), flush=True)


if __name__ == "__main__":
    take_turns() if sys.argv[1:] == ["turns"] else main()
