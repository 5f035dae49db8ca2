"""PyTorch's side of the trainers gpt2 and llama.

python examples/pretrained/in_pytorch.py logits FOLDER... > examples/pretrained/reference.json
python examples/pretrained/in_pytorch.py replay FOLDER TEXT LOSSES [--context N] [--lora RANK] [--seed N]

`replay` trains in f32 and without dropout on the batches of a run with `--dropout 0 --losses LOSSES`,
and prints both losses.
"""

import argparse
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import nn
from transformers import AutoModelForCausalLM

LENGTH = KEPT = 16


def load(folder: Path) -> nn.Module:
    """In evaluation mode, which only turns the dropout off."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def logits(folder: Path) -> list[float]:
    net = load(folder)
    vocabulary = net.config.vocab_size
    rows = net((torch.arange(LENGTH) * 7919 % vocabulary)[None]).logits[0]
    return [round(it, 5) for it in rows[:, :: vocabulary // KEPT][:, :KEPT].flatten().tolist()]


def first_factors(seed: int) -> Iterator[float]:
    """The numbers of `FirstFactors` in the trainer llama."""
    for count in itertools.count((seed << 40) + 1):
        word = count * 0x9E3779B97F4A7C15 % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        yield (word >> 40) / 2**23 - 1


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, numbers: Iterator[float]) -> None:
        super().__init__()
        first = torch.tensor(list(itertools.islice(numbers, base.in_features * rank)))
        self.base = base
        self.a = nn.Parameter(first.view(-1, rank) / base.in_features**0.5)
        self.b = nn.Parameter(torch.zeros(rank, base.out_features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + 2 * x @ self.a @ self.b


def adapt(net: nn.Module, rank: int, seed: int) -> None:
    numbers = first_factors(seed)
    for name, layer in list(net.requires_grad_(False).named_modules()):
        if name.endswith("_proj"):
            net.set_submodule(name, Adapted(layer, rank, numbers))


def replay(net: nn.Module, folder: Path, text: Path, losses: Path, context: int) -> None:
    tokens = torch.tensor(
        Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text("utf-8-sig")).ids
    )
    groups = [
        {"params": [it for it in net.parameters() if (it.dim() > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in [True, False]
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-5)
    worst = 0.0
    for step in map(json.loads, losses.read_text().splitlines()):
        windows = torch.stack([tokens[at * context :][: context + 1] for at in step["samples"]])
        loss = F.cross_entropy(net(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())
        worst = max(worst, abs(step["loss"] / loss.item() - 1))
        print(f"step {step['step']}: {step['loss']:.4f} against PyTorch's {loss.item():.4f}", flush=True)
        if step["learning_rate"] is None:
            print("  which the run skipped")
            continue
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = step["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
    print(f"the largest difference is {worst:.3%}, with PyTorch {torch.__version__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["logits", "replay"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--lora", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.command == "replay":
        folder, text, losses = args.paths
        net = load(folder)
        if args.lora:
            adapt(net, args.lora, args.seed)
        replay(net, folder, text, losses, args.context)
    else:
        digests = [hashlib.sha256((it / "model.safetensors").read_bytes()).hexdigest() for it in args.paths]
        print(json.dumps(dict(zip(digests, map(logits, args.paths), strict=True))))


if __name__ == "__main__":
    main()
