"""A small transformer on the text of Python's own reference manual, a byte at a time."""

import time
from pydoc_data.topics import topics

import torch
from torch import nn

from updaters.interop import torch as ut

CONTEXT, BATCH, WIDTH = 64, 16, 96
TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
TRAINING, HELD_OUT = TEXT.tensor_split([len(TEXT) * 19 // 20])


class Transformer(nn.Module):
    def __init__(self, depth=2, width=WIDTH):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, windows):
        """The loss of predicting each byte from those before it."""
        x = self.embedding(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = self.head(self.norm(x)).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def windows_of(text, count, generator):
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)]


def train(config, steps, seed=0, dtype=torch.float32, checks=10, spikes=0, **options):
    """Yields the step, the seconds of training so far, and the loss on held-out text.

    In a share `spikes` of the steps, the batch is noise and the loss 100 times as large.
    """
    torch.manual_seed(seed)
    optimizer = ut.Optimizer(model := Transformer().to(dtype), config, **options)
    batches, seconds = torch.Generator().manual_seed(seed), 0.0
    held_out = windows_of(HELD_OUT, 128, torch.Generator().manual_seed(0))
    for step in range(1, steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        batch, is_spike = windows_of(TRAINING, BATCH, batches), torch.rand(()) < spikes
        (100 * model(torch.randint_like(batch, 128)) if is_spike else model(batch)).backward()
        optimizer.step()
        seconds += (time.perf_counter() - start) * (step > 1)  # the first one loads the kernels
        if step % max(steps // checks, 1) == 0:
            with torch.no_grad():
                yield step, seconds, model(held_out).item()
