"""A plain module gives PyTorch's results, from an engine or else from PyTorch with a reason."""

import collections
import copy
import inspect
import pickle
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import CPU, GRAPHED, builds
from torch import nn

from demo_pipeline import OptionError, accelerate, restore, status
from demo_pipeline.patch import wary

WIDTH = 8
STATIC = CPU | {"build_static_batch": True}

pytestmark = pytest.mark.usefixtures("seeded_and_without_gradients")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x).tanh()


class LSTMPairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList(nn.LSTMCell(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, state=None):
        x, new_state = x[:, 0], []
        for cell, pair in zip(self.cells, state or [None, None], strict=True):
            new_state.append(cell(x, pair))
            x = new_state[-1][0]
        return x, new_state


class Memory(NamedTuple):
    total: torch.Tensor
    extras: dict


class Nested(Layer):
    def forward(self, x, state=None):
        total = self.linear(x) + (state.total * state.extras["decay"][0] if state else 0)
        return {"y": total.tanh(), "nothing": None}, Memory(total, {"decay": (total.sigmoid(),)})


class Recursive(Layer):
    def forward(self, x, state=None):
        if state is None:
            return self.forward(x, torch.zeros_like(x))
        return state + x, self.linear(state + x).tanh()


class Delay(Layer):
    def forward(self, x, state=None):
        y = self.linear(x + sum(state or ()))
        return y, [x, y, y]


def follow(model, inputs):
    state, results = None, []
    for x in inputs:
        y, state = model(x, state)
        results.append((y, state))
    return results


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "make",
    [
        LSTMPairs,
        Nested,
        Recursive,
        Delay,
        lambda: nn.GRU(WIDTH, WIDTH, batch_first=True),
        lambda: nn.LSTM(WIDTH, WIDTH, 2),
    ],
    ids=["pairs", "nested", "recursive", "returns its input", "nn.GRU", "nn.LSTM"],
)
def test_state_passed_back_continues_the_sequence(shared, make, device):
    plain, inputs = make().eval().to(device), torch.randn(6, 2, 3, WIDTH, device=device)
    options = GRAPHED | {"placement": "engine"} if device == "cuda" else STATIC
    model = accelerate(copy.deepcopy(plain), **options, **shared)
    for _ in range(2):  # and None starts a new one
        results, expected = follow(model, inputs), follow(plain, inputs)
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-2 if device == "cuda" else 1e-5)
        assert type(results[-1][1]) is type(expected[-1][1])
    assert (status(model)["module"].reason, status(model)["module"].engine_calls) == (None, 12)


def test_it_is_the_same_module_and_can_be_restored(fresh, log):
    model, x = Layer(), torch.randn(3, WIDTH)
    plain, signature = copy.deepcopy(model), inspect.signature(model.forward)
    assert accelerate(model, **CPU, **fresh) is model
    assert (inspect.signature(model.forward), model.state_dict().keys()) == (signature, plain.state_dict().keys())
    model(x)
    log.clear()
    for each in (model, plain):
        each.load_state_dict({name: tensor * 2 for name, tensor in each.state_dict().items()})
    torch.testing.assert_close(model(x=x[:1]), plain(x[:1]))
    assert not builds(log)
    assert status(model)["module"].runs_on == "onnxruntime"
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), plain(x))

    assert restore(model) is model
    assert vars(model).keys() == vars(plain).keys()
    assert torch.equal(model(x), plain(x))
    assert status(model)["module"].runs_on == "pytorch"


class Keeper(Layer):
    """Each way to keep state, none of which shows in the first results."""

    def __init__(self, remember):
        super().__init__()
        self.remember, self.count, self.loose, self.array = remember, 0, torch.zeros(()), np.zeros(1)
        self.history = collections.deque(maxlen=2)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        y = self.linear(x) + self.total + self.loose + self.count // 3 + float(self.array[0]) // 3 + sum(self.history)
        self.remember(self, x.sum())
        return y


REMEMBER = {
    "attribute": lambda self, value: setattr(self, "loose", self.loose + value),
    "buffer": lambda self, value: self.total.add_(value),
    "new buffer": lambda self, value: setattr(self, "total", self.total + value),
    "through data": lambda self, value: self.loose.data.add_(value),
    "new data": lambda self, value: setattr(self.total, "data", self.total + value),
    "parameter": lambda self, value: self.linear.bias.data.add_(value),
    "counter": lambda self, value: setattr(self, "count", self.count + 1),
    "deque": lambda self, value: self.history.append(value),
    "array": lambda self, value: np.add(self.array, 1, out=self.array),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", REMEMBER)
def test_a_module_that_keeps_state_inside_stays_in_pytorch(fresh, log, way, mode):
    plain = Keeper(REMEMBER[way])
    model = accelerate(copy.deepcopy(plain), **CPU, **fresh)
    with mode():
        for x in [torch.zeros(1, WIDTH)] * 2 + list(torch.randn(wary.PATIENCE + 2, 1, WIDTH)):
            assert torch.equal(model(x), plain(x))
    assert "changes the module" in status(model)["module"].reason
    assert log.text.count("stays in PyTorch") == 1
    assert not builds(log)


def test_batch_norm_learns_in_training_and_gets_an_engine_after(shared):
    plain, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)), torch.randn(4, WIDTH)
    model = accelerate(copy.deepcopy(plain), **STATIC, **shared)
    for training, runs_on in ((False, "onnxruntime"), (True, "pytorch"), (False, "onnxruntime")):
        torch.testing.assert_close(model.train(training)(x), plain.train(training)(x))
        assert status(model)["module"].runs_on == runs_on


