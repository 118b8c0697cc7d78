"""Stage two: ATIN, which sums up ten keywords in the vector that MemeTAG learns to reconstruct."""

import torch
from torch import Tensor, nn

from memetag.models.errors import SetupError
from memetag.trainer.data.samples import Progress
from memetag.trainer.fit.fitting import optimise
from memetag.trainer.fit.tasks import Tasks, classification_loss


class Atin(nn.Module):
    """The Aggregated Tag Inference Network."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise SetupError(f"--atin-heads must divide the encoder's width, {width}.")
        self.query = nn.Parameter(torch.randn(1, 1, width))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, keywords: Tensor) -> Tensor:  # (batch, 10, width) -> (batch, width)
        query = self.query.expand(len(keywords), -1, -1)
        context, _ = self.attention(query, keywords, keywords, need_weights=False)
        aware: Tensor = self.norm(keywords + context)  # E' = LayerNorm(E + MHSA(q, E, E))
        return aware.mean(dim=1)


def fit_atin(
    keywords: Tensor, tasks: Tasks, labels: Tensor, heads: int, progress: Progress
) -> Atin:
    """Trained under a classification head of its own, which is then dropped; returned frozen."""
    width = keywords.shape[2]
    atin, head = Atin(width, heads), nn.Linear(width, sum(tasks.sizes))
    both = nn.Sequential(atin, head).to(keywords.device)

    def loss(rows: Tensor) -> Tensor:
        logits = both(keywords[rows]).split(tasks.sizes, dim=1)
        return classification_loss(logits, labels[rows], keywords.new_ones(len(rows)))

    adam = torch.optim.AdamW(both.parameters(), lr=1e-4, weight_decay=1e-4, fused=True)
    optimise("ATIN", both, adam, loss, rows=len(labels), batch=32, epochs=4, progress=progress)
    return atin
