import colorsys
import math

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

import engine
from benches.elites import grown_genomes
from engine import Genomes, SpoofError, _native
from engine.attacks.map_elites.direct import mutation_rate
from engine.kernels.cpu import thread_pool
from engine.kernels.elites import cppn
from engine.kernels.elites.breed import TOP_GENE, Variation, breed_, breed_reference, levels_of
from engine.kernels.elites.genomes import MAX_LINKS, MAX_NODES, mutate_genomes_
from engine.kernels.elites.replace import select_elites_, select_elites_reference_

CPU = torch.device("cpu")


def assert_polynomial(deltas):
    """Kolmogorov-Smirnov against the inverse of δ = (2u)^(1/16) − 1, mirrored; p = 0.001."""
    deltas = deltas.double().sort().values
    u = torch.where(deltas < 0, (1 + deltas) ** 16 / 2, 1 - (1 - deltas) ** 16 / 2)
    assert (u - torch.linspace(0, 1, len(u))).abs().max() < 1.95 / math.sqrt(len(u)) + 0.001


@pytest.mark.parametrize("genes", [0, 9001])
def test_selection_matches_its_reference(device, genes):
    fitness, best = (
        torch.randint(900, (1500, 7)).double(),
        torch.tensor([-math.inf, 0, 899, 1e9, 5, math.inf, -1]).double(),
    )
    fitness[::3, 1], fitness[:, 6] = math.nan, math.nan
    offspring, archive = (torch.randint(999, (count, genes), dtype=torch.int16) for count in (1500, 7))
    ours = [tensor.to(device, copy=True) for tensor in (fitness, best, offspring, archive)]
    assert torch.equal(select_elites_(*ours).cpu(), select_elites_reference_(fitness, best, offspring, archive))
    assert torch.equal(ours[1].cpu(), best)
    assert torch.equal(ours[3].cpu(), archive)


def assert_breeds_as_the_reference(device, shape, dtype, layout, generation):
    archive = torch.randint(TOP_GENE + 1, (4, math.prod(shape)), dtype=torch.int16)
    parents, variation = torch.tensor([3, 0, 3]), Variation(2**40 + 1, 5, generation, 2**32 // 5)
    palette = (200 * torch.rand(shape[0], 256)).to(dtype)
    offspring, images = (
        torch.empty_like(archive[:3], device=device),
        torch.empty(3, *shape, dtype=dtype, device=device, memory_format=layout),
    )
    breed_(thread_pool(), archive.to(device), parents.to(device), offspring, images, palette.to(device), variation)
    expected = breed_reference(archive, parents, variation)
    assert torch.equal(offspring.cpu(), expected)
    colours = palette[torch.arange(shape[0]).view(-1, 1, 1), levels_of(expected).view(3, *shape).long()]
    assert torch.equal(images.cpu(), colours)


@pytest.mark.parametrize("generation", [0, 7])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((3, 37, 31), torch.float32, torch.channels_last),
        ((2, 5, 1), torch.float16, torch.contiguous_format),
        ((1, 1, 1), torch.uint8, torch.channels_last),
    ],
)
def test_breeding_matches_its_reference(device, shape, dtype, layout, generation):
    assert_breeds_as_the_reference(device, shape, dtype, layout, generation)


@pytest.mark.parametrize("instructions", _native.instruction_sets())
def test_every_build_breeds_alike(instructions, monkeypatch):
    monkeypatch.setenv("SPOOF_SIMD", instructions)
    assert_breeds_as_the_reference(CPU, (3, 111, 113), torch.float32, torch.contiguous_format, 1)