class Tabled(Layer):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(WIDTH) / WIDTH
        return self.linear(x) + self.table


def test_a_table_filled_on_the_first_call_is_no_obstacle_and_its_edits_are_followed(shared):
    plain, x = Tabled(), torch.randn(1, WIDTH)
    model = accelerate(copy.deepcopy(plain), **STATIC, **shared)
    for _ in range(3):
        torch.testing.assert_close(model(x), plain(x))
        for each in (model, plain):
            each.table.mul_(2)
    assert status(model)["module"].engine_calls == 2


class Scaled(Layer):
    def __init__(self):
        super().__init__()
        self.scale = np.ones(1)

    def forward(self, x):
        return self.linear(x) * float(self.scale[0])


def test_an_edit_to_an_array_is_followed(shared):
    model, x = accelerate(Scaled(), **STATIC, **shared), torch.randn(1, WIDTH)
    before = model(x)
    model.scale *= 2
    torch.testing.assert_close(model(x), 2 * before)
    assert status(model)["module"].engine_calls == 2


def test_recurrent_layers_share_an_engine_between_checkpoints(shared):
    models = [accelerate(nn.GRU(WIDTH, WIDTH).eval(), **STATIC, **shared) for _ in range(2)]
    assert not torch.equal(*(model(torch.ones(1, 1, WIDTH))[0] for model in models))
    assert len({status(model)["module"].engine.folder for model in models}) == 1


class Meddler(Layer):
    def forward(self, x, state, change):
        {"append": state.append, "write": state[0].add_}[change](self.linear(x))
        return sum(state)


@pytest.mark.parametrize("change", ["append", "write"])
def test_changes_to_an_argument_reach_the_caller(fresh, change):
    plain, states = Meddler(), ([torch.zeros(1, WIDTH)], [torch.zeros(1, WIDTH)])
    model = accelerate(copy.deepcopy(plain), **CPU, **fresh)
    for x in torch.randn(wary.PATIENCE + 2, 1, WIDTH):
        assert torch.equal(model(x, states[0], change), plain(x, states[1], change))
    torch.testing.assert_close(*states)
    assert "changes its arguments" in status(model)["module"].reason


class Clock(Layer):
    def forward(self, x, time):
        return self.linear(x) * time, time + 1


@pytest.mark.parametrize(("time", "reason"), [(0.5, "would freeze"), (1, "each needed a new engine")])
def test_a_python_number_as_state_is_right_and_builds_are_bounded(fresh, log, monkeypatch, time, reason):
    monkeypatch.setattr(wary, "PATIENCE", 2)
    plain, x = Clock(), torch.randn(1, WIDTH)
    model = accelerate(copy.deepcopy(plain), **STATIC, **fresh)
    for _ in range(6):
        torch.testing.assert_close(result := model(x, time), plain(x, time))
        time = result[1]
    assert reason in status(model)["module"].reason
    assert sum(message.startswith("building") for message in builds(log)) <= 2


class Dice(Layer):
    def __init__(self, roll):
        super().__init__()
        self.roll = roll

    def forward(self, x):
        return self.linear(x) + 1e-4 * self.roll()  # too little for a comparison with PyTorch to notice


@pytest.mark.parametrize("roll", [lambda: torch.rand(()), lambda: random.random(), lambda: np.random.rand()])
def test_random_numbers_are_never_frozen(fresh, roll):
    model, x = accelerate(Dice(roll), **STATIC, **fresh), torch.randn(1, WIDTH)
    assert len({model(x).sum().item() for _ in range(10)}) > 1
    assert "random numbers" in status(model)["module"].reason


class Echo(Layer):
    def forward(self, xs):
        return type(xs)(self.linear(x) for x in xs)


def test_a_list_and_a_tuple_are_different_calls(shared):
    model, xs = accelerate(Echo(), **STATIC, **shared), torch.randn(2, 1, WIDTH)
    assert [type(model(kind(xs))) for kind in (list, tuple, list)] == [list, tuple, list]


def test_gradients_flow_through_pytorch(fresh):
    model = accelerate(Layer(), **CPU, **fresh)
    with torch.enable_grad():
        model(torch.randn(1, WIDTH)).sum().backward()
    assert model.linear.weight.grad.any()
    assert "torch.no_grad()" in status(model)["module"].reason


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        (torch.tanh, {}, TypeError, "pipeline or a torch.nn.Module"),
        (nn.Tanh(), {}, TypeError, "no parameters"),
        (nn.ModuleList([Layer()]), {}, TypeError, "no forward"),
        (Layer(), {"low_vram": True}, OptionError, "--low-vram"),
        (Layer(), {"torch_fallback": "vae"}, OptionError, "--torch-fallback"),
    ],
)
def test_what_cannot_be_accelerated_is_refused_with_the_cause(model, options, error, cause):
    with pytest.raises(error, match=cause):
        accelerate(model, **options)
