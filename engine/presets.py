"""The papers' sizes for each fooling attack. The command reads this without importing torch."""

TITLES = {"spoof": "SPOOF", "direct": "Direct-Fool", "cppn": "CPPN-Fool"}
PRESETS = {
    attack: {
        name: {"population": population, "generations": generations}
        for name, (population, generations) in {
            "original": (400, original),
            "extended": (1_000, 50_000),
            "mnist": (200, 200),
        }.items()
    }
    for attack, original in (("direct", 20_000), ("cppn", 5_000))
}
