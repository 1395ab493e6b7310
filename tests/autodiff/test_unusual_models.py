"""Complex and sparse tensors, forward passes that differentiate, heads, adapters, recurrence."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import linlap
from linlap.network import network as networks
from linlap.network.modes import Rewriting

import dense
from trained import Net, fit_fixed, mlp


def check(model, x, reference=None, plain_x=None, **options):
    """Compare gamma and predictions with the dense ones of `reference`, an ordinary equivalent."""
    y = torch.zeros(len(x), 2)
    posterior = fit_fixed(model, (x, y), "regression", noise_std=1.0, **options)
    names = list(posterior.prior_std)
    outputs, matrix = dense.jacobian(reference or model, names, x if plain_x is None else plain_x)
    rows, prediction = matrix.flatten(0, 1), posterior.predict(x)
    gamma = dense.effective_dimension(rows @ rows.T, posterior.prior_precision)
    assert posterior.effective_dimension == pytest.approx(gamma, rel=2e-3)
    assert dense.relative_error(prediction.mean, outputs) < 1e-4
    expected = torch.einsum("ncp,kp->knc", matrix, dense.flat(posterior.weight_samples))
    assert dense.relative_error(prediction.deviations, expected) < 2e-3
    return posterior


def test_complex_weights_and_buffers(tmp_path):
    def spectral(net, x):
        gain = net.gain if net.gain.is_complex() else torch.view_as_complex(net.gain)
        return net.head(torch.fft.irfft(torch.fft.rfft(net.lift(x)) * gain * net.phase).tanh())

    gain = torch.randn(3, dtype=torch.cfloat)
    model = Net(spectral, lift=nn.Linear(4, 4), gain=nn.Parameter(gain), head=nn.Linear(4, 2))
    model.register_buffer("phase", torch.randn(3, dtype=torch.cfloat))
    reference, x = copy.deepcopy(model), torch.randn(9, 4)
    reference.gain = nn.Parameter(torch.view_as_real(gain))
    posterior = check(model, x, reference)
    assert posterior.weight_samples["gain"].shape == (8, 3, 2)
    posterior.save(tmp_path / "p")
    assert torch.equal(
        linlap.load(tmp_path / "p", model).predict(x).samples, posterior.predict(x).samples
    )
    model.phase.imag.neg_()
    with pytest.raises(ValueError, match="other weights"):
        linlap.load(tmp_path / "p", model)


def test_a_complex_layer_on_complex_inputs():
    model = Net(lambda net, x: net.layer(x).abs(), layer=nn.Linear(3, 2, False, dtype=torch.cfloat))
    pairs = Net(lambda net, x: None, weight=nn.Parameter(torch.view_as_real(model.layer.weight)))
    reference = Net(
        lambda net, x: (x.cdouble() @ torch.view_as_complex(net.layer.weight).T).abs(), layer=pairs
    )
    check(model, torch.randn(9, 3, dtype=torch.cfloat), reference)


def by_autograd(net, x, keep=True):
    x.requires_grad_()
    return torch.autograd.grad(net.energy(x).sum(), x, create_graph=keep)[0]


FORCES = {
    "autograd": by_autograd,
    "graph kept only in training": lambda net, x: by_autograd(net, x, net.training),
    "torch.func.grad": lambda net, x: torch.func.grad(lambda x: net.energy(x).sum())(x),
    "vmap of jacrev": lambda net, x: torch.func.vmap(torch.func.jacrev(net.energy))(x)[:, 0],
    "vmap of jacfwd": lambda net, x: torch.func.vmap(torch.func.jacfwd(net.energy))(x)[:, 0],
    "functional": lambda net, x: torch.autograd.functional.jacobian(
        lambda x: net.energy(x).sum(), x, create_graph=True
    ),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", FORCES)
def test_a_forward_pass_that_differentiates(name):
    def by_hand(net, x):
        first, _, last = net.energy
        return (1 - first(x).tanh() ** 2) * last.weight @ first.weight

    energy, x = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(9, 2)
    model, reference = Net(FORCES[name], energy=energy), Net(by_hand, energy=energy)
    check(model, x, reference)
    assert list(check(model, x, reference, weights="last_layer").prior_std) == [
        "energy.2.weight",
        "energy.2.bias",
    ]


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embeddings(kind):
    model = Net(
        lambda net, x: net.head(net.embed(x).flatten(1)[:, -4:]),
        embed=kind(6, 4, sparse=True),
        head=nn.Linear(4, 2),
    )
    reference = copy.deepcopy(model)
    reference.embed.sparse = False
    check(model, torch.randint(6, (9, 3)), reference)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs_and_buffers(layout, tmp_path):
    def run(net, x):
        return net.head((net.mixing @ net.first(x).tanh().T).T)

    reference, x = Net(run, first=nn.Linear(5, 4), head=nn.Linear(4, 2)), torch.randn(9, 5).relu()
    reference.register_buffer("mixing", torch.randn(4, 4).relu())
    model = copy.deepcopy(reference)
    model.mixing = model.mixing.to_sparse(layout=layout)
    check(model, x.to_sparse(layout=layout), reference, x).save(tmp_path / "p")
    assert linlap.load(tmp_path / "p", model).n_samples == 8


def test_last_layer_covers_each_head_that_reaches_the_outputs():
    def run(net, x):
        features = net.trunk(x).tanh()
        outputs = torch.cat([net.price(features), net.weight(features).exp()], 1)
        return outputs + 0 * net.auxiliary(features).detach()

    heads = {"price": nn.Linear(4, 1), "weight": mlp(4, 3, 1), "auxiliary": nn.Linear(4, 2)}
    posterior = check(
        Net(run, trunk=nn.Linear(4, 4), **heads), torch.randn(9, 4), weights="last_layer"
    )
    assert {name.rsplit(".", 1)[0] for name in posterior.prior_std} == {"price", "weight.2"}


def test_a_reloaded_adapter_is_what_is_uncertain(tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        r=2, target_modules=["0"], modules_to_save=["2"], init_lora_weights=False
    )
    trained, x = peft.get_peft_model(mlp(4, 5, 2), lora), torch.randn(9, 4)
    trained.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(mlp(4, 5, 2), tmp_path)
    reloaded.load_adapter(tmp_path, "inactive")
    expected = [name for name, value in trained.named_parameters() if value.requires_grad]
    assert list(check(reloaded, x).prior_std) == expected


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_first_nested_changed_in_place_and_last(reentrant):
    def run(net, x):
        hidden = net.wrap(lambda x: net.wrap(net.a, x).tanh() * 2, x).relu_()
        with torch.no_grad():
            gate = net.wrap(net.b, hidden)
        return net.wrap(net.c, hidden * gate)

    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 2)}
    model = Net(run, wrap=lambda f, x: checkpoint(f, x, use_reentrant=reentrant), **layers)
    check(model, torch.randn(9, 4), Net(run, wrap=lambda f, x: f(x), **layers))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        lambda: nn.LSTM(3, 4, bias=False, batch_first=True),
        lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
        lambda: nn.RNN(3, 4, 2),
    ],
)
def test_unfused_recurrence_is_torchs(layer, packed):
    layer, x = layer().double(), torch.randn(5, 4, 3).double()
    x = rnn.pack_padded_sequence(x, [2, 5, 1, 2], enforce_sorted=False) if packed else x
    with Rewriting(order=2):
        found = layer(x)
    torch.testing.assert_close(found, layer(x))


def test_lengths_are_brought_to_the_cpu_for_packing():
    moved = []

    class Elsewhere(torch.Tensor):
        def cpu(self):
            moved.append(self)
            return self.as_subclass(torch.Tensor)

    with Rewriting(order=0):
        packed = rnn.pack_padded_sequence(
            torch.ones(3, 2), torch.tensor([3, 1]).as_subclass(Elsewhere)
        )
    assert len(moved) == 1 and packed.batch_sizes.tolist() == [2, 1, 1]


def test_a_model_on_a_device_without_float64_is_copied_to_the_cpu(monkeypatch):
    monkeypatch.setattr("linlap.runtime.devices._WITHOUT_FLOAT64", ("meta",))
    monkeypatch.setattr(
        nn.Module, "cpu", lambda module: module.to_empty(device="cpu").reset_parameters()
    )
    network = networks.Network(nn.Linear(2, 2, device="meta"))
    assert network(network.prepare(torch.ones(1, 2))).is_cpu
    assert network.model_device.type == "meta"


@pytest.mark.parametrize("norm", [nn.LayerNorm(6), nn.GroupNorm(2, 6), nn.RMSNorm(6)])
def test_gradients_in_the_inputs_through_normalisation(norm):
    model = nn.Sequential(nn.Linear(3, 6), norm, nn.Tanh(), nn.Linear(6, 2)).double()
    x = torch.randn(5, 3).double()
    posterior = fit_fixed(model, (x, x[:, :2]), "regression", noise_std=1.0, n_samples=2)
    assert torch.autograd.gradcheck(lambda x: posterior.predict(x).samples, x[:1].requires_grad_())
