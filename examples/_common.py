"""The options and the pictures that the examples have in common."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive and whole, got {text}")
    return int(text)


def _device(name: str) -> torch.device:
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"must be cpu or cuda, got {name}")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("is a GPU, but torch sees none")
    return torch.device(name)


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """With ``--device``, and ``--output`` for the picture."""
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default)
    parser.add_argument("--output", type=Path, default=Path(f"out/{name}.png"))
    return parser


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"saved {path}")
