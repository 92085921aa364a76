"""Every public method of DeepSpeed's engine and ZeRO-3 optimizer works as it does without the block, or is refused.

A DeepSpeed release that adds a method fails the first test. To classify it, look for what it reads of the sub-groups,
which ``test_deepspeed_surface.py`` lists as unused. If it reads none, add a scenario or call it plumbing.
"""

import ast
import inspect
import textwrap

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch.testing import assert_close

import deepspeed_ext as dsx
from deepspeed_ext.backends.sharded.refused_methods import RefusedMethods
from tests.backends.sharded.test_deepspeed_surface import IS_NEWEST
from tests.support.engines import device, initialize, make_config, train_step, weights
from tests.support.models import TwoLayers, build, own_batch

# "Compared" means that a scenario below calls it, with the block and without. Getters of the config are recognized.
ENGINE = {
    "compared": """
        backward deepspeed_io empty_partition_cache eval get_batch_info
        get_global_grad_norm get_lr get_mom get_type is_gradient_accumulation_boundary load_module_state_dict
        module_state_dict no_sync save_16bit_model save_fp16_model scale set_gradient_accumulation_boundary
        set_train_batch_size set_train_micro_batch_size step train was_step_applied zero_grad
    """,
    "tested elsewhere": """
        coalesce_grad_reduction compile destroy load_checkpoint offload_states reload_states save_checkpoint
    """,
    "plumbing of every step": "allreduce_gradients forward",
    "derived from the config": """
        autotuning_metric_path autotuning_model_info_path flops_profiler_detailed flops_profiler_profile_step
        get_data_types get_optimizer_configuration is_first_weights_partition_group
        torch_autocast_lower_precision_safe_modules uses_parallelization_pass_only zero_cpu_offload
        zero_nvme_offload_optimizer zero_optimization_partition_gradients zero_optimization_partition_weights
        zero_use_cpu_optimizer
    """,
    "independent of the optimizer": """
        all_gather_scalar allreduce_and_copy allreduce_bucket allreduce_no_retain collect_python_gc
        get_data_parallel_rank get_model_parallel_rank get_sequence_parallel_group get_tensor_parallel_rank
        get_wall_clock_timers is_iterable_style_dataset is_map_style_dataset print_forward_breakdown
        random_ltd_initialize set_custom_curriculum_learning_schedule set_data_post_process_func sparse_all_gather
        sparse_allreduce sparse_allreduce_bucket sparse_allreduce_no_retain
    """,
    "of other stages and of features that start-up refuses": """
        buffered_allreduce_fallback clip_fp32_gradients get_autosp_backend get_autotp_backend get_compile_time
        get_deepcompile_backend get_deepspeed_compile_backend is_deepcompile_active load_moe_state_dict
        register_compile_pass
    """,
}
OPTIMIZER = {
    "compared": """
        check_overflow checkpoint_event_epilogue checkpoint_event_prologue empty_partition_cache
        get_fp32_grad_partitions get_grad_norm_direct get_hp_param_device get_lr has_overflow needs_scaler
        override_loss_scale quantize_nontrainable_params refresh_fp32_params set_lr zero_grad
    """,
    "tested elsewhere": """
        add_param_group destroy get_fp32_grad_for_param get_full_hp_param get_local_fp32_grad_for_param
        get_local_fp32_param offload_states refresh_trainable reload_states set_fp32_grad_for_param set_full_hp_param
        load_state_dict set_local_grad_for_param set_local_hp_param state_dict step
        update_fp32_grad_for_param_vectorized
    """,
    "plumbing of start-up and of every step": """
        backward_epilogue backward_prologue clear_backward_seen_flag create_reduce_and_remove_grad_hooks
        create_zenflow_hooks enter_backward exit_backward finalize_gradient_accumulation_boundary
        free_grad_in_param_list get_param_comm_dtype get_param_id independent_gradient_partition_epilogue
        initialize_ds_offload invalidate_secondary_tensor is_gradient_accumulation_boundary
        overlapping_partition_gradients_reduce_epilogue partition_grads queue_post_backward_callback
        reduce_independent_p_g_buckets_and_remove_grads reduce_ready_partitions_and_remove_grads
        reenter_backward_if_needed register_grad_acc_post_hook report_ipg_memory_usage run_grad_acc_post_hooks
        scale_if_loss set_grad_positions set_gradient_accumulation_boundary should_refresh_expected_hook_count
        unregister_grad_acc_post_hooks update_hook_state_and_maybe_run_epilogue
    """,
    "independent of the sub-groups": """
        allreduce_bucket configure_autoep_folding_tp_gradient_reduction flatten_and_print
        flatten_dense_tensors_aligned get_data_parallel_partitions get_flat_partition get_partition_info
        has_overflow_serial load_hp_checkpoint_state reset_cpu_buffers sequential_execution
    """,
    "broken in DeepSpeed itself": """
        allreduce_and_copy allreduce_no_retain backward get_first_param_index get_grads_to_reduce
        initialize_gradient_partitioning_data_structures set_none_gradients_to_zero zero_reduced_gradients
    """,
    "refused": """
        complete_grad_norm_calculation_for_cpu_offload dump_post_step_gradients dump_pre_step_gradients
        get_groups_without_padding get_lean_optimizer_state has_overflow_partitioned_grads_serial
        initialize_optimizer_states load_hp_checkpoint_state_from_checkpoint_dir
        load_hp_checkpoint_state_from_checkpoint_dir_stage3 load_module_checkpoint_state_from_checkpoint_dir_stage3
        load_module_only_nvme_checkpoint reset_swap_buffers set_norm_for_param_grad_in_gpu
        unscale_and_clip_grads
    """,
}
OF_OLDER_RELEASES = {
    "of features that start-up refuses": "get_pld_theta is_elastic_model_parallel_supported pld_gamma pld_theta",
    "independent of the sub-groups": "defragment",
    "broken in DeepSpeed itself": "async_inplace_copy_grad_to_fp32_buffer_from_gpu",
}


