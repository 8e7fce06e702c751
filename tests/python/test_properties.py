"""Every operation against float64, over any shapes, strides and dtypes."""

import bounds
import ffnkit
import scipy.linalg
import torch
from bounds import Bounded, assert_within, exactly, project, wide
from helpers import ACTIVATIONS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
INDICES = [torch.int64, torch.int32]
SIZES = st.integers(0, 40) | st.sampled_from([8, 16, 32, 63, 64, 65, 128, 136])
TOKENS = st.lists(st.integers(0, 5), max_size=3) | st.lists(st.integers(1, 70), min_size=1, max_size=1)


def for_any_input(test):
    repeatable = settings(
        max_examples=80,
        derandomize=True,
        database=None,
        deadline=None,
        # The fixtures hold no state, and a busy machine is not a failure.
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    return repeatable(given(data=st.data())(test))


class Case:
    """Draws the operands of one call."""

    def __init__(self, data, device):
        self.draw, self.device = data.draw, device
        self.dtype, self.tokens = self.choose(*FLOATS), self.draw(TOKENS)
        self.random = torch.Generator().manual_seed(self.draw(st.integers(0, 1000)))

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def sizes(self, count):
        return [self.draw(SIZES) for _ in range(count)]

    def strided(self, values):
        """The values in a view with any order of dimensions, any start and gaps. Returns all of its memory too."""
        order, strides = list(range(values.ndim)), [0] * values.ndim
        layout = self.choose("dense", "dense", "aligned gaps", "any gaps", "permuted")
        if layout == "permuted":
            order = self.draw(st.permutations(order))
        start, length = (self.choose(1, 0, 3), self.choose(1, 2)) if layout == "any gaps" else (0, 1)
        for dimension in reversed(order):
            strides[dimension] = length
            length *= max(values.shape[dimension], 1)
            length += (
                self.choose(0, 1, 5) if layout == "any gaps" else 8 - length % 8 if layout == "aligned gaps" else 0
            )
        poison = torch.nan if values.is_floating_point() else -1
        memory = torch.full((start + length + 8,), poison, dtype=values.dtype)
        memory.as_strided(values.shape, strides, start).copy_(values)
        memory = memory.to(self.device)
        return memory.as_strided(values.shape, strides, start), memory

    def indices(self, values):
        return self.strided(values.to(self.choose(*INDICES)))[0]

    def tensor(self, *shape, dtype=None, scale=1.0):
        view, _ = self.strided((scale * torch.randn(shape, generator=self.random)).to(dtype or self.dtype))
        if view.numel() and self.draw(st.integers(0, 7)) == 7:
            return view.narrow(self.choose(*range(view.ndim)), 0, 1).expand(shape)
        return view

    def weight(self, *shape):
        return self.tensor(*shape, scale=max(shape[-1], 1) ** -0.5)

    def bias(self, *shape):
        dtype = self.choose(None, self.dtype, torch.float32)
        return dtype and self.tensor(*shape, dtype=dtype)

    def gating(self):
        return {"activation": self.choose(*ACTIVATIONS), "rounding": self.choose("once", "stepwise")}

    def flags(self):
        # The weights were copied to the device by calls that have ended.
        return {"constant_weights": self.choose(False, True), "batch_invariant": self.choose(False, True)}

    def check(self, function, expected, *arguments, **options):
        """Checks the result, and again in a view given as `out`, around which nothing may be written."""
        result, dtype = function(*arguments, **options), options.get("out_dtype") or self.dtype
        assert result.dtype == dtype and result.device == arguments[0].device
        assert_within(result, expected)
        out, memory = self.strided(torch.zeros(result.shape, dtype=dtype))
        assert function(*arguments, **options, out=out) is out
        assert_within(out, expected)
        assert memory.isnan().sum() == memory.numel() - out.numel()


@for_any_input
def test_linear(device, data):
    case = Case(data, device)
    (n, k), out_dtype = case.sizes(2), case.choose(None, *FLOATS)
    x, weight, bias = case.tensor(*case.tokens, k), case.weight(n, k), case.bias(n)
    expected = project(exactly(x), weight, bias).rounded(out_dtype or case.dtype)
    case.check(ffnkit.linear, expected, x, weight, bias, out_dtype=out_dtype, **case.flags())


@for_any_input
def test_gated_linear(device, data):
    case = Case(data, device)
    (n, k), gating = case.sizes(2), case.gating()
    tensors = case.tensor(*case.tokens, k), case.weight(n, k), case.weight(n, k)
    biases = {"gate_bias": case.bias(n), "up_bias": case.bias(n)}
    expected = bounds.gated_linear(*tensors, **biases, **gating)
    case.check(ffnkit.gated_linear, expected, *tensors, **biases, **gating, **case.flags())


def draw_layer(case, *experts):
    n, k, outputs = case.sizes(3)
    weights = [case.weight(*experts, *shape) for shape in [(n, k), (n, k), (outputs, n)]]
    biases = {f"{name}_bias": case.bias(*experts, size) for name, size in [("gate", n), ("up", n), ("down", outputs)]}
    return case.tensor(*case.tokens, k), weights, biases


@for_any_input
def test_mlp(device, data):
    case = Case(data, device)
    (x, weights, biases), gating = draw_layer(case), case.gating()
    case.check(ffnkit.mlp, bounds.mlp(x, *weights, **biases, **gating), x, *weights, **biases, **gating, **case.flags())


@for_any_input
def test_gemm(device, data):
    case = Case(data, device)
    (n, k), out_dtype = case.sizes(2), case.choose(None, *FLOATS)
    a, b = case.tensor(*case.tokens, k), case.weight(n, k).T
    c = case.tensor(*case.tokens, n, dtype=case.choose(*FLOATS))
    alpha, beta = case.choose(1, -0.75, 3, 0), case.choose(0, 1, -2.5)
    expected = project(exactly(a), alpha * wide(b).T, beta * wide(c)).rounded(out_dtype or case.dtype)
    case.check(ffnkit.gemm, expected, a, b, c, alpha=alpha, beta=beta, out_dtype=out_dtype, **case.flags())


@for_any_input
def test_act_and_mul(device, data):
    case = Case(data, device)
    n, interleaved, gating = case.draw(SIZES), case.choose(False, True), case.gating()
    x = case.tensor(*case.tokens, 2 * n, scale=3)
    g, u = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :n], x[..., n:])
    expected = bounds.gate(exactly(g), exactly(u), case.dtype, **gating)
    case.check(ffnkit.act_and_mul, expected, x, interleaved=interleaved, **gating)


