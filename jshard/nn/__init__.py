"""Operations that know the plan, for your own models. Outside one they are plain mathematics."""

from jshard.nn.head import cross_entropy
from jshard.nn.mixture.operation import experts
from jshard.nn.mixture.routing import Routing
from jshard.nn.self_attention import attention

__all__ = ["Routing", "attention", "cross_entropy", "experts"]
