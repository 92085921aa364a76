"""Fails when a DeepSpeed release adds state, or a new use of state, that nobody has classified yet.

To classify an attribute, ask whether it depends on the trainable set. If it does and the reduce path reads it, derive
it in ``deepspeed_ext/compat.py``. If only DeepSpeed's own step or checkpoints read it, it is unused.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
from deepspeed.runtime import engine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Original
from deepspeed.utils import tensor_fragment

import deepspeed_ext as dsx
from deepspeed_ext import compat
from deepspeed_ext.backends.optimizer import DynamicOptimizer
from tests.support.engines import BF16, initialize, make_config, train_step
from tests.support.models import build

DERIVED = "__param_id_to_grad_partition averaged_gradients fp16_groups ipg_buckets"
PER_WINDOW = """
    _epilogue_ran_this_backward _offload_boundary_param_ids _offload_copied_param_ids _offload_grad_set_param_ids
    _offload_grad_written_ids _remaining_grad_acc_hooks _coalesce_grad_reduction micro_step_id param_reduce_events
"""
UNUSED = """
    _cpu_adam_copy_buffers _deferred_grad_scale _grad_acc_hooks _leaf_module_hooks _params_with_grad_partition
    aliased_fp32_sub_groups debug_fp16_grads fp16_partitioned_groups fp16_partitioned_groups_flat
    fp16_partitioned_groups_flat_id fp16_partitioned_groups_flat_numel fp32_partitioned_groups_flat
    grad_partitions_flat_buffer grad_partitions_flat_buffers grad_position groups_padding hp_params_pin_buffers
    is_grad_computed is_param_in_current_partition is_partition_reduced leaf_parameters
    lp_grad_partitions_flat_pin_buffers lp_param_buffer lp_param_buffers lp_param_contiguous_pin_buffer
    next_swappable_fp32_partitioned_groups norm_for_param_grads param_dict param_groups_fp16_flat_cpu_memory
    params_already_reduced partition_size sub_group_partition_counts sub_group_process_groups sub_group_to_group_id
    subgroup_to_device trainable_param_groups
"""
OF_REFUSED_FEATURES = """
    _muon_allgather_buffer_bytes _muon_allgather_buffers _muon_allgather_max_cached_bytes
    _partition_group_spans_model_parallel all2all_process_group autoep_folding_spec autoep_folding_tp_group
    backup_optimizer elastic_checkpoint max_params_in_cpu model_parallel_group model_parallel_rank muon_beta
    muon_momentum_buffer_partitioned_groups_flat muon_ns_method offload_optimizer_fast_init offloaded_states
    optimizer_swapper params_in_nvme_and_cpu partial_offload save_muon_momentum_buffer_in_memory
    sub_groups_lacking_loss_scale sub_groups_using_muon swap_optimizer torch_autocast_gradscaler
    universal_param_group_order universal_saved_param_group_count use_muon zero_quantized_nontrainable_weights
"""
INDEPENDENT = """
    _cpu_adam_copy_piece_numel _global_grad_norm all_reduce_print clip_grad communication_data_type
    contiguous_gradients custom_loss_scaler deepspeed_adam_offload device dp_process_group dtype dynamic_loss_scale
    enable_sanity_checks external_loss_scale flatten gradient_accumulation_dtype gradient_accumulation_steps
    gradient_predivide_factor inf_or_nan_tracker loss_scaler master_weights_and_grads_dtype max_param_reduce_events
    module n_caching_allocator_flushes offload_optimizer offload_optimizer_pin_memory offload_param
    offload_param_pin_memory optimizer overflow param_names parameter_offload partition_count persistent_parameters
    postscale_gradients prefetch_elements previous_reduced_grads reduce_and_partition_stream reduce_bucket_size
    reduce_scatter sequence_parallel_size sub_group_size timers torch_autocast_dtype torch_autocast_enabled unflatten
    zero_hpz_partition_size
