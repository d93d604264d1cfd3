import pytest

from engine import SpoofError, hierarchy
from engine.models.labels import imagenet_labels, imagenet_synsets
from engine.models.same_classes import first_difference, imagenet_offset

PUBLISHED = {
    "organism": 410, "animal": 398, "vertebrate": 337, "mammal": 218, "canine": 130, "bird": 59, "arthropod": 47,
    "reptile": 36, "feline": 13, "artifact": 522,
}  # fmt: skip


def test_the_collections_have_the_published_sizes():
    assert {name: len(hierarchy.classes(name)) for name in PUBLISHED} == PUBLISHED
    assert hierarchy.classes("n02120997") == hierarchy.classes("Felid") == list(range(281, 294))


def test_ancestors_and_distances():
    assert hierarchy.lowest_common_ancestor("golden retriever", "Labrador retriever").name == "retriever"
    assert hierarchy.lowest_common_ancestor("lion", "n02114367").name == "carnivore"
    # lion, big cat, feline, carnivore, canine, wolf, timber wolf
    assert [hierarchy.distance(*pair) for pair in ((207, 207), (207, 208), ("lion", "timber wolf"))] == [0, 2, 6]
    # The nearer way is through their second parent, "domestic animal".
    assert hierarchy.lowest_common_ancestor("tabby", "pug").name == "domestic animal"
    assert [found.name for found in hierarchy.collections("lion")[:3]] == ["big cat", "feline", "carnivore"]


def test_a_name_of_two_synsets_or_none_is_refused():
    with pytest.raises(SpoofError, match=r"n04530566.*n04531098"):
        hierarchy.classes("vessel")
    with pytest.raises(SpoofError, match="did you mean canine"):
        hierarchy.classes("canin")
    with pytest.raises(SpoofError, match="at most 999"):
        hierarchy.distance(0, 1000)


def test_spellings_of_the_same_classes_are_told_from_other_classes():
    from torchvision.models import ResNet50_Weights

    ours = list(imagenet_labels())
    for spelled in (ResNet50_Weights.DEFAULT.meta["categories"], list(imagenet_synsets()), [n.upper() for n in ours]):
        assert first_difference(ours, spelled) is None
    assert first_difference(["grey whale", "T-shirt"], ["gray_whale", "t shirt"]) is None
    assert "class 0" in first_difference(["tiger", "tiger cat"], ["tiger cat", "tiger"])
    for first, second in (
        ("cat", "car"),
        ("normal", "abnormal"),
        ("dog", "hot dog"),
        ("with", "without"),
        ("type A", "type C"),
    ):
        assert "class 1" in first_difference(["fish", first], ["fish", second])
    assert "class 0" in first_difference(ours, sorted(ours))
    assert "1,001" in first_difference(ours, [*ours, "fooling"])
    assert [imagenet_offset(names) for names in (ours, ["background", *ours], [*ours, "fooling"], sorted(ours))] == [
        0,
        1,
        0,
        None,
    ]
