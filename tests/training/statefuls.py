"""Small objects to save, and the round trip that the tests of single kinds of state share."""

import warnings

import ckpt


class Holder:
    """A Stateful that takes whatever it is given."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def round_trip(path, saved, fresh, **options):
    """Saves one object and loads another, which it returns. A warning is an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.CheckpointWarning)
        ckpt.save(path / "saved", {"it": saved, "step": 1}, **options)
        state = {"it": fresh, "step": 0}
        ckpt.load(path / "saved", state, **options)
    return state["it"]