@for_any_input
def test_grouped_linear(device, data):
    case = Case(data, device)
    (n, k), experts = case.sizes(2), case.draw(st.integers(1, 5))
    x, weight, bias = case.tensor(*case.tokens, k), case.weight(experts, n, k), case.bias(experts, n)
    rows = torch.arange(x.shape[:-1].numel()).view(*case.tokens, 1)
    edges = torch.randint(-2, rows.numel() + 3, (experts + 1,), generator=case.random).sort().values
    starts, counts, groups = edges[:-1], edges.diff(), [edges]
    if case.choose(False, True):  # in any order, with gaps
        order = torch.randperm(experts, generator=case.random)
        groups = starts, counts = starts[order], counts[order] - torch.randint(2, (experts,), generator=case.random)

    expected = exactly(torch.zeros(*case.tokens, n))
    for e in range(experts):
        group = project(exactly(x), weight[e], None if bias is None else bias[e]).rounded(case.dtype)
        inside = (starts[e] <= rows) & (rows < starts[e] + counts[e])
        expected = Bounded(*(torch.where(inside, new, old) for new, old in zip(group, expected, strict=True)))
    case.check(ffnkit.grouped_linear, expected, x, weight, *map(case.indices, groups), bias=bias, **case.flags())


@for_any_input
def test_moe(device, data):
    case = Case(data, device)
    experts, top_k, gating = case.draw(st.integers(1, 5)), case.choose(2, 1, 3, 4, 0), case.gating()
    x, layer, biases = draw_layer(case, experts)
    ids = torch.randint(-1, experts + 1, (*case.tokens, top_k), generator=case.random)
    weights = case.tensor(*case.tokens, top_k, dtype=case.choose(torch.float32, case.dtype))

    tensors = [*layer, *biases.values()]
    rows = [bounds.mlp(x, *(None if t is None else t[e] for t in tensors), **gating) for e in range(experts)]
    expected = exactly(torch.zeros(rows[0].value.shape))
    for slot in range(top_k):
        named = [ids[..., slot, None] == e for e in range(experts)]
        chosen = Bounded(*(sum(map(torch.mul, named, parts)) for parts in zip(*rows, strict=True)))
        expected = bounds.add(expected, bounds.multiply(chosen, exactly(weights[..., slot, None])))
    arguments = x, *layer, case.indices(ids), weights
    case.check(ffnkit.moe, expected.rounded(case.dtype), *arguments, **biases, **gating, **case.flags())


