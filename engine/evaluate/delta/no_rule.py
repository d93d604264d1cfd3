"""How a rule declines."""


class NoRule(Exception):
    """This use of the operation has no delta rule. Raised before any stage is changed, perhaps with its node."""
