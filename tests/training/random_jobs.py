"""Small training jobs whose model, optimizers and schedulers are drawn from a seed."""

import functools
import random

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR, AveragedModel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from tests.training import custom_optimizers as custom

WIDTH = 4


class ExtraState(nn.Module):
    """Keeps a history that grows, outside its buffers."""

    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.history.append(x.detach().mean())
        return x - sum(self.history) / 10

    def get_extra_state(self):
        return {"history": list(self.history), "count": len(self.history)}

    def set_extra_state(self, state):
        self.history = list(state["history"])
        assert len(self.history) == state["count"]


class StoredNegated(nn.Linear):
    """Its hooks store the weight under another name, and negated."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_state_dict_post_hook(lambda *arguments: self._rename(*arguments[1:3], "weight", "negated"))
        self.register_load_state_dict_pre_hook(lambda *arguments: self._rename(*arguments[1:3], "negated", "weight"))

    @staticmethod
    def _rename(state, prefix, old, new):
        state[prefix + new] = -state.pop(prefix + old)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self[2].weight = self[0].weight


class Unused(nn.Linear):
    """Its parameters never get a gradient, and so no state."""

    def forward(self, x):
        return x


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        table = EmbeddingBagConfig(name="item", embedding_dim=WIDTH, num_embeddings=6, feature_names=["item"])
        self.ebc = EmbeddingBagCollection([table])

    def forward(self, x):
        ids = KeyedJaggedTensor(["item"], x.argmax(1), lengths=torch.ones(len(x), dtype=torch.long))
        return x + self.ebc(ids).values().to(x.dtype)


def compiled(module):
    """Has the wrapper of `torch.compile`, and takes no time to compile."""
    wrapper = torch.compile(module, backend="eager")
    wrapper.forward = module.__call__
    return wrapper


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "unused": lambda: Unused(WIDTH, WIDTH),
    "tied": Tied,
    "extra_state": ExtraState,
    "hooks": StoredNegated,
    "bags": Bags,
    "compiled": lambda: compiled(nn.Linear(WIDTH, WIDTH)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}

OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
    },
    "LBFGS": functools.partial(optim.LBFGS, max_iter=2, history_size=3),
    "momentum": functools.partial(optim.SGD, momentum=0.9),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, foreach=True),
    "fused": functools.partial(optim.AdamW, fused=True),
    "tensor_rate": lambda weights, lr: optim.Adam(weights, lr=torch.tensor(lr)),
    "RowWiseAdagrad": RowWiseAdagrad,
    **{
        name: getattr(custom, name)
        for name in ("CountsInState", "CountsInGroup", "OwnStateDict", "Hooked", "Nested", "Listed", "WideState")
    },
}
MATRICES_ONLY = ("Muon", "RowWiseAdagrad")


class Factor:
    """A schedule with state of its own, which LambdaLR saves."""

    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / self.calls


def _peaks(optimizer):
    return [0.05 * (index + 1) for index in range(len(optimizer.param_groups))]


SCHEDULERS = {
    "none": lambda o: None,
    "step": lambda o: schedulers.StepLR(o, 2, 0.5),
    "multi_step": lambda o: schedulers.MultiStepLR(o, [1, 4, 4]),
    "constant": lambda o: schedulers.ConstantLR(o, total_iters=4),
    "linear": schedulers.LinearLR,
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.8),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 9),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 7),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (step + 1)),
    "callable": lambda o: schedulers.LambdaLR(o, Factor()),
    "multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, _peaks(o), 2, cycle_momentum="betas" in o.defaults),
    "one_cycle": lambda o: schedulers.OneCycleLR(o, _peaks(o), 12, cycle_momentum="betas" in o.defaults),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1, factor=0.5, threshold=0.5),
    "swa": lambda o: SWALR(o, 0.002, anneal_epochs=5),
    "sequential": lambda o: schedulers.SequentialLR(o, [SCHEDULERS[n](o) for n in ("linear", "cosine")], [3]),
    "chained": lambda o: schedulers.ChainedScheduler([SCHEDULERS[n](o) for n in ("constant", "multi_step")]),
}

GROUPINGS = ("flat", "named", "groups", "named_groups")
WRAPPERS = ("keyed", "keyed_groups", "combined", "warmup", "clipping", "warmup_of_combined")


def draw_recipe(draw: random.Random):
    parts = []
    for _ in range(draw.choice([1, 1, 2])):
        part = {
            "optimizer": draw.choice(list(OPTIMIZERS)),
            "form": draw.choice(GROUPINGS * 3 + WRAPPERS),
            "scheduler": draw.choice(list(SCHEDULERS)),
        }
        if part["optimizer"] == "LBFGS":
            part["form"] = draw.choice(["flat", "named", "keyed"])
        parts.append(part)
    return {
        "layers": draw.choices(list(LAYERS), k=draw.randint(0, 3)),
        "dtype": draw.choice([torch.float32, torch.float32, torch.bfloat16]),
        "is_compiled": draw.random() < 0.2,
        "parts": parts,
        "has_scaler": draw.random() < 0.3,
        "has_average": draw.random() < 0.3,
    }


def build_optimizer(named, optimizer, form):
    make = functools.partial(OPTIMIZERS[optimizer], lr=0.02)
    if optimizer in MATRICES_ONLY:
        named = [(name, weight) for name, weight in named if weight.dim() == 2]
    members = named if form.startswith("named") else [weight for _, weight in named]
    if form in ("flat", "named"):
        return make(members)
    if form in GROUPINGS:
        return make([{"params": members[1::2], "lr": 0.01, "name": "odd"}, {"params": members[::2], "name": "even"}])
    if form.endswith("combined"):
        halves = [KeyedOptimizerWrapper(dict(half), make) for half in (named[::2], named[1::2])]
        keyed = CombinedOptimizer([halves[0], ("second", halves[1])])
    else:
        keyed = KeyedOptimizerWrapper(dict(named), make)
    keyed.save_param_groups(form == "keyed_groups")
    if form == "clipping":
        return GradientClippingOptimizer(keyed, GradientClipping.NORM, max_gradient=0.1)
    if form.startswith("warmup"):
        return WarmupOptimizer(keyed, [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.1)], lr=0.02)
    return keyed


class Job:
    """A model with one tower for each optimizer. The towers are alike, so nothing but names tells them apart."""

    def __init__(self, recipe, seed):
        torch.manual_seed(seed)
        self.dtype = recipe["dtype"]
        names = ["linear", *recipe["layers"], "linear"]
        towers = [nn.Sequential(*(LAYERS[name]() for name in names)) for _ in recipe["parts"]]
        model = nn.Sequential(*towers).to(self.dtype)
        self.average = None
        if recipe["has_average"] and not {"compiled", "hooks"} & set(names):  # a copy would call the original
            self.average = AveragedModel(model)
        self.model = compiled(model) if recipe["is_compiled"] else model
        self.optimizers = []
        self.schedulers = []
        for tower, part in zip(towers, recipe["parts"]):
            own = set(tower.parameters())
            named = [(name, weight) for name, weight in self.model.named_parameters() if weight in own]
            self.optimizers.append(build_optimizer(named, part["optimizer"], part["form"]))
            self.schedulers.append(SCHEDULERS[part["scheduler"]](self.optimizers[-1]))
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2) if recipe["has_scaler"] else None
        self.needs_closure = [part["optimizer"] == "LBFGS" for part in recipe["parts"]]

    def objects(self):
        objects = {"model": self.model, "scaler": self.scaler, "average": self.average}
        for index, (optimizer, scheduler) in enumerate(zip(self.optimizers, self.schedulers)):
            objects[f"optim{index}"] = optimizer
            objects[f"schedule{index}"] = scheduler
        return {name: value for name, value in objects.items() if value is not None}

    def train(self, steps):
        for step in steps:
            batch = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step)).to(self.dtype)
            backward = functools.partial(self._backward, batch)
            loss = backward()
            for optimizer, scheduler, needs_closure in zip(self.optimizers, self.schedulers, self.needs_closure):
                optimizer.step(backward if needs_closure else None)
                if isinstance(scheduler, schedulers.ReduceLROnPlateau):
                    scheduler.step(loss.item())
                elif scheduler:
                    scheduler.step()
            if self.scaler:
                self._update_scaler(loss)
            if self.average:
                self.average.update_parameters(self.model)
            self.model.zero_grad()

    def _backward(self, batch):
        self.model.zero_grad()
        loss = (self.model(batch).tanh() - batch.flip(1)).square().mean()
        loss.backward()
        return loss.detach()

    def _update_scaler(self, loss):
        """Steps it on a parameter of its own, since it does not take every optimizer and dtype."""
        weight = nn.Parameter(loss.float())
        self.scaler.scale(weight).backward()
        self.scaler.step(optim.SGD([weight]))
        self.scaler.update()

    def outcome(self):
        """All that tells this job from one that has taken another course."""
        outcome = {f"model.{name}": value for name, value in self.model.named_parameters()}
        outcome.update({f"model.{name}": value for name, value in self.model.named_buffers()})
        if self.average:
            outcome.update({f"average.{name}": value for name, value in self.average.named_parameters()})
        for index, optimizer in enumerate(self.optimizers):
            outcome[f"rates{index}"] = [float(group["lr"]) for group in optimizer.param_groups]
        outcome["scale"] = self.scaler and self.scaler.get_scale()
        return outcome
