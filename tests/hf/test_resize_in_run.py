"""A resize between two steps, against a PyTorch run in which every row has its own optimizer state."""

from functools import partial

import pytest
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import safe_get_full_optimizer_state

import deepspeed_ext as dsx
from tests.hf import zoo
from tests.support.engines import (
    BF16,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    adamw,
    assert_same_bits,
    initialize,
    make_config,
    our_warnings,
    raises_everywhere,
    train_step,
    weights,
)
from tests.support.models import build
from tests.support.twin import Twin

pytestmark = pytest.mark.every_stage

EMBED, HEAD, NORM = "lm.model.embed_tokens.weight", "lm.lm_head", "lm.model.final_layernorm"
CPU_ADAM = {"optimizer": partial(adamw, cls=DeepSpeedCPUAdam), "reference_optimizer": adamw}


class Lm(torch.nn.Module):
    def __init__(self, family="phi"):
        super().__init__()
        self.lm = zoo.build(family)

    def batch(self, seed, micro, rank):
        return zoo.batch(self.lm.config.vocab_size, hash((seed, micro, rank)) % 2**31)

    def forward(self, inputs):
        return self.lm(**inputs).loss


def resize(twin, size, trains):
    """``trains`` is what must be trainable afterwards."""
    before, reference = weights(twin.model), twin.reference
    dsx.hf.resize_token_embeddings(twin.model.lm, size, mean_resizing=False)
    twin._weights = after = weights(twin.model)

    reference.model.lm.resize_token_embeddings(size, mean_resizing=False)
    reference.params = dict(reference.model.named_parameters())
    for name, param in reference.params.items():
        kept = min(len(before[name]), len(param))
        assert_same_bits(after[name][:kept], before[name][:kept], name)
        param.data[kept:] = after[name][kept:]
    for name, row in list(reference.masters):
        if row >= len(reference.params[name]):
            reference.active.discard((name, row))
            reference.optimizer.state.pop(reference.masters.pop((name, row)), None)
    reference.select(trains, twin.on_freeze)
    twin.check(moved=False)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_old_rows_keep_their_state_and_new_rows_start_fresh(family):
    model = build(partial(Lm, family))
    table = [name for name, param in model.named_parameters() if len(param) == zoo.VOCABULARY]
    twin = Twin(table, partial(Lm, family))
    twin.train()
    ids = [getattr(module, "ds_id", None) for module in twin.model.modules()]
    resize(twin, 44, table)
    assert ids == [getattr(module, "ds_id", None) for module in twin.model.modules()]
    twin.train()
    twin.select([f"{name}[-7:]" for name in table])
    twin.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clipping": 0.1, "gradient_accumulation_steps": 2},
        {**BF16, "zero": {**OFFLOAD_OPTIMIZER, **OFFLOAD_PARAM}, **CPU_ADAM},
        {"zero": {"stage3_param_persistence_threshold": 1000, "zero_hpz_partition_size": 2}},
        {"optimizer": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)},
    ],
    ids=["clip", "bf16-offload", "persistent-hpz", "sgd"],
)
def test_growing_and_shrinking(options):
    trains = [EMBED, HEAD, NORM]
    twin = Twin(trains, Lm, **options)
    resize(twin, 39, trains)  # before there are any moments
    twin.train(2)
    resize(twin, 90, trains)  # all old rows end up on rank 0
    twin.train()
    resize(twin, 17, trains)
    twin.train()


@pytest.mark.every_stage(0, on_freeze="keep")
@pytest.mark.ranks(3)
@pytest.mark.parametrize("on_freeze", ["keep", "offload"])
def test_frozen_rows_keep_their_state(on_freeze):
    twin = Twin([f"{EMBED}[:4]", HEAD, NORM], Lm, block={"on_freeze": on_freeze}, **BF16)
    twin.train()
    twin.select([f"{EMBED}[2:30]", NORM])
    twin.train()
    resize(twin, 25, [f"{EMBED}[2:25]", NORM])
    resize(twin, 50, [f"{EMBED}[2:25]", NORM])
    twin.train()
    change = twin.select([EMBED, HEAD])
    assert change.resumed == (f"{EMBED}[0:2]", f"{HEAD}.weight[0:25]", f"{HEAD}.bias[0:25]")
    twin.train()


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_with_an_edit_a_waiting_freeze_and_an_old_loss():
    twin = Twin([EMBED, HEAD, NORM], Lm, block={"drop_rounding": "nearest"}, **BF16)
    # A training loop holds its last loss, and that holds autograd's record of the old shapes.
    loss = twin.engine(twin.batch())
    twin.engine.backward(loss)
    twin.finish(twin.expected_gradients())
    twin.edit(EMBED, lambda weight: weight[5].fill_(0.5))
    twin.model.lm.lm_head.requires_grad_(False)
    resize(twin, 41, [EMBED, NORM])
    twin.train()
    assert loss.grad_fn is not None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen_by_flag", [False, True])
