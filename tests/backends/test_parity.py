"""The same maths as PyTorch through a series of switches, of tensors, rows and columns, in every supported mode."""

from functools import partial

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.utils import set_z3_leaf_modules

from tests.support.engines import BF16, FP16, OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, adamw
from tests.support.models import Experts, Net, TwoLayers
from tests.support.twin import Twin
from tests.support.versions import NEEDS_TINY_HPZ

pytestmark = pytest.mark.every_stage

TENSORS = [
    ["layers.1.linear.weight"],  # leaves the no-decay group empty at the start
    ["layers.1", "layers.2"],
    ["layers.2.linear", "embed", "gain"],
    ["head.bias"],
    ["*"],
    ["layers.0", "layers.1.norm.bias"],
    ["layers.1", "gain"],
]
ROWS = [
    ["embed.weight[10:]"],
    ["embed.weight[5:8,11]", "head.bias[-1]"],
    ["embed.weight[::2]", "layers.1.linear[2:5]", "layers.2"],
    ["embed", "layers.1.linear[0]", "layers.2", "!layers.2.linear[3]"],
    ["embed.weight[6]"],
    ["*", "!embed.weight[:6]"],
]
# The square matrices' shards begin and end inside rows. Six of seven columns are too many to be packed.
COLUMNS = [
    ["layers.0.linear.weight[:, 1,4]", "layers.2.linear.weight[:, 6]", "head.weight[:, ::3]"],
    ["layers.0.linear.weight[:, 2:5]", "layers.2.linear", "head.weight[:, 3]", "gain"],
    ["layers.0.linear.weight", "layers.2.linear.weight[:, :2]", "head.weight[:, 1:]"],
    ["layers.0.linear.weight[:, 0,3]", "layers.2", "!layers.2.linear.weight[:, 1:4]", "embed.weight[9:]"],
    ["layers.0.linear.weight[3:5]", "layers.2.linear.weight[:, 1]", "head.weight[:, 0,1]"],  # columns become rows
    ["layers.0.linear.weight[:, 3:5]", "head.weight"],
]
COLUMN_RATES = {"lr_scale": {"layers": 0.5, "layers.2.linear.weight[:, 1::2]": 3.0, "head.weight[:, 3]": 0}}


class LateAdagrad(torch.optim.Adagrad):
    """Also in torch 2.10, it takes parameters that its constructor has not seen."""

    def step(self):
        for param in (param for group in self.param_groups for param in group["params"] if not self.state[param]):
            self.state[param] = {"step": torch.tensor(0.0), "sum": torch.full_like(param, 0.01)}
        super().step()


def leaf_net():
    model = Net(experts=True)
    set_z3_leaf_modules(model, [Experts])
    return model


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.1)


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20)


CPU_ADAM = {"optimizer": partial(adamw, cls=DeepSpeedCPUAdam), "reference_optimizer": adamw}
WINDOW = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.3}
RATES = {
    "lr_scale": {
        "layers": 0.5,
        "layers.1.linear[1:3]": 3.0,
        "embed.weight[::3]": 0.25,
        "embed.weight[6]": 0,
        "gain": 2,
    },
    "thaw_warmup_steps": 3,
}
EVERY_SIZE = {
    "fp32": {},
    "rates": {"block": {**RATES, "on_freeze": "keep"}, "scheduler": cosine, **WINDOW},
    "bf16": {**BF16, "block": {"on_freeze": "keep"}},
    "fp16": {**FP16, **WINDOW},
    "accumulation and clipping": {**WINDOW, "block": {"on_freeze": "offload"}},
    "leaf module": {"make": leaf_net, **WINDOW},
    "optimizer offload": {**CPU_ADAM, **WINDOW, "zero": OFFLOAD_OPTIMIZER},
}
ONE_SIZE = {
    "scheduler": {"scheduler": cosine},
    "tied": {"make": partial(Net, tied=True), **WINDOW},
    "zero.Init": {"zero_init": True, **BF16},
    "persistent": {"zero": {"stage3_param_persistence_threshold": 50}},
    "all persistent, zero.Init": {"zero_init": True, "zero": {"stage3_param_persistence_threshold": 1000}, **BF16},
    "leaves by granularity": {"zero": {"stage3_module_granularity_threshold": 25}},
    "reentrant checkpointing": {"make": partial(Net, reentrant=True)},
    "checkpointing": {"make": partial(Net, reentrant=False)},
    "SGD": {"optimizer": sgd, "block": {"on_freeze": "keep"}},
    "FusedAdam": {"optimizer": partial(adamw, cls=FusedAdam), "reference_optimizer": adamw},
    "fused AdamW": {"optimizer": partial(adamw, cls=partial(torch.optim.AdamW, fused=True))},
    "NAdam": {"optimizer": partial(adamw, cls=torch.optim.NAdam), "block": {"on_freeze": "offload"}},
    "Adagrad": {
        "optimizer": partial(adamw, cls=partial(torch.optim.Adagrad, initial_accumulator_value=0.01)),
        "reference_optimizer": partial(adamw, cls=LateAdagrad),
    },
    "parameter offload": {"zero": OFFLOAD_PARAM, **BF16},
    "both offloads": {**CPU_ADAM, **FP16, "zero": OFFLOAD_OPTIMIZER | OFFLOAD_PARAM, "block": {"on_freeze": "offload"}},
    "AdamW on the host": {"zero": OFFLOAD_OPTIMIZER, "zero_force_ds_cpu_optimizer": False, **BF16},
    "all-reduce": {"zero": {"reduce_scatter": False}, **WINDOW},
    "no contiguous gradients": {"zero": {"contiguous_gradients": False, "overlap_comm": False}},
    "small sub-groups": {"zero": {"sub_group_size": 20}},
    "fp32 accumulation": {**BF16, **WINDOW, "data_types": {"grad_accum_dtype": "fp32"}},
    "rates, FusedAdam": {"optimizer": partial(adamw, cls=FusedAdam), "reference_optimizer": adamw, "block": RATES},
    "rates, SGD": {"optimizer": sgd, "block": {**RATES, "on_freeze": "offload"}, **BF16},
    "rates, offload": {**CPU_ADAM, **FP16, "zero": OFFLOAD_OPTIMIZER, "block": RATES},
    "timers": {"wall_clock_breakdown": True},
}


