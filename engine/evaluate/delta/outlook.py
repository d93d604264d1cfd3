"""From counts alone: how much work a plan saves, and if little, why."""

import math

from ...graph.nodes import Node
from .cpu import reads_lists
from .plan import Kind, Plan

NON_ZERO = 0.3  # about this share of a window's values get through a ReLU
_SLOWER = 1.4  # than a tuned matrix product: lists, depthwise kernels and a dense tail
_MOST = 0.8  # of the work: a plan that has a window for this much needs no excuse
_GATE = "its gate reads the whole map, so only a network without such gates would gain"
_ONLY_ZEROS = "from there only zeros save work, so ReLU, or larger images, would help"


def values_in_flight(plan: Plan) -> float:
    return sum(plan.mean_positions(number) * stage.shape[0] for number, stage in enumerate(plan.stages))


def map_values(plan: Plan) -> int:
    return sum(math.prod(stage.shape) for stage in plan.stages)


def dense_work(plan: Plan) -> float:
    """The time of a dense pass, in multiply-adds of a tuned runtime."""
    return plan.multiply_adds(windowed=False) + 20 * map_values(plan)


def likely_speedup(plan: Plan, skips_zeros: bool) -> float:
    """From counts alone: enough to leave hopeless plans unbuilt."""
    return dense_work(plan) / delta_work(plan, skips_zeros)


def delta_work(plan: Plan, skips_zeros: bool) -> float:
    """The time of one query, as `dense_work` counts it."""
    ours = _SLOWER * plan.tail_multiply_adds + 40 * values_in_flight(plan)
    for number, stage in enumerate(plan.stages):
        work = plan.stage_multiply_adds(number, windowed=True)
        before = plan.stages[stage.sources[0]].activation if work else None
        if skips_zeros and before and before.name in ("relu", "clamp"):
            work *= NON_ZERO
        ours += _SLOWER * work if reads_lists(plan, stage) or stage.kind is Kind.DEPTHWISE else work
    return ours


def limit_of(plan: Plan) -> str:
    """Which layer ends the savings, how much of the work lies before it, and what would help. Empty if none does."""
    total = plan.multiply_adds(windowed=False) or 1
    stages = list(enumerate(plan.stages))
    if plan.tail_start:
        covered = 1 - plan.tail_multiply_adds / total
        ending = f"dense from {plan.tail_start.title} on, after {covered:.0%} of the work"
        return ending if covered >= _MOST else f"{ending}: {_advice_on(plan.tail_start)}"
    for number, stage in stages:
        area = math.prod(stage.shape[1:])
        if area > 1 and plan.mean_positions(number) == area and stage.origin:
            covered = sum(plan.stage_multiply_adds(before, windowed=False) for before in range(number)) / total
            gated = any(plan.stages[source].shape[1:] == (1, 1) for source in stage.sources)
            if not gated and likely_speedup(plan, skips_zeros=True) >= 2:
                break
            advice = _GATE if gated else _ONLY_ZEROS
            return f"a change fills the map at {stage.origin.title}, after {covered:.0%} of the work: {advice}"
    return ""


def _advice_on(node: Node) -> str:
    if node.name == "scaled_dot_product_attention" or (node.name in ("matmul", "bmm") and len(node.sources) > 1):
        return "attention mixes all positions, and only a plain vision transformer has a plan for that"
    source = node.sources[0].shape if node.sources else ()
    pools = "dim" in node.arguments and len(source) == 4 and math.prod(node.shape[1:]) <= source[1]
    if pools or node.name in ("group_norm", "instance_norm") or len(node.arguments.get("normalized_shape", ())) > 1:
        return "its statistics span the map, so one pixel changes every value: batch norm would not"
    return "it has no rule in this form, so an equal layer that has one would help"
