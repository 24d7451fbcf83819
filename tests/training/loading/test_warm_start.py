"""`load` with `include`, `exclude`, `rename` and `resize`, and the same selection in `convert`."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.optim.keyed import KeyedOptimizerWrapper

import ckpt
import converters
from tests import collisions, jobs
from tests.stock import assert_same

TABLES = {"user": (30, 8), "item": (20, 8)}
OPTIMIZERS = {
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.1),
    "named adam": lambda model: torch.optim.Adam(model.named_parameters(), 0.1),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5),
    "keyed": lambda model: KeyedOptimizerWrapper(
        dict(model.named_parameters()), lambda own: torch.optim.Adagrad(own, 0.1, initial_accumulator_value=0.5)
    ),
}


class Model(nn.Module):
    def __init__(self, tables, positions=5):
        super().__init__()
        self.tables = tables
        self.ebc = EmbeddingBagCollection(jobs.configs(tables))
        self.position = nn.Embedding(positions, 4)
        self.first = nn.Linear(sum(dim for _, dim in tables.values()), 4)
        self.head = nn.Linear(4, 1)

    def forward(self):
        ids = torch.cat([torch.arange(4) for _ in self.tables])
        features = KeyedJaggedTensor([f"f_{name}" for name in self.tables], ids, lengths=torch.ones_like(ids))
        return self.head(self.first(self.ebc(features).values()) + self.position.weight.sum(0)).square().sum()


def job(kind, tables=TABLES, steps=0, **options):
    torch.manual_seed(steps)
    model = Model(tables, **options)
    state = {"model": model, "optim": OPTIMIZERS[kind](model), "step": steps}
    train(state, steps)
    return state


def train(state, steps=1):
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"]().backward()
        state["optim"].step()


def values(state):
    """Each parameter with its optimizer state, by name."""
    found = {}
    for name, parameter in state["model"].named_parameters():
        found[name] = copy.deepcopy({"value": parameter.detach(), **state["optim"].state.get(parameter, {})})
    return found


def with_saved_rows(own, saved):
    return torch.cat([saved[: len(own)], own[len(saved) :]]) if saved.dim() else saved


def load(path, state, **edits):
    with pytest.warns(ckpt.CheckpointWarning) as caught:
        report = ckpt.load(path, state, **edits)
    assert len(caught) == 1, [str(warning.message) for warning in caught]
    assert (report.missing, report.unused) == ([], [])
    return report, str(caught[0].message)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    "edits",
    [
        {"exclude": ["model.first", "shop"]},
        {"exclude": ["*first*", "*.shop.*"]},
        {"include": ["user", "item", "model.position", "*head*", "optim", "step"]},
    ],
)
def test_a_new_table_and_a_wider_layer_stay_fresh(tmp_path, kind, edits):
    saved = job(kind, steps=2)
    ckpt.save(tmp_path / "a", saved)
    state = job(kind, {"shop": (7, 8), **TABLES})
    fresh = values(state)
    report, warning = load(tmp_path / "a", state, **edits)
    for name, own in values(state).items():
        assert_same(own, fresh[name] if "first" in name or "shop" in name else values(saved)[name])
    assert state["step"] == 2
    assert {"model.first.weight", "model.first.bias", "model.ebc.embedding_bags.shop.weight"} < set(report.left_out)
    assert "model.first.weight" in warning
    train(state)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("save", [ckpt.save, lambda path, state: dcp.save(state, checkpoint_id=path)])
def test_tables_take_the_rows_that_fit(tmp_path, kind, save):
    saved = job(kind, steps=2)
    save(tmp_path / "a", saved)
    state = job(kind, {"user": (45, 8), "item": (6, 8)}, positions=9)
    with pytest.raises(ckpt.CheckpointError, match="resize=True"):
        ckpt.load(tmp_path / "a", state)
    fresh = values(state)
    report, warning = load(tmp_path / "a", state, resize=True)
    for name, own in values(state).items():
        for part, tensor in own.items():
            old = values(saved)[name][part]
            own_rows = fresh[name].get(part, torch.zeros_like(tensor))
            assert torch.equal(tensor, with_saved_rows(own_rows, old)), (name, part)
    assert len(report.resized) == 3
    assert "from 30 to 45 rows" in warning
    train(state)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_renamed_table_takes_the_place_of_an_excluded_one(tmp_path, kind):
    saved = job(kind, {"product": (5, 8), **TABLES}, steps=2)
    ckpt.save(tmp_path / "a", saved)
    state = job(kind, {"user": (30, 8), "product": (20, 8)})
    load(tmp_path / "a", state, exclude=["product", "model.first"], rename={"item": "product"})
    assert_same(values(state)["ebc.embedding_bags.product.weight"], values(saved)["ebc.embedding_bags.item.weight"])


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("edits", [{"include": "model"}, {"exclude": ["optim", "step"]}])
def test_a_whole_optimizer_is_left_out(tmp_path, kind, edits):
    saved = job(kind, steps=2)
    ckpt.save(tmp_path / "a", saved)
    state = job(kind, steps=1)
    fresh = values(state)
    load(tmp_path / "a", state, **edits)
    for name, own in values(state).items():
        assert_same(own, {**fresh[name], "value": values(saved)[name]["value"]})
    assert state["step"] == 1


def test_an_optimizer_is_included_without_its_model(tmp_path):
    saved = job("adam", steps=2)
    ckpt.save(tmp_path / "a", saved)
    state = job("adam")
    fresh = values(state)
    load(tmp_path / "a", state, include="optim")
    for name, own in values(state).items():
        assert_same(own, {**values(saved)[name], "value": fresh[name]["value"]})


class Progress:
    def __init__(self, epoch):
        self.state = {"data": {"epoch": epoch, "offset": 10 * epoch}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_entry_of_a_stateful_keeps_its_value(tmp_path):
    ckpt.save(tmp_path / "a", {"progress": Progress(3)})
    progress = Progress(1)
    load(tmp_path / "a", {"progress": progress}, exclude="*.offset")
    assert progress.state == {"data": {"epoch": 3, "offset": 10}}


class App:
    def __init__(self, state, is_flat=False):
        self.parts = (state["model"], state["optim"])
        self.options = StateDictOptions(flatten_optimizer_state_dict=is_flat)

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.parts, options=self.options)))

    def load_state_dict(self, state):
        set_state_dict(
            *self.parts, model_state_dict=state["model"], optim_state_dict=state["optim"], options=self.options
        )


@pytest.mark.parametrize("wrap", [dict, lambda state: {"app": App(state)}, lambda state: {"app": App(state, True)}])
def test_a_stock_checkpoint_with_names_takes_all_edits(tmp_path, wrap):
    saved = job("named adam", steps=2)
    saved["optim"].param_groups[0]["lr"] = 0.03
    dcp.save(wrap(saved), checkpoint_id=tmp_path / "a")
    state = job("named adam", {"shop": (7, 8), "user": (45, 8), "product": (20, 8)}, steps=1, positions=9)
    fresh = values(state)
    edits = {"exclude": ["*.first.*", "shop"], "rename": {"item": "product"}, "resize": True}
    report, _ = load(tmp_path / "a", wrap(state), **edits)
    for name, own in values(state).items():
        old = fresh[name] if "first" in name or "shop" in name else values(saved)[name.replace("product", "item")]
        assert_same(own, {part: with_saved_rows(fresh[name][part], old[part]) for part in old})
    assert state["optim"].param_groups[0]["lr"] == 0.03
    assert any(note.kind == "changed" and "shop" in note.key for note in report.notes)


def test_positions_that_may_have_moved_are_reported(tmp_path):
    dcp.save(job("adam", {"user": (20, 8), "item": (20, 8)}, steps=2), checkpoint_id=tmp_path / "a")
    with pytest.warns(ckpt.CheckpointWarning) as caught:
        ckpt.load(tmp_path / "a", job("adam", {"item": (20, 8), "shop": (20, 8)}), exclude=["user", "shop"])
    assert any("goes by position" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("wrapped", ["saved", "live"])
def test_a_pattern_needs_no_wrappers(tmp_path, wrapped):
    states = {"saved": job("adam", steps=2), "live": job("adam")}
    given = {**states, wrapped: {**states[wrapped], "model": nn.ModuleDict({"module": states[wrapped]["model"]})}}
    states["live"]["model"].tower = nn.Linear(2, 2)
    fresh = values(states["live"])
    ckpt.save(tmp_path / "a", given["saved"])
    load(tmp_path / "a", given["live"], exclude=["model.first", "model.tower.*"])
    for name, own in values(states["live"]).items():
        assert_same(own, fresh[name] if name.startswith(("first", "tower")) else values(states["saved"])[name])


def test_what_no_pattern_names_is_still_checked(tmp_path):
    ckpt.save(tmp_path / "a", job("adam", steps=2))
    state = job("adam", {"shop": (7, 8), **TABLES})
    fresh = values(state)
    with pytest.raises(ckpt.CheckpointError, match=r"it lacks .*shop"):
        ckpt.load(tmp_path / "a", state, exclude=["model.first"])
    with pytest.raises(ckpt.CheckpointError, match=r"No key matches 'usr'\. Did you mean 'user'"):
        ckpt.load(tmp_path / "a", state, exclude=["model.first", "shop", "usr"])
    # Patterns come before the renaming, so this one would leave out nothing.
    with pytest.raises(ckpt.CheckpointError, match="No key matches 'shop'"):
        ckpt.load(tmp_path / "a", state, exclude=["shop"], rename={"item": "shop"})
    for name, own in values(state).items():
        assert_same(own, fresh[name])
    with pytest.warns(ckpt.CheckpointWarning, match="left out: .*first.*not in the checkpoint: .*shop"):
        ckpt.load(tmp_path / "a", state, exclude=["model.first"], strict=False)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("stock", [False, True])
def test_convert_leaves_out_the_state_of_a_parameter(tmp_path, kind, stock):
    saved = job(kind, steps=2)
    dcp.save(saved, checkpoint_id=tmp_path / "a") if stock else ckpt.save(tmp_path / "a", saved)
    result = converters.convert(tmp_path / "a", tmp_path / "b", exclude=["model.first.weight"])
    shapes = [getattr(entry, "shape", None) for entry in ckpt.open(tmp_path / "b").values()]
    if stock and kind in ("adam", "adagrad"):  # nothing says which parameter a position is
        assert any("model.first.weight" in note.message for note in result.notes)
        return
    assert (4, 16) not in shapes
    assert shapes.count((4,)) == len(values(saved)["first.bias"]) - 1
    state = job(kind, {"user": (30, 8), "item": (20, 8)})
    fresh = values(state)
    ckpt.load(tmp_path / "b", state, strict=False)
    for name, own in values(state).items():
        assert_same(own, fresh[name] if name == "first.weight" else values(saved)[name])


def test_open_takes_the_name_of_a_table(tmp_path):
    state = job("adam")
    ckpt.save(tmp_path / "a", state)
    opened = ckpt.open(tmp_path / "a")
    for name in ("user", "ebc.user"):
        assert name in opened
        assert (opened[name][:] == state["model"].ebc.embedding_bags["user"].weight.detach().numpy()).all()
    with pytest.raises(KeyError, match="Did you mean 'user'"):
        opened["usr"]
    with pytest.raises(KeyError, match=r"Did you mean 'model\.ebc\.embedding_bags\.item\.weight'"):
        opened["model.ebc.embedding_bags.items.weight"]
    with pytest.raises(KeyError, match="There are"):
        opened["model.ebc.embedding_bags.country.weight"]
    ckpt.save(tmp_path / "b", {"model": state["model"], "ema": state["model"]})
    with pytest.raises(KeyError, match="several tables"):
        ckpt.open(tmp_path / "b")["user"]


def _resized_on_ranks(spec, path):
    for name, rows in {"cw": 90, "rw": 50, "tw": 60, "dp": 20}.items():
        jobs.TABLES[name] = (rows, jobs.TABLES[name][1])  # in this process only
    model, optimizer = jobs.build(spec, seed=7)
    jobs.train(model, optimizer, range(1))
    fresh = jobs.truth(model, optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ckpt.CheckpointWarning)
        ckpt.load(path, {"model": model, "optim": optimizer}, resize=True, exclude=["model.mlp.0", "twcw"])
    return fresh, jobs.truth(model, optimizer), [str(warning.message) for warning in caught]


@pytest.mark.slow
def test_sharded_tables_are_resized_and_left_out(tmp_path):
    blocks = {"cw": (16, 16), "grid": (128, 128)}
    saved = jobs.Spec(2, sharding=blocks).run(jobs.stock_save, tmp_path / "a")[0]
    for fresh, got, messages in jobs.Spec(4, group=2, sharding=blocks).run(_resized_on_ranks, tmp_path / "a"):
        assert len(messages) == 1
        for key, tensor in got.items():
            is_left_out = "twcw" in key or key.startswith("mlp.0")
            assert torch.equal(tensor, fresh[key] if is_left_out else with_saved_rows(fresh[key], saved[key])), key


def _save_with_ids(spec, path):
    model, optimizer = collisions.build(spec)
    collisions.train(model, optimizer, range(4))
    ckpt.save(path, {"model": model, "optim": optimizer})
    return collisions.by_id(collisions.full_state(model, optimizer))


def _load_with_more_slots(spec, path):
    for name, (slots, *rest) in collisions.TABLES.items():
        collisions.TABLES[name] = (slots + 100, *rest)  # in this process only
    model, optimizer = collisions.build(spec, seed=7)
    fresh = collisions.full_state(model, optimizer)
    ckpt.load(path, {"model": model, "optim": optimizer}, resize=True)
    state = collisions.full_state(model, optimizer)
    (key,) = [key for key in state if key.endswith("lfu.weight")]
    return collisions.by_id(state), int((state[key] == fresh[key]).all(1).sum())


@pytest.mark.slow
def test_ids_keep_their_vectors_in_a_larger_managed_collision_table(tmp_path):
    saved = jobs.Spec(2).run(_save_with_ids, tmp_path / "a")[0]
    by_id, own_rows = jobs.Spec(3).run(_load_with_more_slots, tmp_path / "a")[0]
    assert by_id == saved
    assert own_rows == 303 - len(saved["lfu"]) - 3  # the last row of a shard is for the ids that it does not know
