"""Examples of different sizes, joined graphs, and batches that could be read in two ways."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import linlap
from linlap.data.sources import open_source

import dense
import trained

pytestmark = [
    pytest.mark.filterwarnings("ignore:The network is near chance"),
    pytest.mark.usefixtures("rough_joint_scores"),
]


def dense_dimension(model, singles, call=lambda model, x: model(x[None])):
    """Return the effective dimension at precision 2, from one example at a time."""
    names, total = [name for name, _ in model.named_parameters()], 0
    for inputs in singles:
        logits, jacobian = dense.jacobian(model, names, inputs, call)
        logits, jacobian = logits.movedim(1, -1), jacobian.movedim(1, -2)
        total += dense.softmax_curvature(logits.flatten(0, -2), jacobian.flatten(0, -3))
    return dense.effective_dimension(total, 2.0)


@pytest.mark.parametrize("form", [list, lambda pairs: data.DataLoader(pairs, shuffle=True)])
@pytest.mark.parametrize("per_position", [False, True])
def test_examples_of_different_sizes(form, per_position):
    pool = [] if per_position else [nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    model = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.Tanh(), *pool)
    signals = [torch.randn(2, 4 + i % 3) for i in range(19)] + [torch.randn(2, 9)]
    pairs = [(x, torch.randint(3, x.shape[1:] if per_position else ())) for x in signals]
    posterior = trained.fit_fixed(model, form(pairs))
    assert posterior.effective_dimension == pytest.approx(dense_dimension(model, signals), rel=1e-4)
    nll = sum(F.cross_entropy(model(x[None]), y[None], reduction="sum") for x, y in pairs)
    scores = linlap.evaluate(posterior, form(pairs), progress=False)
    assert scores.plain["nll"] * sum(y.numel() for _, y in pairs) == pytest.approx(nll.item())


class GraphNetwork(nn.Module):
    def __init__(self, pooled=True):
        super().__init__()
        self.node, self.head, self.pooled = nn.Linear(2, 3), nn.Linear(3, 2), pooled

    def forward(self, x, edge_index, batch):
        states = self.node(x).tanh()
        states = states.index_add(0, edge_index[1], states[edge_index[0]])
        if self.pooled:
            states = states.new_zeros(int(batch.max()) + 1, 3).index_add(0, batch, states)
        return self.head(states)


def join(graphs):
    nodes, edges, labels = zip(*graphs, strict=True)
    sizes = torch.tensor([len(x) for x in nodes])
    edges = [e + start for e, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
    return (torch.cat(nodes), torch.cat(edges, 1), torch.repeat_interleave(sizes)), torch.cat(
        labels
    )


def some_graphs(pooled=True):
    sizes = [2 + i % 4 for i in range(20)]
    return [
        (torch.randn(n, 2), torch.randint(n, (2, n + 1)), torch.randint(2, (1 if pooled else n,)))
        for n in sizes
    ]


def graph_dimension(model, graphs):
    singles = [join([graph])[0] for graph in graphs]
    return dense_dimension(model, singles, lambda model, g: model(g[0].double(), *g[1:]))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        lambda graphs: data.DataLoader(graphs, 6, True, collate_fn=join, drop_last=True),
        lambda graphs: [join(graphs[:9]), join(graphs[9:])],
        join,
    ],
)
def test_graphs_with_their_nodes_joined(form, pooled, tmp_path):
    model, graphs = GraphNetwork(pooled), some_graphs(pooled)
    posterior = trained.fit_fixed(model, form(graphs))
    assert posterior.effective_dimension == pytest.approx(graph_dimension(model, graphs), rel=1e-4)

    posterior.save(tmp_path / "posterior")
    inputs, labels = join(graphs[:5])
    prediction = linlap.load(tmp_path / "posterior", model).predict(inputs)
    names = list(posterior.weight_samples)
    jacobian = dense.jacobian(model, names, inputs, lambda m, g: m(g[0].double(), *g[1:]))[1]
    exact = (jacobian @ dense.flat(posterior.weight_samples).T).movedim(-1, 0)
    assert dense.relative_error(prediction.deviations, exact) < 1e-4
    nll = linlap.evaluate(posterior, form(graphs), progress=False).plain["nll"]
    inputs, labels = join(graphs)
    assert nll == pytest.approx(F.cross_entropy(model(*inputs), labels).item())


@pytest.mark.parametrize("solver", ["dual", "sgd", "cg"])
def test_every_solver_draws_the_exact_samples_for_graphs(solver):
    model, loader = GraphNetwork(), data.DataLoader(some_graphs(), 8, collate_fn=join)
    found, exact = (trained.fit_fixed(model, loader, solver=name) for name in (solver, "exact"))
    assert dense.relative_error(*(dense.flat(p.weight_samples) for p in (found, exact))) < 0.2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("takes_object", [False, True])
def test_torch_geometrics_own_batches(takes_object):
    import torch_geometric as geometric

    class OfObject(GraphNetwork):
        def forward(self, graph):
            return super().forward(graph.x, graph.edge_index, graph.batch)

    plain, graphs = GraphNetwork(), some_graphs()
    model = OfObject() if takes_object else GraphNetwork()
    model.load_state_dict(plain.state_dict())
    loader = geometric.loader.DataLoader([geometric.data.Data(x, e, y=y) for x, e, y in graphs], 7)
    posterior = trained.fit_fixed(model, loader)
    assert posterior.effective_dimension == pytest.approx(graph_dimension(plain, graphs), rel=1e-4)
    torch.testing.assert_close(
        posterior.predict(next(iter(loader))).mean, plain(*join(graphs[:7])[0])
    )


class Dosed(nn.Linear):
    def forward(self, x, dose=None, verbose=False):
        return super().forward(x if dose is None else x * dose.expand_as(x))


@pytest.mark.parametrize("form", [tuple, lambda parts: data.TensorDataset(*parts), lambda p: [p]])
def test_an_optional_input_is_never_taken_for_the_target(form):
    parts = torch.randn(30, 3), torch.rand(30, 1), torch.randn(30, 1)
    with pytest.raises(ValueError, match="optional input 'dose'"):
        open_source(form(parts), Dosed(3, 1))


def test_extra_items_are_still_dropped_if_the_second_cannot_be_an_input():
    x, y = torch.randn(30, 3), torch.randn(30, 2)
    source = open_source((x, y, torch.arange(30)), Dosed(3, 2))
    assert source.peek()[1].shape == (4, 2)


def test_a_key_that_the_model_takes_is_an_input():
    class Decoder(nn.Linear):
        def forward(self, source, target):
            return super().forward(source + target)

    batch = {"source": torch.randn(8, 3), "target": torch.randn(8, 3), "y": torch.randn(8, 1)}
    assert set(open_source(batch, Decoder(3, 1)).peek()[0]) == {"source", "target"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:The held-out labels")
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_each_call_takes_the_nodes_of_its_own_mask(likelihood):
    from torch_geometric.data import Data

    def run(net, graph):
        source, target = graph.edge_index
        return net.layer(graph.x.index_add(0, target, graph.x[source], alpha=0.2))

    nodes, model = torch.arange(150), trained.Net(run, layer=nn.Linear(4, 3))
    graph = Data(torch.randn(150, 4), torch.stack([nodes, nodes.roll(1)]))
    noisy = model(graph).detach() + 0.3 * torch.randn(150, 3)
    graph.y = noisy.argmax(1) if likelihood == "classification" else noisy
    graph.train_mask, graph.val_mask, graph.test_mask = nodes < 40, nodes >= 90, nodes // 30 == 2
    posterior = trained.fit(model, graph, likelihood)
    # The same problem without a graph.
    features = graph.x + 0.2 * graph.x.roll(-1, 0)
    alone = trained.fit(model.layer, (features[:40], graph.y[:40]), likelihood)
    assert posterior.effective_dimension == pytest.approx(alone.effective_dimension, rel=0.02)
    assert len(posterior.leave_one_out(graph, progress=False)) == 40
    assert len(posterior.calibrate(graph).predict(graph).held_out_scores) == 30
    assert linlap.evaluate(posterior, graph).n_examples == 30
    graph.val_mask = graph.train_mask
    with pytest.raises(ValueError, match="fitted on"):
        posterior.calibrate(graph)
    graph.train_mask = graph.train_mask[:, None].repeat(1, 5)
    with pytest.raises(ValueError, match="several splits"):
        trained.fit(model, graph, likelihood)
