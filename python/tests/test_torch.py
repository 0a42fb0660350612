"""The back end of `torch.compile`, held against eager PyTorch.

`opinfo.py` checks single operators.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import pytest

import tensorkiln

torch = pytest.importorskip("torch")
back_end = pytest.importorskip("tensorkiln.torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def programs(monkeypatch: pytest.MonkeyPatch) -> list[Any]:
    """The native programs that a test has compiled. Work that is left to PyTorch is an error."""
    made, program = [], back_end._segment._Program

    def noting(*arguments: Any) -> Any:
        made.append(program(*arguments))
        return made[-1]

    monkeypatch.setattr(back_end._segment, "_Program", noting)
    torch.manual_seed(0)
    torch._dynamo.reset()
    warnings.simplefilter("error", back_end.FallbackWarning)
    return made


@pytest.fixture
def may_fall_back(programs: list[Any]) -> None:
    warnings.simplefilter("ignore", back_end.FallbackWarning)


def compiled(function: Any, **options: Any) -> Any:
    return torch.compile(function, backend=back_end.backend, **{"fullgraph": True} | options)


def assert_same(got: Any, expected: Any, **options: Any) -> None:
    torch.testing.assert_close(
        got, expected, **{"rtol": 1e-4, "atol": 1e-4, "equal_nan": True} | options
    )


def convolutional() -> Any:
    layers = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
    ]
    layers += [
        nn.Conv2d(8, 8, 3, 2, groups=4),
        nn.GroupNorm(2, 8),
        nn.Hardswish(),
        nn.Upsample(scale_factor=2),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


class Decoder(nn.Module):  # type: ignore[name-defined]
    def __init__(self) -> None:
        super().__init__()
        self.table, self.places = nn.Embedding(20, 16), nn.Parameter(torch.randn(64, 16))
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 32)

    def forward(self, ids: Any) -> Any:
        x = self.table(ids) + self.places[: ids.shape[1]]
        query, key, value = (
            self.mix(self.norm(x)).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        )
        seen = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return functional.gelu(x + seen.transpose(1, 2).flatten(2))[:, -2:] @ self.table.weight.T


MODELS = [
    (convolutional, lambda batch, size: torch.randn(batch, 3, size + 9, size + 12)),
    (Decoder, lambda batch, size: torch.randint(20, (batch, size))),
]


@pytest.mark.parametrize(("make", "sample"), MODELS)
def test_one_program_serves_all_sizes(make: Any, sample: Any, programs: list[Any]) -> None:
    model = make().eval()
    fast = compiled(model, dynamic=True)
    with torch.no_grad():
        for batch, size in (2, 7), (4, 11), (3, 30):
            x = sample(batch, size)
            assert_same(fast(x), model(x))
    assert len(programs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("make", "sample"), MODELS)
def test_training(make: Any, sample: Any, dynamic: bool) -> None:
    model = make()
    twin = copy.deepcopy(model)
    runs = [
        (it, torch.optim.SGD(it.parameters(), 0.01))
        for it in (compiled(model, dynamic=dynamic), twin)
    ]
    for step in range(3):
        x = sample(4, 7 + step * dynamic)
        for function, optimizer in runs:
            optimizer.zero_grad()
            function(x).square().mean().backward()
            optimizer.step()
    assert_same(model.state_dict(), twin.state_dict())


CHANGES: dict[str, Callable[[Any], Any]] = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data[3, 3].add_(1),
    "numpy": lambda layer: layer.bias.detach().numpy().fill(layer.bias[0].item() + 1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(16, 16)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(16, 16))),
    "checkpoint": lambda layer: layer.load_state_dict(nn.Linear(16, 16).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_parameter_gives_the_new_result(change: str, programs: list[Any]) -> None:
    layer, x = nn.Linear(16, 16), torch.randn(8, 16)
    fast = compiled(layer)
    with torch.no_grad():
        for _ in range(6):
            assert_same(fast(x), layer(x))
            CHANGES[change](layer)
    assert len(programs[0].weights.positions) == 2 and len(programs) == 3


def test_a_change_anywhere_in_a_large_filter_is_seen(programs: list[Any]) -> None:
    layer, x = nn.Conv1d(2048, 1100, 1), torch.ones(1, 2048, 8)
    fast = compiled(layer, options={"threads": 2})
    with torch.no_grad():
        for row in 0, 1099:
            assert_same(fast(x), layer(x))
            layer.weight.data[row, -1] += 1
        assert_same(fast(x), layer(x))
    assert [len(program.weights.positions) for program in programs] == [2, 2, 1]


def test_modules_of_one_class_keep_their_own_weights() -> None:
    layers, x = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)], torch.randn(8, 4)
    with torch.inference_mode():
        for layer, fast in [(layer, compiled(layer)) for layer in layers] * 2:
            assert_same(fast(x), layer(x))


def test_mutated_inputs_and_aliases() -> None:
    def function(x: Any, cache: Any) -> Any:
        cache[1:3].add_(x.sum(0))
        x.mul_(2)
        y = x.t() + 1
        return cache[0], y, y[1:, ::2], x

    given = torch.randn(4, 3), torch.randn(5, 3)
    twins = copy.deepcopy(given)
    got, expected = compiled(function)(*given), function(*twins)
    for results in got, expected:
        results[0].zero_()
        results[2].fill_(7)
    assert_same((got, given), (expected, twins), check_stride=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_layouts(dynamic: bool) -> None:
    x = torch.randn(2, 3, 4, 6)
    for given in (
        x.to(memory_format=torch.channels_last),
        x.mT,
        x[..., 1::2],
        x[:1].expand(5, -1, -1, -1),
        x[:0],
    ):
        assert_same(
            compiled(lambda x: x.exp() + 1, dynamic=dynamic)(given),
            given.exp() + 1,
            check_stride=True,
        )


def test_numbers_that_vary(programs: list[Any]) -> None:
    def function(x: Any, shift: int, scale: float) -> Any:
        return (x + shift) * scale / x.shape[0] ** 0.5, x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for size, shift, scale in (3, 5, 0.5), (4, -7, 0.25), (9, 2**33, -3.0):
        x = torch.randn(size)
        assert_same(fast(x, shift, scale), function(x, shift, scale))


def test_one_warning_lists_what_pytorch_runs(programs: list[Any]) -> None:
    def function(x: Any) -> Any:
        y = (x * x + 1).t()
        return (torch.lgamma(y) + y).cummax(0).values.sin() + x.t()

    x = torch.randn(3, 4)
    with pytest.warns(back_end.FallbackWarning) as caught:
        assert_same(compiled(function)(x), function(x))
    [warning] = [it for it in caught if it.category is back_end.FallbackWarning]
    assert (
        str(warning.message).endswith(": aten.cummax.default, aten.lgamma.default")
        and len(programs) == 3
    )


@pytest.mark.usefixtures("may_fall_back")
def test_sizes_that_depend_on_data() -> None:
    def function(x: Any) -> Any:
        return (x[x > 0] * 2).exp().sum() + x.max().item()

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        fast = compiled(function)
        for x in torch.randn(9), -torch.ones(9), torch.rand(9):
            assert_same(fast(x), function(x))


@pytest.mark.usefixtures("may_fall_back")
def test_random_numbers_are_those_of_pytorch() -> None:
    def function(x: Any) -> Any:
        return functional.dropout(x + 1, 0.5) * torch.rand_like(x) + torch.randn(50)

    x, results = torch.ones(50), []
    for each in function, compiled(function):
        torch.manual_seed(1)
        results.append([each(x), each(x)])
    assert_same(*results)


@pytest.mark.usefixtures("may_fall_back")
def test_branches_and_complex_numbers() -> None:
    def function(x: Any) -> Any:
        return torch.cond(
            x.sum() > 0, lambda x: x + 1, lambda x: x * 3, [torch.fft.fft(x * 2).abs() * x]
        ).tanh()

    for x in torch.rand(8), -torch.rand(8):
        assert_same(compiled(function)(x), function(x))


def test_autocast() -> None:
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(6, 8)
    with torch.no_grad(), torch.autocast("cpu"):
        assert_same(compiled(model)(x), model(x), atol=2e-2)


@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_out_of_range_is_an_error(index: int) -> None:
    with pytest.raises(IndexError, match=f"^the index {index} is out"), torch.no_grad():
        compiled(nn.Embedding(20, 4))(torch.tensor([0, index]))
    with pytest.raises(IndexError):
        compiled(lambda x, k: x[k - 20, k])(torch.ones(20, 20), torch.tensor([index]))


def test_attention_to_nothing_is_zero() -> None:
    x, mask = torch.randn(1, 2, 3, 4), torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    attend = functional.scaled_dot_product_attention
    assert_same(compiled(lambda x: attend(x, x, x, mask))(x), attend(x, x, x, mask))


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_the_fused_layers_of_transformers(is_norm_first: bool) -> None:
    activation = "gelu" if is_norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, 0, activation, batch_first=True, norm_first=is_norm_first
    ).eval()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.5)
    x, future = torch.randn(5, 5, 8), torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(5) > torch.tensor([[4], [2], [0], [3], [1]])

    def function(x: Any) -> Any:
        masks = (None, None), (future, None), (None, padding), (future, padding)
        attend = layer.self_attn
        return [layer(x, *each) for each in masks], [
            attend(x, x, x, padding, needs_weights, average_attn_weights=averages)
            for needs_weights, averages in ((True, True), (True, False), (False, False))
        ]

    with torch.no_grad():
        assert_same(compiled(function)(x), function(x))


def test_pooling_channels_last() -> None:
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Tanh())
    assert_same(compiled(pool)(x), pool(x))


def test_an_optimizer() -> None:
    layers = [layer := nn.Linear(4, 4), copy.deepcopy(layer)]
    first, second = (torch.optim.AdamW(it.parameters(), 0.1) for it in layers)
    for layer, step in zip(layers, [first.step, compiled(second.step, fullgraph=False)]):
        for _ in range(3):
            layer(torch.ones(4)).square().sum().backward()
            step()
    assert_same(*(layer.state_dict() for layer in layers))


def test_options(programs: list[Any]) -> None:
    layer, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(8, 4)
    assert_same(compiled(layer, options={"freeze": False})(x), layer(x))
    assert not programs[0].weights.positions
    with pytest.raises(tensorkiln.Invalid, match="turbo"):
        back_end.backend(torch.fx.symbolic_trace(layer), [x], options={"turbo": True})
