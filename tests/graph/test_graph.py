"""The graph itself: reading it, folding it, running it, cutting it and building one by hand."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from networks import NETWORKS, SHAPE, Apply, lively, with_head
from torch import nn
from torch.utils._pytree import tree_map_only

import engine
from engine.evaluate.delta.plan import Kind
from engine.evaluate.delta.planner import make_plan
from engine.graph.from_torch import export, simplified_graph
from engine.graph.interpreter import Interpreter, Tail
from engine.graph.nodes import VARIES, Graph, Node, multiplied_out
from engine.graph.simplify import prepared, with_constants_computed
from engine.graph.stored import GraphModel

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def graph_of(model):
    return simplified_graph(export(model.eval(), torch.zeros(2, *SHAPE)))


def run(graph, images):
    return Interpreter(graph.nodes, [graph.input], graph.output)(images)


def names(graph):
    return [node.name for node in graph.nodes]


@pytest.mark.parametrize("name", NETWORKS)
def test_every_form_of_a_graph_computes_the_model_at_any_batch_size(name):
    model = NETWORKS[name]()
    graph = graph_of(model)
    assert (graph.input.shape, graph.output.shape) == ((VARIES, *SHAPE), (VARIES, 5))
    for images in (torch.rand(1, *SHAPE), torch.rand(5, *SHAPE)):
        torch.testing.assert_close(prepared(graph, torch.float32)(images), model(images))
        torch.testing.assert_close(run(with_constants_computed(graph), images), model(images))
        torch.testing.assert_close(run(graph, images), model(images))


def test_a_fold_has_the_bits_of_torchs_own_and_copies_no_weight():
    model = lively(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()))
    graph, fused = graph_of(model), nn.utils.fuse_conv_bn_eval(*model[:2])
    assert names(graph) == ["conv2d"]
    assert multiplied_out(graph.output.arguments["weight"]).equal(fused.weight)
    assert graph.output.arguments["bias"].equal(fused.bias)
    assert make_plan(graph, None, None).stages[1].weight.data_ptr() == model[0].weight.data_ptr()


def test_a_batch_norm_is_not_folded_into_a_convolution_that_others_read():
    model = lively(Apply(lambda x, conv, norm: (y := conv(x)) + norm(y), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)))
    assert names(graph_of(model)) == ["conv2d", "batch_norm", "add"]


def test_an_edit_through_a_view_is_rewritten_and_batch_norms_are_still_folded():
    def edit(x):
        x[:, :2].mul_(3)
        return x

    model, images = with_head(SHAPE, nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), Apply(edit)), torch.rand(3, *SHAPE)
    graph = graph_of(model)
    assert not any("batch_norm" in node.name or (node.schema and node.schema.is_mutable) for node in graph.nodes)
    torch.testing.assert_close(run(graph, images), model(images))


def test_a_tail_takes_the_batch_size_from_its_inputs():
    graph = graph_of(Apply(lambda x: x.relu().sin().view(x.shape[0], -1)))
    relu = graph.nodes[names(graph).index("relu")]
    tail, values = Tail(graph, {graph.input, relu}), torch.rand(3, *SHAPE)
    assert (tail.inputs, tail.start.name) == ([relu], "sin")
    assert tail(values).equal(values.sin().flatten(1))


def test_the_compiler_follows_the_interpreter_without_a_break():
    forward, images = prepared(graph_of(NETWORKS["dense"]()), torch.float32), torch.rand(3, *SHAPE)
    assert torch.compile(forward, backend="eager", fullgraph=True)(images).equal(forward(images))


def test_a_value_is_freed_after_its_last_reader():
    made = []

    def step(x):
        assert sum(earlier() is not None for earlier in made) <= 1
        made.append(weakref.ref(result := x + 1))
        return result

    nodes = [Node()]
    for _ in range(4):
        nodes.append(Node(step, (nodes[-1],)))
    assert Interpreter(nodes, nodes[:1], nodes[-1])(torch.zeros(())) == 4


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize("function", [twice, lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))])
def test_an_operation_that_cannot_be_stored_starts_a_dense_tail(function, tmp_path):
    model = with_head(SHAPE, nn.Conv2d(3, 4, 3), nn.ReLU(), Apply(lambda x: function(x)))
    images = torch.rand(3, *SHAPE)
    plan = make_plan(graph_of(model), None, None)
    torch.testing.assert_close(plan.tail(model[0][:2](images)), model(images))
    with pytest.raises(engine.SpoofError, match="cannot be exported"):
        engine.Classifier(model, SHAPE).save(tmp_path)


def test_a_graph_built_by_hand_is_planned():
    """Its shapes come from running each node on meta tensors, with two batch sizes."""
    images = Node(shape=(VARIES, *SHAPE), dtype=torch.float32)
    examples = {images: [torch.empty(count, *SHAPE, device="meta") for count in (2, 3)]}

    def add(operation, *args):
        on_meta = Node(operation, tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args))
        call = Interpreter([on_meta], on_meta.sources, on_meta)
        two, three = (call(*(examples[source][side] for source in on_meta.sources)) for side in (0, 1))
        shape = tuple(size if size == other else VARIES for size, other in zip(two.shape, three.shape, strict=True))
        node = Node(operation, args, shape=shape, dtype=two.dtype)
        examples[node] = [two, three]
        return node

    weight, batch = torch.randn(4, 3, 3, 3), torch.rand(3, *SHAPE)
    output = add(aten.mean.dim, add(aten.relu.default, add(aten.conv2d.default, images, weight)), [2, 3])
    graph = Graph(images, list(examples)[1:], output, torch.device("cpu"))
    assert run(graph, batch).equal(F.conv2d(batch, weight).relu().mean((2, 3)))
    plan = make_plan(graph, None, None)
    assert ([stage.kind for stage in plan.stages], plan.tail) == ([Kind.INPUT, Kind.CONVOLUTION, Kind.AVERAGE], None)


def test_a_stored_model_converts_every_tensor_that_it_reads():
    layer = nn.Linear(216, 5)
    layer.register_buffer("mixing", torch.rand(5, 5))
    model = Apply(lambda x, layer: layer(x.flatten(1)) @ layer.mixing, layer)
    stored, images = GraphModel(engine.Classifier(model, SHAPE).graph()), torch.rand(2, *SHAPE)
    torch.testing.assert_close(stored.double()(images.double()), model(images))


def test_a_copy_of_a_stored_model_runs_on_its_own_weights():
    model, images = NETWORKS["residual"](), torch.rand(2, *SHAPE)
    stored = GraphModel(engine.Classifier(model, SHAPE).graph())
    twin = copy.deepcopy(stored)
    for network in (twin, edited := copy.deepcopy(model)):
        network.get_submodule("0.1").running_mean = torch.ones(64)
        network.get_submodule("1").weight = nn.Parameter(torch.ones(5, 64))
    torch.testing.assert_close((stored(images), twin(images)), (model(images), edited(images)))