def public_methods(cls):
    """With those that it inherits from DeepSpeed or from us, but not from PyTorch."""
    owners = [owner for owner in reversed(cls.__mro__) if owner.__module__.startswith("deepspeed")]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    return {name: getattr(cls, name) for name in names if inspect.isroutine(getattr(cls, name))}


def only_reads_the_config(method):
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    first, *rest = function.body[ast.get_docstring(function) is not None :]
    code = ast.unparse(first)
    return not rest and isinstance(first, ast.Return) and "self._config" in code and "self.optimizer" not in code


def test_every_public_method_is_classified():
    engine = [name for name, method in public_methods(DeepSpeedEngine).items() if not only_reads_the_config(method)]
    for kinds, present in [(ENGINE, engine), (OPTIMIZER, public_methods(dsx.DynamicStage3Optimizer))]:
        classified = " ".join(kinds.values()).split()
        assert set(present) <= {*classified, *" ".join(OF_OLDER_RELEASES.values()).split()}
        assert sorted(classified) == sorted(present) or not IS_NEWEST
    refused, theirs = public_methods(RefusedMethods), public_methods(DeepSpeedZeroOptimizer_Stage3)
    assert refused.keys() <= theirs.keys() or not IS_NEWEST


def test_every_compared_method_is_called_by_a_scenario():
    source = "".join(map(inspect.getsource, SCENARIOS))
    for prefix, methods in [("engine", ENGINE), ("zero", OPTIMIZER)]:
        assert [name for name in methods["compared"].split() if f"{prefix}.{name}(" not in source] == []


def loss_of(engine, seed=0):
    return engine(own_batch(engine.module, seed))


def gathered(engine):
    return sum(param.ds_status is not ZeroParamStatus.NOT_AVAILABLE for param in engine.module.parameters())


def rates(engine, zero, _):
    zero.set_lr(0.02)
    train_step(engine)
    yield [zero.get_lr(), engine.get_lr(), engine.get_mom(), engine.get_type(), engine.get_global_grad_norm()]


def gradients(engine, zero, _):
    params = [param for param in engine.module.parameters() if param.requires_grad]
    engine.backward(loss_of(engine))
    partitions = [part.clone() for group in zero.get_fp32_grad_partitions().values() for part in group.values()]
    yield [partitions, zero.get_grad_norm_direct(partitions, params), zero.has_overflow()]
    yield [zero.get_hp_param_device(param) == device() for param in engine.module.parameters()]
    engine.step()
    engine.zero_grad()  # before the step it would discard, where DeepSpeed's does nothing
    yield engine.was_step_applied()


def discarded_overflow(engine, zero, _):
    engine.backward(loss_of(engine) * float("inf"))
    zero.check_overflow()
    yield zero.overflow
    zero.zero_grad()
    train_step(engine)
    yield engine.was_step_applied()


