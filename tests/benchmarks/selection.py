"""Selection against ``topk`` then ``scatter``: python -m tests.benchmarks.selection"""

import torch

from regrow.pure import OutputGroupScoreShaper, make_mask_topk_sparsity
from tests.benchmarks.timing import head, medians, ms, row, start, times

LARGE = 768 * 3072


def topk_scatter(score, sparsity):
    kept = score.shape[-1] - round(sparsity * score.shape[-1])
    return torch.zeros_like(score, dtype=torch.bool).scatter_(-1, score.topk(kept).indices, True)


def cases():
    for size in (10_000, 32_768, 262_144, LARGE, 2**24):
        for sparsity in (0.5, 0.9):
            yield f"{size:,}", torch.randn(size).abs(), sparsity
    score = torch.randn(LARGE).abs()
    yield f"{LARGE:,}", score, 0.99
    yield f"{LARGE:,}, all equal", torch.ones(LARGE), 0.9
    yield f"{LARGE:,}, 90% zeros", score * (torch.rand(LARGE) < 0.1), 0.9
    yield f"{LARGE:,}, bfloat16", score.bfloat16(), 0.9
    yield "3,072 groups of 768", score.view(-1, 768), 0.9
    yield "36,864 groups of 64", score.view(-1, 64), 0.9
    yield "589,824 groups of 4", score.view(-1, 4), 0.5


def compare(score, sparsity):
    # Several scores take turns, or the processor would learn the branches of a small one by heart.
    scores = [score, *(score[..., torch.randperm(score.shape[-1])] for _ in range(min(15, 2**19 // score.numel())))]
    shaper = OutputGroupScoreShaper(len(score)) if score.dim() > 1 else None
    assert make_mask_topk_sparsity(score, sparsity, shaper).sum() == topk_scatter(score, sparsity).sum()
    seconds = medians(
        {
            "peer": lambda: [topk_scatter(one, sparsity) for one in scores],
            "ours": lambda: [make_mask_topk_sparsity(one, sparsity, shaper) for one in scores],
        }
    )
    return seconds["peer"] / len(scores), seconds["ours"] / len(scores)


if __name__ == "__main__":
    start()
    head("Scores", "Sparsity", "topk + scatter, ms", "regrow, ms", "Speed-up")
    for name, score, sparsity in cases():
        peer, ours = compare(score, sparsity)
        row(name, sparsity, ms(peer), ms(ours), times(peer / ours))