def test_direct_mutation_has_the_published_distribution():
    archive, offspring = (
        torch.full((1, 400_000), TOP_GENE // 2, dtype=torch.int16),
        torch.empty(1, 400_000, dtype=torch.int16),
    )
    arguments = (thread_pool(), archive, torch.tensor([0]), offspring, None, torch.zeros(1, 256))
    breed_(*arguments, Variation(0, 0, 1, int(0.1 * 2**32)))
    moves = (offspring - archive)[offspring != archive] / TOP_GENE
    assert len(moves) / 400_000 == pytest.approx(0.1, abs=0.002)
    assert_polynomial(moves)
    breed_(*arguments, Variation(0, 0, 0, 1))
    assert (offspring.sort().values / TOP_GENE - torch.linspace(0, 1, 400_000)).abs().max() < 0.004
    assert [mutation_rate(g, 1000) for g in (0, 999, 1000, 2000, 9000)] == [0.1, 0.1, 0.05, 0.025, 0.001]


def children_of(parent, count, generation=1):
    offspring = Genomes.blank(count, parent.outputs)
    mutate_genomes_(thread_pool(), parent, torch.zeros(count, dtype=torch.int64), offspring, 0, generation)
    return offspring


def genome(outputs, activations, edges):
    made = Genomes.blank(1, outputs)
    made.nodes[0], made.links[0] = 4 + len(activations), len(edges)
    made.activations[0, 4 : 4 + len(activations)] = torch.tensor(activations)
    for array, column in zip((made.sources, made.targets, made.weights), zip(*edges, strict=True), strict=True):
        array[0, : len(edges)] = torch.tensor(column)
    return made


def test_cppn_mutation_has_the_published_probabilities():
    # Forty hidden nodes with no links, so that a change in each count shows which operators ran.
    parent = genome(1, [0] * 41, [(source, 4, 0.0) for source in range(4)])
    children = children_of(parent, 40_000)
    nodes = children.nodes - parent.nodes
    assert [(nodes == change).float().mean().item() for change in (1, -1)] == pytest.approx(
        [0.5 * 0.8, 0.5 * 0.2], abs=0.01
    )
    links = (children.links - parent.links)[nodes == 1].float()  # split, and no node deleted
    assert [(links == change).float().mean().item() for change in (2, 0)] == pytest.approx(
        [0.5 * 0.7, 0.5 * 0.3], abs=0.012
    )
    assert (children.activations[:, 4] != 0).float().mean().item() == pytest.approx(0.1 * 3 / 4, abs=0.005)
    intact = children[
        (children.links == 4)
        & (children.targets[:, :4] == 4).all(1)
        & (children.sources[:, :4] == torch.arange(4)).all(1)
    ]
    weights = intact.weights[:, :4].flatten()
    assert (weights != 0).float().mean().item() == pytest.approx(0.1, abs=0.008)
    assert_polynomial(weights[weights != 0] / 20)


def test_the_first_genomes_join_every_input_to_every_output():
    first = children_of(Genomes.blank(1, 3), 2000, generation=0)
    assert {edge[:2] for edge in first.edges(7)} == {(source, target) for source in range(4) for target in (4, 5, 6)}
    assert (first.weights[:, :12].flatten().sort().values - torch.linspace(-10, 10, 24_000)).abs().max() < 0.3
    assert first.activations[:, 4:7].flatten().bincount().min() > 1400


@hypothesis.settings(max_examples=10)
@hypothesis.given(strategies.integers(0, 2**63 - 1), strategies.integers(1, 4), strategies.sampled_from([3, 60, 1500]))
def test_any_run_of_mutations_leaves_genomes_acyclic_and_within_limits(seed, outputs, generations):
    genomes = grown_genomes(6, outputs, generations, seed).checked()
    assert all(len({edge[:2] for edge in genomes.edges(row)}) == genomes.links[row] for row in range(6))
    assert generations < 1500 or genomes.nodes.max() >= MAX_NODES - 2


def test_a_genome_at_the_link_limit_stays_there():
    edges = [(source, target, 1.0) for target in range(5, 60) for source in range(5, target)][:MAX_LINKS]
    assert children_of(genome(1, [0] * 56, edges), 200).checked().links.max() == MAX_LINKS


@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize("size", [(33, 47), (1, 130), (5, 1)])
def test_the_renderer_matches_its_reference(outputs, size):
    genomes = grown_genomes(24, outputs, generations=25, seed=1)
    levels = (engine.render_cppn(genomes, size) * 255).round()
    expected = torch.stack([cppn.render_reference(genomes, row, *size, CPU) for row in range(24)])
    assert (levels - expected).abs().max() <= 1
    assert (levels == expected).float().mean() > 0.99


def test_activations_and_colours_against_the_standard_library():
    functions = (
        math.sin,
        lambda p: 2 / (1 + math.exp(-p)) - 1,
        lambda p: math.exp(-p * p),
        lambda p: max(-3, min(p, 3)) / 3,
    )
    for kinds in ([0, 1, 2], [3, 0, 1], [2, 3, 0]):
        image = engine.render_cppn(genome(3, kinds, [(0, 4, 7.0), (1, 5, 2.0), (2, 6, 1.5), (3, 6, -0.5)]), 21)[0]
        for row, column in np.ndindex(21, 21):
            x, y = column / 10 - 1, row / 10 - 1
            sums = (7 * x, 2 * y, 1.5 * math.hypot(x, y) - 0.5)
            colour = colorsys.hls_to_rgb(*(abs(functions[kind](p)) for kind, p in zip(kinds, sums, strict=True)))
            assert image[:, row, column].tolist() == pytest.approx(colour, abs=0.501 / 255)


@pytest.fixture(scope="module")
def chaotic():
    """Deep enough that one bit's difference in an activation gives other pixels."""
    return genome(
        3,
        [0, 1, 2] + [0, 0, 1, 0, 2, 0, 3] * 3,
        [
            (2, 7, 9.0),
            *((n, n + 1, 9.0 if n % 7 in (0, 2, 4) else 3.0) for n in range(7, 27)),
            (27, 4, 5.0),
            (27, 5, 1.0),
            (20, 6, 1.0),
        ],
    )


def test_every_build_renders_the_same_bits(chaotic, monkeypatch):
    images = []
    for instructions in _native.instruction_sets():
        monkeypatch.setenv("SPOOF_SIMD", instructions)
        images.append(engine.render_cppn(chaotic, 96))
    assert all(torch.equal(image, images[0]) for image in images)
    assert (images[0][0] * 255 - cppn.render_reference(chaotic, 0, 96, 96, CPU)).abs().max() > 2


def test_cuda_renders_the_same_bits(chaotic, cupy):
    for genomes in (chaotic, grown_genomes(50, 3, 300, 0), grown_genomes(3, 1, 50, 0)):
        assert torch.equal(engine.render_cppn(genomes, (67, 93), "cuda").cpu(), engine.render_cppn(genomes, (67, 93)))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_cuda_source_compiles(architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(cppn.cuda_source().encode(), b"render.cu", 0, [], [])
    for name in cppn.kernel_names().values():
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"--std=c++17", f"-arch={architecture}".encode()])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])  # Python shares one-byte `bytes` among all its users
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 10_000


