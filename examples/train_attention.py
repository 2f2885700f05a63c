"""Train a small transformer with block-sparse attention, on a task that only attention can solve.

Each sequence packs several documents, and each document repeats a random phrase of its own. The
first time through, nothing can be predicted. After that, the model must look one phrase back, in
the same document. Every batch is packed differently, so it gets a new mask.

    python examples/train_attention.py [--device cuda] [--steps 60] [--compile]
"""

import argparse
import math

import torch
from torch import Tensor, nn

from sparsekit.attention import BlockMask, block_sparse_attention

VOCABULARY, PHRASE = 32, 12
BATCH, LENGTH, WINDOW, BLOCK = 4, 256, 32, 32
WIDTH, HEADS = 64, 2
UNPREDICTABLE = -100  # The target that `cross_entropy` ignores.


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, mask: BlockMask) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = block_sparse_attention(rotated(q), rotated(k), v, mask)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.layer = nn.Embedding(VOCABULARY, WIDTH), Layer()
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, mask: BlockMask) -> Tensor:
        return self.predict(self.layer(self.embed(tokens), mask))


def rotated(x: Tensor) -> Tensor:
    """Rotary position embedding, through which a score knows the distance between two tokens."""
    speeds = torch.linspace(0.1, 3, x.shape[3] // 2, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * speeds
    (a, b), cos, sin = x.chunk(2, 3), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], 3)


def draw_batch() -> tuple[Tensor, Tensor, BlockMask]:
    """Tokens, the token that follows each, and the mask."""
    tokens, targets, masks = [], [], []
    for _ in range(BATCH):
        ends = [*torch.randint(LENGTH, (3,)).sort().values.tolist(), LENGTH]
        lengths = [end - start for start, end in zip([0, *ends], ends, strict=False)]
        masks.append(BlockMask.documents(lengths, block_size=BLOCK))
        for length in lengths:
            text = torch.randint(VOCABULARY, (PHRASE,))[torch.arange(length + 1) % PHRASE]
            tokens.append(text[:-1])
            targets.append(text[1:].masked_fill(torch.arange(length) < PHRASE, UNPREDICTABLE))
    recent = BlockMask.sliding_window(LENGTH, WINDOW - 1, block_size=BLOCK)
    mask = BlockMask.stack(masks, "batch") & recent
    return torch.cat(tokens).view(BATCH, LENGTH), torch.cat(targets), mask


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = Model().to(options.device)
    forward = torch.compile(model, fullgraph=True) if options.compile else model
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    print(f"{draw_batch()[2]}\n\nGuessing gives a loss of {math.log(VOCABULARY):.2f}.\n")
    for step in range(1, options.steps + 1):
        tokens, targets, mask = draw_batch()
        targets = targets.to(options.device)
        logits = forward(tokens.to(options.device), mask).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0 or step == options.steps:
            right = (logits.argmax(1) == targets)[targets != UNPREDICTABLE].float().mean()
            print(f"step {step:4}  loss {loss.item():.3f}  predicted {right:.1%}")


if __name__ == "__main__":
    main()
