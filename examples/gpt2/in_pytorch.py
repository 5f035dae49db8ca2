"""PyTorch's side of the trainer gpt2.

python examples/gpt2/in_pytorch.py logits FOLDER... > examples/gpt2/reference.json
python examples/gpt2/in_pytorch.py replay FOLDER TEXT LOSSES [--context N]

`replay` trains in f32 and without dropout on the batches of a run with `--dropout 0 --losses LOSSES`,
and prints both losses.
"""

import argparse
import hashlib
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from transformers import GPT2LMHeadModel

LENGTH = KEPT = 16


def load(folder: Path) -> GPT2LMHeadModel:
    """In evaluation mode, which only turns the dropout off."""
    return GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval()


def logits(folder: Path) -> list[float]:
    net = load(folder)
    vocabulary = net.config.vocab_size
    rows = net((torch.arange(LENGTH) * 7919 % vocabulary)[None]).logits[0]
    return [round(it, 5) for it in rows[:, :: vocabulary // KEPT][:, :KEPT].flatten().tolist()]


def replay(folder: Path, text: Path, losses: Path, context: int) -> None:
    net = load(folder)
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
    args = parser.parse_args()
    if args.command == "replay":
        folder, text, losses = args.paths
        replay(folder, text, losses, args.context)
    else:
        digests = [hashlib.sha256((it / "model.safetensors").read_bytes()).hexdigest() for it in args.paths]
        print(json.dumps(dict(zip(digests, map(logits, args.paths), strict=True))))


if __name__ == "__main__":
    main()