def batch_sizes(engine, zero, _):
    engine.set_train_batch_size(2 * engine.train_batch_size())
    engine.set_train_micro_batch_size(2)
    yield [getter() for getter in engine.get_batch_info()]
    yield len(engine.deepspeed_io(range(16), num_local_io_workers=0))
    for seed in range(3):
        yield engine.is_gradient_accumulation_boundary()
        engine.backward(loss_of(engine, seed))
        engine.step()
        yield engine.global_steps
    for boundary in (False, True):
        engine.set_gradient_accumulation_boundary(boundary)
        engine.backward(loss_of(engine))
        engine.step()
        yield engine.global_steps
    engine.set_train_batch_size(engine.train_batch_size() // 2)
    with pytest.raises(AssertionError, match="no_sync"), engine.no_sync():
        pass


def evaluation_and_caches(engine, zero, _):
    engine.eval()
    with torch.no_grad():
        yield loss_of(engine)
    engine.train()
    for release in (lambda: engine.empty_partition_cache(), lambda: zero.empty_partition_cache()):
        engine.module.second.weight.all_gather()
        release()
        yield gathered(engine)
    engine.module.second.weight.all_gather()
    zero.checkpoint_event_prologue()
    yield gathered(engine)
    zero.checkpoint_event_epilogue()
    zero.quantize_nontrainable_params()  # only a message, since its setting is refused


def exports(engine, zero, directory):
    yield engine.save_16bit_model(directory, "trainable.bin", exclude_frozen_parameters=True)
    yield engine.save_fp16_model(directory, "all.bin")
    dist.barrier()
    yield [torch.load(directory / name) for name in ("trainable.bin", "all.bin")]
    yield [len(engine.module_state_dict(exclude_frozen_parameters=exclude)) for exclude in (False, True)]


def loaded_weights(engine, zero, _):
    engine.load_module_state_dict({"module": build(TwoLayers, seed=1).state_dict()}, fetch_z3_params=True)
    zero.refresh_fp32_params()
    yield weights(engine.module)


def leftovers_of_stage_2(engine, zero, _):
    bucket = [torch.ones(1)]
    arguments = {
        "allreduce_and_copy": [bucket],
        "allreduce_no_retain": [bucket],
        "backward": [torch.ones((), requires_grad=True) * 2],
        "get_first_param_index": [0, [engine.module.first.weight], 0],
        "initialize_gradient_partitioning_data_structures": [],
    }
    for name in OPTIMIZER["broken in DeepSpeed itself"].split():
        with pytest.raises((AttributeError, LookupError, TypeError)):
            getattr(zero, name)(*arguments.get(name, [0, 0]))
    yield engine.global_steps


def own_loss_scale(engine, zero, _):
    yield zero.needs_scaler()
    zero.override_loss_scale(8.0)
    yield [zero.needs_scaler(), zero.loss_scale]
    engine.scale(loss_of(engine)).backward()
    engine.step()
    yield engine.get_global_grad_norm()


# Each goes on from the one before, since an engine takes longer to build than all of them take to run.
SCENARIOS = [
    rates,
    gradients,
    discarded_overflow,
    batch_sizes,
    evaluation_and_caches,
    exports,
    loaded_weights,
    leftovers_of_stage_2,
    own_loss_scale,
]


def start(block):
    model = build(TwoLayers)
    model.first.bias.requires_grad_(False)
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    return initialize(model, make_config(block, zero, gradient_clipping=0.5))


@pytest.mark.ranks(2)
def test_methods_give_what_they_give_on_plain_deepspeed(tmp_path):
    def observe(block, directory):
        engine, seen = start(block), {}
        assert isinstance(engine.optimizer, dsx.DynamicStage3Optimizer) == (block is not None)
        for scenario in SCENARIOS:
            if scenario is discarded_overflow and not IS_NEWEST:  # plain DeepSpeed would skip every step after it
                continue
            results = list(scenario(engine, engine.optimizer, directory))
            train_step(engine, seed=1)
            seen[scenario.__name__] = {"results": results, "weights": weights(engine.module)}
        return seen

    assert_close(observe({}, tmp_path / "ours"), observe(None, tmp_path / "plain"), atol=1e-6, rtol=0)


@pytest.mark.ranks(2)
def test_refused_methods_say_what_to_do_and_leave_the_run_alone():
    engine, undisturbed = start({}), start({})
    engine.backward(loss_of(engine))
    for name in OPTIMIZER["refused"].split():
        with pytest.raises(dsx.UnsupportedError, match=r"; \w+"):
            getattr(engine.optimizer, name)()
    engine.step()
    train_step(undisturbed)
    assert_close(weights(engine.module), weights(undisturbed.module), atol=0, rtol=0)
