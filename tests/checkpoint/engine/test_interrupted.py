"""A save from the handler of an exception that a forward or a backward has raised."""

import threading
from functools import partial

import pytest
import torch.distributed as dist

import deepspeed_ext as dsx
from deepspeed_ext.training import interruption
from tests.support.engines import keep_alive, our_warnings
from tests.support.runs import assert_identical, batch, host_weights, start, step

OPTIONS = {"zero": {"reduce_bucket_size": 30, "overlap_comm": True}, "gradient_accumulation_steps": 2}


def interrupt(engine, where, layer, error):
    """The second micro-batch of the second step raises in that layer."""

    def fail(*_):
        raise error

    step(engine)
    engine.backward(engine(batch(1, 0, dist.get_rank(), 2)))
    engine.step()
    if layer is not None:
        linear = engine.module.layers[layer].linear
        linear.register_forward_pre_hook(fail) if where == "forward" else linear.weight.register_hook(fail)
    engine.backward(engine(batch(1, 1, dist.get_rank(), 2)))


@pytest.mark.every_stage(0, 2, where="backward", error=ValueError)
@pytest.mark.every_stage(1, where="forward", error=KeyboardInterrupt)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_if_all_ranks_were_interrupted_it_saves(where, error, tmp_path):
    unbroken, engine, resumed = (start(["*"], **OPTIONS) for _ in range(3))
    step(unbroken, 2)
    with our_warnings() as messages:
        try:
            # In the forward, one rank has started a prefetch that the other has not.
            interrupt(engine, where, dist.get_rank() if where == "forward" else 1, error)
        except error:
            engine.save_checkpoint(tmp_path)
    assert len(messages) == (where == "backward")
    resumed.load_checkpoint(tmp_path)
    # A part of a micro-batch's gradient cannot be taken out again, so the step begins anew.
    assert resumed.micro_steps == (3 if where == "forward" else 2)
    for micro in range(resumed.micro_steps - 2, 2):
        resumed.backward(resumed(batch(1, micro, dist.get_rank(), 2)))
        resumed.step()
    assert_identical(host_weights(resumed), host_weights(unbroken))


@pytest.mark.stages(2)
@pytest.mark.ranks(2)
def test_a_rank_may_be_one_bucket_ahead(tmp_path):
    engine = start(["*.linear.weight"], **OPTIONS)  # each is a bucket
    step(engine)
    before = host_weights(engine)
    name = f"layers.{dist.get_rank()}.linear.weight"
    with engine.module.get_parameter(name).register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        step(engine)
    engine.zero_grad()
    engine.save_checkpoint(tmp_path)
    assert_identical({name: dsx.checkpoint.read_state_dict(tmp_path)[name] for name in before}, before)
    step(engine)


@pytest.mark.stages(0, 2, 3)
@pytest.mark.ranks(2, fresh=True)  # the other rank stays stuck
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_rank_that_was_interrupted_alone_raises(where, stage, tmp_path):
    interruption.PATIENCE_SECONDS = 0.1
    engine = start(["*"], **OPTIONS)
    if dist.get_rank() == 0:
        threading.Thread(target=interrupt, args=(engine, where, None, None), daemon=True).start()
    else:
        with pytest.raises(ValueError):
            interrupt(engine, where, 1, ValueError)
        saves = [partial(engine.save_checkpoint, tmp_path), partial(dsx.full_state_dict, engine)]
        for save in saves + [partial(engine.save_16bit_model, tmp_path)] * (stage == 3):
            with pytest.raises(dsx.RankMismatchError, match=r"rank 0 did not call it within 0.1 s"):
                save()
    keep_alive(engine)
    store = dist.distributed_c10d._get_default_store()  # a collective would meet the one that rank 0 is stuck in
    store.set("done", "") if dist.get_rank() else store.wait(["done"])
    assert not list(tmp_path.iterdir())
