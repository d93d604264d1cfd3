"""The papers' sizes for each fooling attack. The command reads this without importing torch."""

TITLES = {"spoof": "SPOOF", "direct": "Direct-Fool", "cppn": "CPPN-Fool"}
_SHARED = {
    "extended": {"population": 1_000, "generations": 50_000},
    "mnist": {"population": 200, "generations": 200},
}
PRESETS = {
    "direct": {"original": {"population": 400, "generations": 20_000}} | _SHARED,
    "cppn": {"original": {"population": 400, "generations": 5_000}} | _SHARED,
}
