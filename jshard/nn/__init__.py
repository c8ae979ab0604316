"""Operations that know the plan, for your own models. Outside one they are plain mathematics."""

from jshard.nn.head import cross_entropy
from jshard.nn.self_attention import attention

__all__ = ["attention", "cross_entropy"]