def run(sets, **options):
    twin = Twin(sets[0], **options)
    experts = ["moe.experts.1", "moe.fused[1:]"]
    if sets is COLUMNS:
        experts = ["moe.experts.1.weight[:, 2]", "moe.fused[:, 1,2,5]"]
    for index, patterns in enumerate(sets):
        if index:
            twin.select(patterns + experts * (index % 2 and twin.model.moe is not None))
        # Three steps on some sets, so that the order of their backward is known when the next switch comes.
        twin.train(3 if index % 2 else 1)
        if index == 2:
            twin.overflow()
            twin.train()


@pytest.mark.every_stage(0, 1, 2, mode="fp16", sets=ROWS, world_size=3)
@pytest.mark.every_stage(0, 1, 2, mode="rates", sets=TENSORS, world_size=2)
@pytest.mark.every_stage(0, mode="accumulation and clipping", sets=TENSORS, world_size=1)
@pytest.mark.every_stage(1, mode="bf16", sets=ROWS, world_size=1)
@pytest.mark.every_stage(2, mode="optimizer offload", sets=ROWS, world_size=3)
@pytest.mark.every_stage(2, mode="leaf module", sets=ROWS, world_size=2)
@pytest.mark.weekly(world_size=2, stage=3)  # CI runs these on the simulated device and on the oldest DeepSpeed
@pytest.mark.weekly(sets=TENSORS, stage=3)  # the sets of rows have whole tensors too
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("sets", [TENSORS, ROWS], ids=["tensors", "rows"])
@pytest.mark.parametrize("mode", EVERY_SIZE)
def test_main_modes(mode, sets):
    run(sets, **EVERY_SIZE[mode])


COLUMN_MODES = {
    **EVERY_SIZE,
    "rates": {"block": {**COLUMN_RATES, "thaw_warmup_steps": 3, "on_freeze": "keep"}, "scheduler": cosine, **WINDOW},
    "all kept": {"keep": "all", **BF16},
    "half kept, offloaded": {"keep": "half", **ONE_SIZE["both offloads"]},
    **{mode: ONE_SIZE[mode] for mode in ("zero.Init", "persistent", "reentrant checkpointing", "checkpointing")},
    "all-reduce": ONE_SIZE["all-reduce"],
}


@pytest.mark.filterwarnings("ignore:.*go from rows to columns")
@pytest.mark.every_stage(0, 1, 2)
@pytest.mark.weekly(world_size=4)
@pytest.mark.ranks(1, 2, 3, 4)
def test_columns():
    run(COLUMNS, keep="half", **WINDOW)


@pytest.mark.filterwarnings("ignore:.*go from rows to columns")
@pytest.mark.every_stage(0, mode="fp16")
@pytest.mark.every_stage(1, mode="rates")
@pytest.mark.every_stage(2, mode="optimizer offload")
@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", COLUMN_MODES)
def test_columns_in_other_modes(mode):
    run(COLUMNS, **COLUMN_MODES[mode])


@pytest.mark.every_stage(0, mode="tied")
@pytest.mark.every_stage(1, mode="fp32 accumulation")
@pytest.mark.every_stage(1, mode="AdamW on the host")
@pytest.mark.every_stage(2, mode="all-reduce")
@pytest.mark.every_stage(2, mode="reentrant checkpointing")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ONE_SIZE)
def test_other_modes(mode):
    run(TENSORS[:5] + ROWS[:5], **ONE_SIZE[mode])


@pytest.mark.stages(3)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("keep", ["half", "all"])
@pytest.mark.parametrize("mode", ["fp16", "leaf module", "tied", "persistent", "checkpointing", "both offloads"])
def test_budgets(mode, keep):
    """``make test-budgets`` runs every mode in this way."""
    run(TENSORS[:3] + ROWS[:2], keep=keep, **(EVERY_SIZE | ONE_SIZE)[mode])


# DeepSpeed keeps hpZ's groups for the life of the process.
@pytest.mark.stages(3)
@pytest.mark.ranks(4, fresh=True)
@NEEDS_TINY_HPZ
def test_hpz():
    run(TENSORS[:3] + ROWS[:3], zero={"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 10})


@pytest.mark.every_stage(2, world_size=2)
@pytest.mark.ranks(1, 2, 3)
def test_two_layers_take_turns_in_fp16():
    twin = Twin(
        ["first"],
        make=TwoLayers,
        zero={"overlap_comm": True},
        activation_checkpointing={"partition_activations": True, "contiguous_memory_optimization": True},
        **FP16,
    )
    for layer in ["first", "second"] * 3:
        twin.flip([layer], refresh=True)
        twin.train(2)
