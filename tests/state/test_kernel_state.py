"""All that FBGEMM's training kernel remembers is saved, or is known to need no saving."""

import ast
import inspect
import textwrap
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType

import ckpt
from ckpt.state.compat.keyed import TorchRecKeyed
from converters import reshard
from tests.jobs import Spec
from tests.state.cached_job import build, kernel_of, train, vectors

KNOWN = {
    "in a state dict": "weights momentum1 momentum2 prev_iter row_counter",
    "in the manifest": "iter iter_cpu max_counter learning_rate_tensor",
    "given by the job or its plan": """
        D_offsets feature_dims hash_size_cumsum rows_per_table cache_hash_size_cumsum cache_index_table_map
        total_cache_hash_size cache_algorithm max_prefetch_depth prefetch_stream lxu_cache_locations_empty
        optimizer_args gwd_lower_bound cache_assoc""",
    "the cache, which a save flushes and a load empties": """
        lxu_cache_weights lxu_cache_state lxu_state lxu_cache_locking_counter timestep timesteps_prefetched
        lxu_cache_locations_list""",
    "of one step": "lxu_cache_locations _indices _offsets _vbe_B_offsets _vbe_max_B _writeback_precomputed_index",
    "rows on their way to a stream's readers": """
        prefetched_info prefetched_info_list res_copy_done res_count res_identities res_indices res_runtime_meta
        res_weights res_enabled_feature_mask _res_D_offsets_cpu _res_all_features_device_placed
        _res_all_features_enabled _res_cache_copy_done_token _res_compacted_rows _res_device_features
        _res_drain_count_cpu _res_drain_counter _res_drain_event _res_hbm_copy_done _res_hbm_copy_done_token
        _res_hbm_count_buf _res_hbm_dim _res_hbm_dims_equal _res_hbm_indices_buf _res_hbm_linear_mask
        _res_hbm_weights_buf _res_num_features _res_rows_per_table_cpu _res_rows_seen _res_weights_offsets_cpu""",
    "for logs": """
        step debug_step bounds_check_warning cache_miss_counter table_wise_cache_miss uvm_cache_stats
        local_uvm_cache_stats last_reported_step last_reported_uvm_stats last_uvm_cache_print_state
        detailed_mem_breakdown_report_count""",
}
CLASSIFIED = {name for names in KNOWN.values() for name in names.split()}


def state_in(source):
    """Returns the buffers that a class registers, and the attributes that it changes outside `__init__`.

    It reads the source, since many of them exist only on a GPU, or under one optimizer.
    """
    names = set()
    for method in ast.parse(textwrap.dedent(source)).body[0].body:
        is_init = getattr(method, "name", "") == "__init__"
        for node in ast.walk(method):
            called = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""
            if called in ("register_buffer", "register_parameter", "_register_nonpersistent_buffers", "_apply_split"):
                given = [*node.args[:1], *(one.value for one in node.keywords if one.arg in ("name", "prefix"))]
                names.update(one.value for one in given if isinstance(one, ast.Constant))
            elif not is_init and (called in ("append", "extend") or (called.endswith("_") and called[0] != "_")):
                names.add(own_attribute(node.func.value))
            elif not is_init and isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(own_attribute(node))
    return names - {None}


def own_attribute(node):
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self" else None


@pytest.mark.each_release
def test_every_buffer_and_counter_of_the_kernel_is_classified():
    found = state_in(inspect.getsource(fbgemm.SplitTableBatchedEmbeddingBagsCodegen))
    assert {"weights", "max_counter", "iter_cpu", "timestep"} <= found
    assert found - CLASSIFIED == set(), "save these, or add them to KNOWN under the reason why not"


def test_each_way_to_keep_state_is_found():
    source = """
    class Kernel:
        def __init__(self):
            self.option = 1
            self.register_buffer("buffer", None)
            self._apply_split(None, prefix="split")
        def forward(self):
            self.counter += 1
            self.tensor.add_(1)
            self.item[0] = 1
            self.queue.append(1)
    """
    assert state_in(source) == {"buffer", "split", "counter", "tensor", "item", "queue"}


def counting_job():
    mode = fbgemm.LearningRateMode.TAIL_ID_LR_INCREASE
    counters = fbgemm.CounterBasedRegularizationDefinition(
        counter_halflife=100, adjustment_iter=1, adjustment_ub=0.5, learning_rate_mode=mode, max_counter_update_freq=3
    )
    model = build(
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        weight_decay_mode=fbgemm.WeightDecayMode.COUNTER,
        counter_based_regularization=counters,
    )
    return {"model": model, "optim": model.fused_optimizer}


def save_and_resume(spec, path):
    unbroken, resumed = counting_job(), counting_job()
    for _ in range(3):
        train(unbroken["model"], 1, 6)
    kernel_of(unbroken["model"]).max_counter.fill_(40 + 10 * dist.get_rank())  # only a GPU computes it
    ckpt.save(path / "a", unbroken)
    with mock.patch.object(TorchRecKeyed, "max_counter", return_value=None):
        ckpt.save(path / "older", unbroken)
    assert ckpt.load(path / "a", resumed).notes == []
    train(unbroken["model"], 1, 6)
    train(resumed["model"], 1, 6)
    assert torch.equal(vectors(resumed["model"]), vectors(unbroken["model"]))


def loaded_counters(spec, path, names):
    results = []
    for name in names:
        job = counting_job()
        kernel_of(job["model"]).max_counter.fill_(99)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ckpt.CheckpointWarning)
            notes = ckpt.load(path / name, job).notes
        kinds = [note.kind for note in notes if "max_counter" in note.message]
        results.append((kernel_of(job["model"]).max_counter.item(), kinds))
    return results


@pytest.mark.slow
def test_max_counter_follows_its_shards(tmp_path):
    Spec(2).run(save_and_resume, tmp_path)
    reshard(tmp_path / "a", tmp_path / "one", topology=ckpt.Topology(1))
    assert Spec(1).run(loaded_counters, tmp_path, ["a", "one"]) == [[(50, ["merged"])] * 2]
    older = (1, ["invented"])
    assert Spec(2).run(loaded_counters, tmp_path, ["one", "older"]) == [[(40, []), older], [(50, []), older]]