def test_warns_when_no_selected_row_remains(frozen_by_flag):
    twin = Twin([f"{EMBED}[30:]", NORM], Lm)
    twin.params[EMBED].requires_grad_(not frozen_by_flag)
    with our_warnings() as messages:
        resize(twin, 30, [NORM])
    assert len(messages) == 1 and f"all selected rows of {EMBED}" in messages[0]
    twin.train()
    twin.flip([EMBED])
    twin.train()


@pytest.mark.stages(3, 1)
@pytest.mark.ranks(2)
def test_refusals_leave_the_run_as_it_was():
    twin = Twin([f"{EMBED}[30:]"], Lm)
    twin.engine.backward(twin.engine(twin.batch()))
    with raises_everywhere(dsx.SwitchError, "in the middle of an accumulation window"):
        dsx.hf.resize_token_embeddings(twin.model.lm, 41)
    twin.finish(twin.expected_gradients())
    with raises_everywhere(dsx.SwitchError, "every trainable row"):
        dsx.hf.resize_token_embeddings(twin.model.lm, 30)
    twin.train()

    engine = initialize(Lm(), make_config({"trainable": [EMBED]}), torch.optim.Adafactor)
    with raises_everywhere(dsx.UnsupportedError, "Adafactor keeps no state for single rows"):
        dsx.hf.resize_token_embeddings(engine.module.lm, 41)
    engine = initialize(zoo.build("mobilebert"), make_config({"trainable": ["cls.predictions.dense"]}))
    with raises_everywhere(dsx.UnsupportedError, "its rows would change their size"):
        dsx.hf.resize_token_embeddings(engine, 41)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_a_schedule_and_a_checkpoint_follow(tmp_path):
    def start():
        stages = [{"step": 0, "trainable": [EMBED]}, {"step": 2, "trainable": [f"{EMBED}[-4:]"]}]
        return initialize(Lm(), make_config({"schedule": {"type": "stages", "stages": stages}}))

    engine = start()
    train_step(engine, 0)
    engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    dsx.hf.resize_token_embeddings(engine.module.lm, 41)
    train_step(engine, 1)
    engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    before = weights(engine.module)[EMBED]
    train_step(engine, 2)
    assert (weights(engine.module)[EMBED] != before).any(1).tolist() == [False] * 37 + [True] * 4

    resumed = start()
    torch.manual_seed(5)
    dsx.hf.resize_token_embeddings(resumed.module.lm, 41, mean_resizing=False)
    resumed.load_checkpoint(tmp_path)
    train_step(resumed, 2)
    zoo.assert_same_tensors(weights(resumed.module), weights(engine.module))
    moments = [safe_get_full_optimizer_state(e.module.get_parameter(EMBED), "exp_avg") for e in (engine, resumed)]
    assert_same_bits(*moments)


@pytest.mark.ranks(2)
def test_a_schedule_that_is_set_after_a_load_and_a_resize_covers_what_it_did(tmp_path):
    schedule = {"type": "badam", "every": 1, "order": "ascending", "always": "auto"}
    engine, resumed = initialize(Lm(), make_config({"schedule": schedule})), initialize(Lm(), make_config())
    train_step(engine, 0)
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for each in (engine, resumed):
        torch.manual_seed(5)
        dsx.hf.resize_token_embeddings(each.module.lm, 41, mean_resizing=False)
    dsx.set_schedule(resumed, schedule)
    for each in (engine, resumed):
        for step in (1, 2):
            train_step(each, step)
    zoo.assert_same_tensors(weights(resumed.module), weights(engine.module))


@pytest.mark.ranks(2)
def test_frozen_state_is_still_parked_after_a_resize():
    engine = initialize(model := build(Lm), make_config())
    train_step(engine)
    model.lm.get_input_embeddings().requires_grad_(False)
    train_step(engine)
    dsx.hf.resize_token_embeddings(model.lm, model.lm.config.vocab_size + 3, mean_resizing=False)
    for _ in range(6):
        train_step(engine)
    assert dsx.summary(engine).parked_bytes and not dsx.summary(engine).kept_bytes


@pytest.mark.ranks(3)
def test_a_column_of_the_table_grows_and_shrinks_with_it():
    twin = Twin([f"{EMBED}[:, 1,4]"], Lm)
    twin.train()
    reference = twin.reference
    for size in (44, 20):
        dsx.hf.resize_token_embeddings(twin.model.lm, size, mean_resizing=False)
        twin._weights = after = weights(twin.model)
        reference.model.lm.resize_token_embeddings(size, mean_resizing=False)
        reference.params = dict(reference.model.named_parameters())
        reference.params[EMBED].unit_dim = 1
        for name, param in reference.params.items():
            param.data.copy_(after[name])
        for (_, column), master in reference.masters.items():
            state, added = reference.optimizer.state[master], after[EMBED][len(master) :, column]
            for key in ("exp_avg", "exp_avg_sq"):
                state[key] = torch.cat([state[key][:size], torch.zeros_like(added)])
            master.data, master.grad = torch.cat([master.data[:size], added]), None
        twin.check(moved=False)
        twin.train()
