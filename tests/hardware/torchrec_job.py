"""A TorchRec job with three fused tables. Everything here runs on a rank."""

import functools
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, comm, embeddingbag, types
from torchrec.distributed import sharding_plan as sp
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

from ckpt import modules
from samples.sharding_2d import shard_2d
from tests.fully_sharded import fully_sharded
from tests.hardware.checks import Checks, Part, rank_device
from tests.uvm_cache import uvm_caches

TABLES = {"a": (2101, 16), "b": (1802, 32), "c": (2503, 16)}
GROUP_SIZE = 2
_BATCH = 8


@contextmanager
def checks(folder, strategy=None, **options):
    """`strategy` names a 2D strategy. Without one the job is 1D."""
    options_2d = {"sharding_group_size": GROUP_SIZE} if strategy else {}
    with ExitStack() as stand_ins:
        if strategy == "FULLY_SHARDED":
            options_2d.update(stand_ins.enter_context(fully_sharded()))
        if options.get("kernel") == "fused_uvm_caching" and rank_device().type == "cpu":
            stand_ins.enter_context(uvm_caches())
        yield Checks(functools.partial(TorchRecJob, options_2d=options_2d, **options), folder)


class Model(nn.Module):
    def __init__(self, data_type):
        super().__init__()
        tables = [
            EmbeddingBagConfig(rows, width, name, data_type, feature_names=[name])
            for name, (rows, width) in TABLES.items()
        ]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = nn.Linear(sum(width for _, width in TABLES.values()), 1)

    def forward(self, features):
        return self.head(self.bags(features).values()).squeeze(1)


def _fused_params(optimizer, kernel, counter):
    params = {"optimizer": EmbOptimType[optimizer], "learning_rate": 0.05, "stochastic_rounding": False}
    if "uvm" in kernel:
        params["uvm_host_mapped"] = True  # managed memory can hang a GPU that several processes share
    if counter:
        params["weight_decay"] = 0.01
        params["weight_decay_mode"] = fbgemm.WeightDecayMode.COUNTER
        params["counter_based_regularization"] = fbgemm.CounterBasedRegularizationDefinition(
            counter_weight_decay_mode=fbgemm.CounterWeightDecayMode.DECOUPLE,
            counter_halflife=3,
            adjustment_iter=1,
            max_counter_update_freq=2,
        )
    return params


def _plan(bags, sharder, kernel, size, other_plan):
    if other_plan:  # it only splits column blocks, which leaves row-wise state exact
        blocks = sp.column_wise(ranks=[block % size for block in range(4)])
        tables = {"a": sp.row_wise(), "b": blocks, "c": sp.table_wise(rank=0)}
    else:
        tables = {"a": sp.table_wise(rank=1), "b": sp.column_wise(ranks=[0, 1]), "c": sp.row_wise()}
    local_size = min(size, comm.get_local_size())
    plan = sp.construct_module_sharding_plan(bags, tables, sharder, local_size, size, rank_device().type)
    for sharding in plan.values():
        sharding.compute_kernel = kernel
    return types.ShardingPlan({"bags": plan})


class TorchRecJob:
    """The other plan is always 1D, and shards each table in another way."""

    def __init__(
        self,
        seed,
        other_plan,
        *,
        options_2d=None,
        optimizer="EXACT_ROWWISE_ADAGRAD",
        counter=False,
        kernel="fused",
        data_type="FP32",
        our_sharder=False,
    ):
        self._device = rank_device()
        self._is_2d = bool(options_2d) and not other_plan
        self._can_train = self._device.type == "cuda" or optimizer == "EXACT_ROWWISE_ADAGRAD"
        torch.manual_seed(seed)
        model = Model(DataType[data_type])
        sharders = modules if our_sharder else embeddingbag
        sharder = sharders.EmbeddingBagCollectionSharder(fused_params=_fused_params(optimizer, kernel, counter))
        plan = _plan(model.bags, sharder, kernel, GROUP_SIZE if self._is_2d else dist.get_world_size(), other_plan)
        torch.manual_seed(100 * seed + dist.get_rank())
        if self._is_2d:
            self._model = shard_2d(model, plan=plan, sharders=[sharder], **options_2d)
            self._model.sync()
        else:
            self._model = DistributedModelParallel(model, device=self._device, plan=plan, sharders=[sharder])
        self._head = {key: value for key, value in self._model.named_parameters() if "head" in key}
        self._dense = KeyedOptimizerWrapper(self._head, functools.partial(torch.optim.Adagrad, lr=0.05))
        self._optimizer = CombinedOptimizer([self._model.fused_optimizer, self._dense])
        self.state = {"model": self._model, "optim": self._optimizer}

    def train(self, steps, sync=True):
        for step in steps:
            random = torch.Generator().manual_seed(100 * step + dist.get_rank())
            if self._can_train:
                self._step(random)
            else:
                self._change_by_hand(step, random)
            if sync and self._is_2d:
                self._model.sync()

    def parts(self):
        """Tables are read from the kernels. Row-wise state is repeated over the columns that it governs."""
        parts = []
        for tables, kernel in self._kernels():
            kernel.flush()
            if self._device.type == "cuda":
                torch.cuda.synchronize()  # a UVM table's memory is read by the host
            for table, weight, state in zip(tables, kernel.split_embedding_weights(), kernel.split_optimizer_states()):
                tensors = {"weight": weight, **{f"state{index}": tensor for index, tensor in enumerate(state)}}
                for name, tensor in tensors.items():
                    values = tensor if tensor.dim() == 2 else tensor[:, None].expand(weight.shape)
                    parts.append(Part(f"{table.name}.{name}", values, table.local_metadata.shard_offsets))
            parts.append(Part("iter", kernel.iter))
        for key, parameter in self._head.items():
            parts.append(Part(key, parameter))
            parts.append(Part(f"{key}.sum", self._dense.state[parameter]["sum"]))
        return parts

    def _kernels(self):
        lookups = self._model.module.bags._lookups
        return [(one.config.embedding_tables, one.emb_module) for lookup in lookups for one in lookup._emb_modules]

    def _step(self, random):
        lengths = torch.randint(1, 4, (len(TABLES), _BATCH), generator=random)
        ids = [
            torch.randint(rows, (int(of_table.sum()),), generator=random)
            for (rows, _), of_table in zip(TABLES.values(), lengths)
        ]
        features = KeyedJaggedTensor(list(TABLES), torch.cat(ids), lengths=lengths.flatten())
        labels = torch.randn(_BATCH, generator=random)
        self._optimizer.zero_grad()
        nn.functional.mse_loss(self._model(features.to(self._device)), labels.to(self._device)).backward()
        self._optimizer.step()

    def _change_by_hand(self, step, random):
        """Stands in for a step of an optimizer that FBGEMM runs only on a GPU."""
        for _, kernel in self._kernels():
            kernel.set_optimizer_step(step + 1)
            for weight, state in zip(kernel.split_embedding_weights(), kernel.split_optimizer_states()):
                rows = torch.randperm(len(weight), generator=random)[:_BATCH]
                for tensor in (weight, *state):
                    tensor[rows] += torch.rand(tensor[rows].shape, generator=random)