def test_nodes_that_reach_no_output_are_not_in_the_program():
    edges = [(0, 5, 1.0), (5, 4, 2.0)]
    plain, padded = genome(1, [0, 1], edges), genome(1, [0, 1, 2, 3], [*edges, (5, 6, 1.0), (6, 7, 1.0)])
    (first, live), (second, padded_live) = (cppn.translate(thread_pool(), one) for one in (plain, padded))
    assert live == padded_live == 2
    assert torch.equal(first[0, :9], second[0, :9])
    assert second[0, 8] == -1


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("nodes", 0, 999, "claims 999 nodes"), ("links", 0, -1, "-1 links"), ("activations", (0, 4), 9, "activation"),
        ("sources", (0, 0), 77, "from node 77"), ("targets", (0, 0), 2, "to node 2"),
        ("sources", (0, 0), 4, "from node 4"), ("sources", (0, 0), 6, "cycle"),
        ("weights", (0, 1), math.nan, "weight is nan"),
    ],
)  # fmt: skip
def test_a_damaged_genome_never_reaches_native_code(name, place, value, message, monkeypatch):
    damaged = genome(1, [0, 1, 2], [(0, 5, 1.0), (5, 6, 1.0), (6, 4, 1.0)])
    getattr(damaged, name)[place] = value
    monkeypatch.delattr(_native, "ThreadPool")
    with pytest.raises(SpoofError, match=message):
        engine.render_cppn(damaged)
    with pytest.raises(SpoofError, match=message):
        Genomes.from_tensors(damaged.to_tensors())
