"""The ways in which a job's state is handed over. Each is a Stateful, or a dict that its caller loads afterwards."""

from torch.distributed.checkpoint import state_dict as dcp_state
from torch.optim import Optimizer


class Wrapper:
    """Passes on the state dicts of what it holds."""

    def __init__(self, objects):
        self.objects = objects

    def state_dict(self):
        return {name: value.state_dict() for name, value in self.objects.items()}

    def load_state_dict(self, state):
        for name, value in self.objects.items():
            value.load_state_dict(state[name])


class Proxy:
    """Stands for one object, which no attribute shows."""

    def __init__(self, value):
        self.state_dict = lambda: value.state_dict()
        self.load_state_dict = lambda state: value.load_state_dict(state)


class NamedOptimizer:
    """An optimizer through `get_optimizer_state_dict`. torchtitan flattens the result."""

    def __init__(self, model, optimizer, flatten=False):
        self.model = model
        self.optimizer = optimizer
        self.options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_dict(self):
        return dcp_state.get_optimizer_state_dict(self.model, self.optimizer, options=self.options)

    def load_state_dict(self, state):
        dcp_state.set_optimizer_state_dict(self.model, self.optimizer, state, options=self.options)


class NamedModel:
    """A model through `get_model_state_dict`."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return dcp_state.get_model_state_dict(self.model)

    def load_state_dict(self, state):
        dcp_state.set_model_state_dict(self.model, state)


def by_names(objects, flatten=False):
    model = objects["model"]
    named = {name: NamedOptimizer(model, one, flatten) for name, one in objects.items() if isinstance(one, Optimizer)}
    return {**objects, **named, "model": NamedModel(model)}


# How each makes its Stateful, and which of these it hands over: that "whole", its "parts", or its "state_dict".
ROUTES = {
    "objects": (Wrapper, "parts"),
    "state_dicts": (Wrapper, "state_dict"),
    "wrapper": (Wrapper, "whole"),
    "proxies": (lambda objects: Wrapper({name: Proxy(one) for name, one in objects.items()}), "parts"),
    "app_state": (lambda objects: Wrapper(by_names(objects)), "whole"),
    "get_state_dict": (lambda objects: Wrapper(by_names(objects)), "state_dict"),
    "flattened": (lambda objects: Wrapper(by_names(objects, flatten=True)), "parts"),
}

OBJECTS_ARE_KNOWN = ("objects", "wrapper")
BY_NAMES = ("app_state", "get_state_dict", "flattened")


class Handover:
    """`state` is for `save` or `load`. After a load, `finish` does what is left to the caller."""

    def __init__(self, route, objects):
        make, self._form = ROUTES[route]
        self.stateful = make(objects)
        if self._form == "state_dict":
            self.state = {"app": self.stateful.state_dict()}
        else:
            self.state = {"app": self.stateful if self._form == "whole" else self.stateful.objects}

    def finish(self):
        if self._form == "state_dict":
            self.stateful.load_state_dict(self.state["app"])
