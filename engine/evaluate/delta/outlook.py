"""From counts alone: how much work a plan saves, and if little, why."""

import math

from .plan import Plan

NON_ZERO = 0.3  # about this share of a window's values get through a ReLU
_MOST = 0.8  # of the work: a plan that has a window for this much needs no excuse
_STATISTICS = "its statistics span the map, so one pixel changes every value: batch norm would not"
_GATE = "its gate reads the whole map, so only a network without such gates would gain"
_ONLY_ZEROS = "from there only zeros save work, so ReLU, or larger images, would help"
_ADVICE = {
    **dict.fromkeys(("group_norm", "instance_norm", "var", "std", "var_mean", "amax", "amin"), _STATISTICS),
    **dict.fromkeys(
        ("scaled_dot_product_attention", "matmul", "bmm", "softmax"),
        "attention mixes all positions, and only a plain vision transformer has a plan for that",
    ),
}


def values_in_flight(plan: Plan) -> float:
    return sum(plan.mean_positions(number) * stage.shape[0] for number, stage in enumerate(plan.stages))


def likely_speedup(plan: Plan, skips_zeros: bool) -> float:
    """Over a tuned dense runtime, from counts alone: enough to leave hopeless plans unbuilt."""
    stages = plan.stages
    sparse = sum(
        plan.stage_multiply_adds(number, windowed=True)
        for number, stage in enumerate(stages)
        if stage.weight is not None
        and (before := stages[stage.sources[0]].activation)
        and before.name in ("relu", "clamp")
    )
    skipped = (1 - NON_ZERO) * sparse if skips_zeros else 0
    ours = 1.4 * (plan.multiply_adds(windowed=True) - skipped) + 40 * values_in_flight(plan)
    return (plan.multiply_adds(windowed=False) + 20 * sum(math.prod(stage.shape) for stage in stages)) / ours


def limit_of(plan: Plan) -> str:
    """Which layer ends the savings, how much of the work lies before it, and what would help. Empty if none does."""
    total = plan.multiply_adds(windowed=False) or 1
    stages = list(enumerate(plan.stages))
    if plan.tail_start:
        covered = 1 - plan.tail_multiply_adds / total
        advice = _ADVICE.get(
            plan.tail_start.name, "it has no rule in this form, so an equal layer that has one would help"
        )
        ending = f"dense from {plan.tail_start.title} on, after {covered:.0%} of the work"
        return ending if covered >= _MOST else f"{ending}: {advice}"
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