"""
# The lists are exact for the newest release. An older one may lack any of their names, and have these.
IS_NEWEST = not compat.is_before("0.20.4")
OF_OLDER_RELEASES = "is_gradient_accumulation_boundary zeropp_loco_param"
# DeepSpeed's code that can run with our optimizer and reads something unused, with why that does no harm.
HARMLESS = {
    "__init__": "finds the lists empty",
    "destroy": "finds the hook lists empty",
    "has_overflow": "gets only the calls that look at param.grad",
    "independent_gradient_partition_epilogue": "resets an empty params_already_reduced",
    "_apply_all_deferred_grad_scales": "finds no deferred scale",
    "set_grad_positions": "runs in the constructor, with no sub-group",
}
HARMLESS_IN_OLDER_RELEASES = {
    "_apply_distributed_muon_update": "returns at once without Muon",
    "_create_momentum_buffer": "serves Muon",
    "_get_sub_group_process_group": "serves Muon",
    "_swappable_optimizer_subgroup": "serves Muon",
    "_restore_from_bit16_weights": "serves DeepSpeed's own load",
}
# Called only from a loop over something empty, under a refused feature, from DeepSpeed's checkpoint code, or on an
# optimizer of plain DeepSpeed.
NEVER_CALLED = {
    "_get_fp32_opt_state_partition",
    "_apply_deferred_grad_scale",
    "_configure_tensor_swapping",
    "_swap_out_offload_fp32_gradients",
    "load_module_only_nvme_checkpoint",
    "reset_swap_buffers",
}
OUR_MEMBERS = vars(DynamicOptimizer) | vars(dsx.DynamicStage3Optimizer)


def own_attributes(node, context):
    nodes = (child for child in ast.walk(node) if isinstance(child, ast.Attribute) and isinstance(child.ctx, context))
    return {child.attr for child in nodes if getattr(child.value, "id", None) == "self"}


def original_class():
    return ast.parse(inspect.getsource(Original)).body[0]


def test_every_attribute_is_classified():
    classified = " ".join([DERIVED, PER_WINDOW, UNUSED, OF_REFUSED_FEATURES, INDEPENDENT]).split()
    stored = own_attributes(original_class(), ast.Store)
    assert stored <= {*classified, *OF_OLDER_RELEASES.split()}
    assert sorted(classified) == sorted(stored) or not IS_NEWEST


def test_no_code_of_deepspeed_that_runs_reads_what_we_leave_unused():
    methods = {node.name: node for node in original_class().body if isinstance(node, ast.FunctionDef)}
    # Only the subclass and compat may call a private method.
    ours = "".join(map(inspect.getsource, (dsx.DynamicStage3Optimizer, DynamicOptimizer)))
    ours += "".join(path.read_text() for path in Path(compat.__file__).parent.glob("*.py"))
    callers = ours + inspect.getsource(engine) + inspect.getsource(tensor_fragment)
    through_super = {"__init__", *re.findall(r"super\(\)\.(\w+)", ours)}
    replaced = (OUR_MEMBERS.keys() - through_super) | NEVER_CALLED
    called = re.findall(r"(?:optimizer|zero\)?|private|self)\.(?:_DeepSpeedZeroOptimizer_Stage3)?(\w+)\(", callers)
    called += [f"__{name}" for name in re.findall(r"{_STAGE3}(\w+)", ours)]
    called += [name for name, member in vars(compat.Stage3Optimizer).items() if inspect.isfunction(member)]
    waiting, running = {*called, *through_super}, set()
    while waiting := (waiting & methods.keys()) - replaced - running:
        running |= waiting
        waiting = set().union(*(own_attributes(methods[name], ast.Load) for name in waiting))
    readers = {name for name in running if own_attributes(methods[name], ast.Load) & set(UNUSED.split())}
    assert readers <= HARMLESS.keys() | HARMLESS_IN_OLDER_RELEASES.keys()
    assert readers == HARMLESS.keys() or not IS_NEWEST


def test_every_override_has_a_method_to_override():
    own = {name for name, value in OUR_MEMBERS.items() if inspect.isfunction(value)}
    added = {"refresh_trainable", "add_param_group", "_start", "_start_job"}
    later = {"_fill_missing_grad_partitions", "_finalize_offload_gradient_accumulation", "_unpin_offload_buffers"}
    assert {name for name in own if not hasattr(Original, name)} - (set() if IS_NEWEST else later) == added


@pytest.mark.ranks(2)
def test_a_switched_optimizer_shows_deepspeed_what_a_new_one_does():
    def derived(first):
        optimizer = (engine := initialize(build(), make_config({"trainable": first}, **BF16))).optimizer
        train_step(engine)
        dsx.set_trainable(engine, ["layers.1", "head.bias"])
        train_step(engine)
        assert not any(getattr(optimizer, name, None) for name in UNUSED.split())
        slots = optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        (params,) = optimizer.fp16_groups
        return (
            [(optimizer.param_names[param], slots[param.ds_id].storage_offset()) for param in params],
            len(slots),
            {slot.dtype: slot.untyped_storage().nbytes() for slot in slots.values()},
            {dtype: bucket.buffer.numel() for dtype, bucket in optimizer.ipg_buckets.items()},
        )

    assert derived(["*"]) == derived(["layers.1", "head.bias"])
