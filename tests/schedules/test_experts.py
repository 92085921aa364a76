"""The ``experts`` schedule trains the experts that receive the tokens, exactly as plain PyTorch would."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import z3_leaf_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import deepspeed_ext as dsx
from deepspeed_ext.checkpoint.storage.audit import summarize
from deepspeed_ext.checkpoint.storage.reader import Reader
from deepspeed_ext.cli import main
from deepspeed_ext.schedules.experts import most_used
from tests.support import trainer as hf
from tests.support.engines import adamw, device, initialize, make_config, raises_everywhere, weights
from tests.support.importance import schedule_state
from tests.support.mixtures import EXPERTS, MIXTURES, batch, routed_by
from tests.support.models import build
from tests.support.reference import Reference
from tests.support.transformers import FAMILIES, samples
from tests.support.twin import TIGHT

pytestmark = pytest.mark.every_stage

BATCHES, PROBE, EVERY, SHARE = 6, 2, 2, 0.4
SCHEDULE = {"type": "experts", "share": SHARE, "probe_steps": PROBE, "every": EVERY}


def start(family, schedule=SCHEDULE, reentrant=None, block=(), **zero):
    model = build(MIXTURES[family]).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    block = {"schedule": schedule} if schedule else dict(block)
    config = make_config(
        block, {"stage3_max_live_parameters": 200, **zero}, gradient_accumulation_steps=BATCHES // dist.get_world_size()
    )
    return initialize(model, config)


def micro_batches(engine, numbers):
    for number in numbers:
        engine.backward(engine(**batch(engine.global_steps, number))["loss"])
        engine.step()


def own_batches():
    return range(dist.get_rank(), BATCHES, dist.get_world_size())


def patterns(model, chosen):
    pairs = [(path, index) for path, own in chosen.items() for index in own]
    return [
        f"{path}.{index}" if isinstance(model.get_submodule(path), torch.nn.ModuleList) else f"{path}[{index}]"
        for path, index in pairs
    ]


def unsharded(family, steps, always=(), fixed=None):
    """Yields the weights after each step."""
    model = build(MIXTURES[family]).to(device())
    reference, counts = Reference(model, adamw([{"params": []}]), lambda _: 0), Counter()
    reference.select(fixed or list(always))
    for step in range(steps):
        if step >= PROBE and (step - PROBE) % EVERY == 0 and not fixed:
            chosen = {}
            for path, own in counts.items():
                ranked = own.argsort(descending=True, stable=True)
                chosen[path] = ranked[: int((own[ranked].cumsum(0) * 10 < 4 * own.sum()).sum()) + 1].tolist()
            reference.select([*always, *patterns(model, chosen)])
            counts = Counter()
        losses, routed = zip(*(routed_by(model, batch(step, number)) for number in range(BATCHES)), strict=True)
        for own in routed:
            counts.update(own)
        if reference.active:
            reference.step(reference.gradients(losses))
        yield {name: param.data for name, param in model.named_parameters()}


@pytest.mark.every_stage(2, reentrant=None)
@pytest.mark.every_stage(0, 1, family="gpt-oss", reentrant=False)
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "reentrant"),
    [*((family, None) for family in MIXTURES), ("gpt-oss", False), ("mixtral", True), ("listed", False)],
)
def test_it_equals_pytorch_and_counts_no_padding_recomputation_or_evaluation(family, reentrant):
    always = ["model.norm"] if family == "qwen" else []
    engine = start(family, SCHEDULE | {"always": always or None}, reentrant)
    for expected in unsharded(family, 6, always):
        with torch.no_grad():
            engine(**batch(99, 0))
        if engine.global_steps < PROBE:
            engine.module.eval()(**batch(99, 1))
            engine.module.train()
        micro_batches(engine, own_batches())
        assert_close(weights(engine.module), expected, **TIGHT)
    assert dsx.summary(engine).switches >= 1


def part_of_a_run(family, folder, stage, until, resumes):
    engine = start(family, stage=stage)
    if resumes:
        engine.load_checkpoint(folder)
    while engine.global_steps < until:
        micro_batches(engine, own_batches())
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    *_, expected = unsharded(family, until)
    assert_close(weights(engine.module), expected, **TIGHT)


@pytest.mark.stages(3)
@pytest.mark.parametrize("family", ["mixtral", "listed"])
def test_it_resumes_inside_and_after_the_probe_on_other_ranks(launch, family, tmp_path, capsys):
    for size, stage, until in [(2, 3, 1), (3, 2, 3), (2, 3, 5)]:
        launch(size, part_of_a_run, family=family, folder=tmp_path, stage=stage, until=until, resumes=until > 1)
    summary = summarize(Reader.open(tmp_path))
    # A step has nine real tokens in each batch.
    assert {sum(layer["counted"]) for layer in summary["experts"]} == {
        EVERY * BATCHES * 9 * (1 + (family == "mixtral"))
    }
    assert summary["omitted_elements"] > summary["elements"] / 2
    capsys.readouterr()
    main(["inspect", str(tmp_path)])
    shown = capsys.readouterr().out.partition("experts that trained")[2]
    for layer in summary["experts"]:
        assert ", ".join(str(index) for index, steps in enumerate(layer["trained"]) if steps) in shown


@pytest.mark.every_stage(1)
@pytest.mark.ranks(2)
def test_a_save_inside_a_window_of_the_probe_keeps_its_counts(tmp_path):
    engines = [start("mixtral", SCHEDULE | {"always": ["lm_head"]}) for _ in range(2)]
    micro_batches(engines[0], own_batches()[:1])
    engines[0].save_checkpoint(tmp_path)
    engines[1].load_checkpoint(tmp_path)
    for engine in engines:
        micro_batches(engine, [*own_batches()[1:], *own_batches()])
    first, second = (engine.optimizer._job.schedule_state.routing for engine in engines)
    assert first == second and first.choices == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["gpt-oss", "listed"])
def test_it_picks_the_experts_that_a_rigged_router_prefers(family):
    model, preferred = build(MIXTURES[family]), {}
    for number, (name, bias) in enumerate(
        p for p in model.named_parameters() if p[0].endswith(("gate.bias", "router.bias"))
    ):
        preferred[f"{name.rsplit('.', 2)[0]}.experts"] = own = [2 + number, 5][: 1 + (family == "gpt-oss")]
        bias.data[own] += 100
    engine = initialize(model, make_config({"schedule": {"type": "experts", "share": 1.0, "probe_steps": 1}}))
    for _ in range(2):
        engine(**batch(0, dist.get_rank()))["loss"].backward()
        engine.step()
    expected = dsx.summary(engine).trainable
    dsx.set_schedule(engine, None)
    assert not dsx.set_trainable(engine, patterns(model, preferred)) and expected
    assert all(z3_leaf_module(model.get_submodule(path.rpartition(".")[0])) for path in preferred)


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
def test_it_runs_under_trainer(tmp_path):
    model = build(FAMILIES["moe"])
    before = hf.start_weights(model)
    with hf.clean_state():
        config = hf.auto_config({"schedule": {"type": "experts", "probe_steps": 2}})
        hf.train(model, hf.arguments(tmp_path, config, 4), samples("moe", 4 * hf.BATCH))
    changed = {
        name: (now != before[name].to(now)).flatten(1).any(1) for name, now in weights(model).items() if now.dim() > 1
    }
    assert {name: int(rows.sum()) for name, rows in changed.items() if rows.any()} == {
        name: 1 for name in changed if ".experts." in name
    }


@pytest.mark.ranks(2)
def test_a_model_without_experts_is_refused():
    with raises_everywhere(dsx.ConfigError, "needs a mixture of experts"):
        initialize(build(), make_config({"schedule": {"type": "experts"}}))


def test_the_fewest_experts_with_the_share_are_chosen():
    assert [most_used([1, 4, 1, 4], share) for share in (0.1, 0.4, 0.41, 0.9, 1)] == [
        [1],
        [1],
        [1, 3],
        [0, 1, 3],
        [0, 1, 2, 3],
    ]


class NewShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result) and not operator.is_view:
            self.shapes.add((len(result), *sorted(result.shape[1:])) if result.dim() == 3 else None)
        return result


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_backward_makes_no_gradient_for_the_other_experts(family):
    engine = start(family, None, block={"trainable": ["*.experts[1,2,4]"]}, stage3_max_live_parameters=10**6)
    loss = engine(**batch(0, dist.get_rank()))["loss"]
    with NewShapes() as made:
        engine.backward(loss)
    for shape in (dsx.full_shape(param) for param in engine.parameters() if len(dsx.full_shape(param)) == 3):
        assert (3, *sorted(shape[1:])) in made.shapes and (EXPERTS, *sorted(shape[1:])) not in made.shapes


@pytest.mark.every_stage(2)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["qwen", "gpt-oss", "listed"])
def test_columns_cover_the_experts(family):
    engine = start(family, {"type": "columns", "fraction": 0.3})
    trained = dsx.summary(engine).trainable
    fixed = [f"{own.name}[{':, ' * own.dim}{','.join(f'{a}:{b}' for a, b in own.rows)}]" for own in trained]
    assert sum(".experts." in own.name for own in trained) == (2 * 2 * EXPERTS if family == "listed" else 4)
    for expected in unsharded(family, 2, fixed=fixed):
        micro_batches(engine, own_batches())
        assert_close(weights(engine.module), expected, **TIGHT)


@pytest.mark.every_stage(2, family="gpt-oss")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["gpt-oss", "listed"])
def test_importance_gives_each_expert_a_score_of_its_own(family):
    engine = start(family, {"type": "importance", "fraction": 0.4})
    model = build(MIXTURES[family]).to(device())
    torch.stack([model(**batch(0, number))["loss"] for number in range(BATCHES)]).mean().backward()
    micro_batches(engine, own_batches())
    scores = sorted(score for key, score in schedule_state(engine)["averages"].items() if ".experts." in key)
    trained, expected = {own.name: own for own in dsx.summary(engine).trainable}, []
    for path, module in [entry for entry in model.named_modules() if entry[0].endswith(".experts")]:
        for index in range(EXPERTS):
            name, params = (
                (f"{path}.{index}.0.weight", module[index].parameters())
                if family == "listed"
                else (f"{path}.down_proj", module.parameters())
            )
            if name in trained and (
                family == "listed" or any(index in range(*rows) for rows in trained[name].rows or [(0, EXPERTS)])
            ):
                gradients = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
                values = torch.cat([(own if family == "listed" else own[index]).flatten() for own in gradients])
                expected.append(float(values.square().mean().sqrt()))
    assert len(expected) > 2 and scores == pytest.approx(sorted(expected), rel=1e-4, abs=1e-8)
