"""The head and its cross-entropy in PyTorch, in chunks, so that the logits never exist whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from jshard.scripts.bench.peers.common import chunk_tokens
from jshard.scripts.bench.peers.torch_split import Split


def make_head_loss(
    vocabulary: int, scale: float, split: Split, compiled: Callable[..., Any]
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]:
    """`scale` times the mean next-token loss, from the features, the head and the tokens.

    Under tensor parallelism the head has this process's share of the vocabulary, and the gradient
    of the features is a partial sum.
    """
    chunk_loss = compiled(functools.partial(_cross_entropy, vocabulary, split))

    def head_loss(x: torch.Tensor, head: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        targets = functional.pad(tokens[:, 1:], (0, 1), value=-1).flatten()
        weights = (targets >= 0) * (scale / (tokens.numel() - len(tokens)))
        return _HeadLoss.apply(x.flatten(0, 1), head.to(x.dtype), targets, weights, chunk_loss)

    return head_loss


def _cross_entropy(
    vocabulary: int,
    split: Split,
    logits: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A chunk's weighted loss, and its gradient by the logits. Two numbers a token are shared."""
    ids = torch.arange(logits.shape[1], device=logits.device) + split.rank * logits.shape[1]
    # Not minus infinity, since a process may hold nothing but padding.
    wide = logits.float().masked_fill(ids >= vocabulary, torch.finfo(torch.float32).min)
    is_target = ids == targets[:, None]
    shares = split.stack(torch.stack([wide.logsumexp(1), torch.where(is_target, wide, 0).sum(1)]))
    normalizer, target_logit = shares[:, 0].logsumexp(0), shares[:, 1].sum(0)
    gradient = ((wide - normalizer[:, None]).exp() - is_target.float()) * weights[:, None]
    return ((normalizer - target_logit) * weights).sum(), gradient.to(logits.dtype)


class _HeadLoss(torch.autograd.Function):
    """Both gradients are taken while a chunk's logits last, so no matmul is done twice."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, head, targets, weights, chunk_loss = inputs
        size = chunk_tokens(len(x), len(head))
        by_x, by_head, losses = torch.empty_like(x), torch.empty_like(head), []
        for start in range(0, len(x), size):
            chunk = slice(start, start + size)
            loss, by_logits = chunk_loss(x[chunk] @ head.T, targets[chunk], weights[chunk])
            torch.mm(by_logits, head, out=by_x[chunk])
            by_head.addmm_(by_logits.T, x[chunk], beta=int(start > 0))  # Beta 0 reads nothing.
            losses.append(loss)
            del by_logits
        ctx.save_for_backward(by_x, by_head)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(gradient * cotangents[0] for gradient in ctx.saved_tensors), None, None, None