@for_any_input
def test_route(device, data):
    case = Case(data, device)
    groups, size = case.choose(1, 2, 3, 8), case.draw(st.integers(1, 40))
    top_groups, group_scoring = case.draw(st.integers(1, groups)), case.choose("top2", "max")
    top_k = case.draw(st.integers(0, min(top_groups * size, 12)))
    scoring, renormalize, scale = case.choose("softmax", "sigmoid"), case.choose(False, True), case.choose(1, 2.5)
    logits, bias = case.tensor(*case.tokens, groups * size), case.bias(groups * size)
    grouping = {"groups": groups, "top_groups": top_groups, "group_scoring": group_scoring}
    weights, ids = ffnkit.route(
        logits, top_k, scoring=scoring, renormalize=renormalize, bias=bias, scale=scale, **grouping
    )

    assert weights.dtype == torch.float32 and ids.dtype == torch.int64 and ids.shape == (*case.tokens, top_k)
    ids = ids.cpu()
    assert ids.sort().values.diff().all()
    scores = wide(logits).softmax(-1) if scoring == "softmax" else wide(logits).sigmoid()
    chosen = scores.gather(-1, ids)
    exact = scale * chosen / (chosen.sum(-1, keepdim=True) if renormalize else 1)
    assert_within(weights, Bounded(exact, 4e-6 * exact))

    # The chosen must be the best, in order, wherever float32 can tell which groups are.
    biased = (scores if bias is None else scores + wide(bias)).unflatten(-1, (groups, size))
    group_scores = biased.topk(min(size, 2 if group_scoring == "top2" else 1)).values.sum(-1)
    near_the_best = group_scores >= group_scores.topk(top_groups).values[..., -1:] - 1e-5
    clear = near_the_best.sum(-1) == top_groups
    best = biased.where(near_the_best[..., None], -torch.inf).flatten(-2).topk(top_k).values[clear]
    assert_within(biased.flatten(-2).gather(-1, ids)[clear], Bounded(best, 4e-6 * (1 + best.abs())))


@for_any_input
def test_hadamard(device, data):
    case = Case(data, device)
    size, blocks, scale, transpose = (
        1 << case.choose(*range(6)),
        case.choose(1, 2, 3),
        case.choose(1, -0.375),
        case.choose(False, True),
    )
    if case.choose(False, True):
        order = case.draw(st.integers(1, 20))
        matrix = case.tensor(order, order, dtype=case.choose(*FLOATS))
        options = {"matrix": matrix}
    else:  # test_hadamard.py pins these matrices
        order = case.choose(1, 12, 20, 28)
        options = {"order": order, "family": case.choose("fht", "quarot")}
        matrix = ffnkit.hadamard(torch.eye(order), **options).T
    x = case.tensor(*case.tokens, blocks * order * size)

    whole = torch.kron(
        wide(matrix.T if transpose else matrix).contiguous(), torch.from_numpy(scipy.linalg.hadamard(size))
    )
    runs = project(exactly(x.unflatten(-1, (blocks, order * size))), scale * whole).rounded(case.dtype)
    expected = Bounded(*(part.flatten(-2) for part in runs))
    block = order * size if blocks > 1 else None
    case.check(ffnkit.hadamard, expected, x, scale=scale, block=block, transpose=transpose, **options)
