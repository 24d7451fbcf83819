"""Optimizers that keep their state in each of the ways that public ones do."""

import collections

import torch


class Descent(torch.optim.Optimizer):
    """Gradient descent along whatever `direction` makes of a parameter's gradient."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.begin_step()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight -= group["lr"] * self.direction(weight, group)

    def begin_step(self):
        pass


class CountsInState(Descent):
    def begin_step(self):
        self.state["clock"]["ticks"] = self.state["clock"].get("ticks", 0) + 1

    def direction(self, weight, group):
        return weight.grad / self.state["clock"]["ticks"]


class CountsInGroup(Descent):
    def begin_step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1

    def direction(self, weight, group):
        return weight.grad / group["step"]


class CountsInAttribute(Descent):
    ticks = 0

    def begin_step(self):
        self.ticks += 1

    def direction(self, weight, group):
        return weight.grad / self.ticks


class OwnStateDict(CountsInAttribute):
    def state_dict(self):
        return {**super().state_dict(), "ticks": self.ticks}

    def load_state_dict(self, state_dict):
        self.ticks = state_dict["ticks"]
        super().load_state_dict({name: state_dict[name] for name in ("state", "param_groups")})


class Hooked(CountsInAttribute):
    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, lr)
        self.register_state_dict_post_hook(lambda own, state: {**state, "ticks": own.ticks})
        self.register_load_state_dict_pre_hook(lambda own, state: setattr(own, "ticks", state["ticks"]))


class Nested(Descent):
    """Dicts of dicts, as in Shampoo."""

    def direction(self, weight, group):
        rows = weight.grad.reshape(len(weight), -1)
        block = self.state[weight].setdefault("block", {"factors": {0: torch.eye(len(weight), dtype=weight.dtype)}})
        block["factors"][0] += rows @ rows.T
        return (rows / block["factors"][0].diag()[:, None]).view_as(weight)


class Listed(Descent):
    """A list of tensors with gaps, as in SOAP, and a count that is a plain number."""

    def direction(self, weight, group):
        state = self.state[weight]
        state["step"] = state.get("step", 0) + 1
        factors = state.setdefault("factors", [torch.ones_like(weight), [], None])
        factors[0] += weight.grad.square()
        return weight.grad / factors[0] / state["step"]


class WideState(Descent):
    """A float32 moment and an integer count, whatever the parameter's dtype. torch's own load casts both."""

    def direction(self, weight, group):
        state = self.state[weight]
        moment = state.setdefault("exp_avg", torch.zeros(weight.shape))
        count = state.setdefault("count", torch.tensor(1001))
        count += 1
        return (moment.lerp_(weight.grad.float(), 0.1) / (count % 3 + 1)).to(weight.dtype)


class Windowed(Descent):
    """The last gradients in a deque, and a mode that is a string. torch's own load damages both."""

    def direction(self, weight, group):
        state = self.state[weight]
        window = state.setdefault("window", collections.deque(maxlen=2))
        window.append(weight.grad.clone())
        return sum(window) if state.setdefault("mode", "sum") == "sum" else weight.grad
