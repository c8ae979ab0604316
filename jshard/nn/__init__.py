"""Operations that know the plan, for your own models. Outside one they are plain mathematics."""

from jshard.nn.head import cross_entropy
from jshard.nn.mixture.matrices import ExpertMatrix
from jshard.nn.mixture.operation import experts, routed_experts
from jshard.nn.mixture.routing import Routing, rebalanced, route
from jshard.nn.recurrence.convolution import short_convolution
from jshard.nn.recurrence.operation import linear_attention
from jshard.nn.self_attention import attention

__all__ = [
    "ExpertMatrix",
    "Routing",
    "attention",
    "cross_entropy",
    "experts",
    "linear_attention",
    "rebalanced",
    "route",
    "routed_experts",
    "short_convolution",
]
