"""The tests of `make quick`, `make oldest`, `make simulated` and `make matrices`.

Each takes a fixed sample, so new tests join by themselves. The lists hold the beginnings of test ids.
A test can also carry the marker `quick`, `oldest` or `device` itself.
"""

import math
import zlib
from collections import defaultdict
from typing import NamedTuple


class Selection(NamedTuple):
    one_in: int
    of_each: str  # "file" or "function", which keeps at least one case.
    always: tuple[str, ...]
    never: tuple[str, ...]  # Unless it is in `always`.


SELECTIONS = {
    "quick": Selection(
        one_in=30,
        of_each="file",
        always=(
            "tests/activation/test_flag.py",
            "tests/activation/test_install.py::test_editable",
            "tests/activation/test_patches.py",
            "tests/activation/test_processes.py::test_dsdecouple_first",
            "tests/activation/test_switchboard.py",
            "tests/command/test_check.py::test_nothing_is_written_where_the_config_says",
            "tests/examples/test_gan.py",
            "tests/test_boundaries.py::test_each_private_name_is_declared",
            "tests/test_boundaries.py::test_imports_point_one_way",
            "tests/test_boundaries.py::test_only_the_backend_knows_deepspeeds_insides",
            "tests/test_boundaries.py::test_each_part_alone_writes_its_state",
            "tests/test_manual.py::test_every_link_leads_somewhere",
        ),
        never=(  # They start programs, compile, or take seconds a case.
            "tests/accelerate_opt_in/test_processes.py",
            "tests/activation/test_install.py",
            "tests/activation/test_launchers.py",
            "tests/activation/test_processes.py",
            "tests/blowups/test_callbacks.py::test_the_standalone_package_on_one_device_needs_no_deepspeed",
            "tests/blowups/test_page.py::test_the_example_names_the_block",
            "tests/checkpoints/test_decoupled_writer.py",
            "tests/checkpoints/test_kills.py",
            "tests/command/test_check.py",
            "tests/engines/test_deep_graphs.py",
            "tests/examples/",
            "tests/gradients/test_compiled_optimizers.py",
            "tests/gradients/test_configurations.py::test_orders",
            "tests/gradients/test_piecewise.py::test_orders_reads_and_edits",
            "tests/lightning_opt_in/test_packages.py",
            "tests/optimizers/test_offload.py",
            "tests/parallel/test_check.py",
            "tests/parallel/test_frameworks.py",
            "tests/test_engine_type.py::test_mypy_rejects_the_wrong_calls_and_no_others",
        ),
    ),
    "oldest": Selection(
        one_in=6,
        of_each="function",
        always=(  # The test, or the layer beneath it, takes another path on an old release.
            "tests/activation/test_launchers.py",
            "tests/activation/test_releases.py",
            "tests/changes/test_checkpoints.py::test_the_weights_alone_load_whatever_is_trained[option1-z3]",
            "tests/gradients/test_checkpoints.py",
            "tests/gradients/test_compiled_optimizers.py::test_a_partial_offload_keeps_l2_decay_and_the_schedule",
            "tests/gradients/test_configurations.py::test_orders[z2-offload]",
            "tests/gradients/test_configurations.py::test_orders[z3-offload]",
            "tests/gradients/test_configurations.py::test_reads_and_edits[z2-offload]",
            "tests/gradients/test_configurations.py::test_reads_and_edits[z3-offload]",
            "tests/phases/test_orders.py",
            "tests/phases/test_stock_programs.py",
            "tests/phases/test_unfit_models.py::test_channels_last_weights",
            "tests/test_boundaries.py::test_a_missing_name_is_named_when_the_engine_is_made",
        ),
        never=(  # No release of DeepSpeed, Accelerate or Lightning bears on them.
            "tests/activation/test_flag.py",
            "tests/activation/test_install.py",
            "tests/activation/test_patches.py",
            "tests/activation/test_switchboard.py",
            "tests/blowups/test_page.py::test_the_example_names_the_block",
            "tests/engines/test_deep_graphs.py",
            "tests/parallel/test_check.py",  # tests/parallel/test_engine.py has its engines.
            "tests/examples/",  # Their loops are in tests/engines/, and `make fork-test` starts a program.
            "tests/test_engine_type.py::test_mypy_rejects_the_wrong_calls_and_no_others",
        ),
    ),
    "device": Selection(
        one_in=20,
        of_each="file",
        always=(  # Where the layer meets DeepSpeed's streams, pinned memory, or a module that is moved.
            "tests/engines/test_gan.py::test_every_pair_of_stages_with_unequal_windows[-z3-z2]",
            "tests/gradients/test_configurations.py::test_reads_and_edits[z2-bf16-offload]",
            "tests/gradients/test_configurations.py::test_reads_and_edits[z3-bf16-offload]",
            "tests/gradients/test_weight_edits.py::test_a_clamp_after_each_update[z3-bf16]",
            "tests/gradients/test_weight_edits.py::test_edits_in_the_other_blocks_that_gather[z3]",
            "tests/lightning_opt_in/test_checkpoints.py::test_a_new_trainer_tests_what_another_has_fitted[z3-Gan]",
            "tests/weights/test_frameworks.py::test_lightning[z3]",
            "tests/weights/test_lone_ranks.py::test_before_the_engine_rank_0s_values_win[noise]",
            "tests/weights/test_uses.py::test_edits_in_every_configuration[z3-offload-params]",
        ),
        never=(
            "tests/simulated/",  # `make test` runs them on the device.
            # They take many seconds a case, or little in them depends on a device.
            "tests/activation/",
            "tests/command/",
            "tests/engines/test_deep_graphs.py",
            "tests/gradients/test_configurations.py",
            "tests/gradients/test_piecewise.py",
            "tests/gradients/test_random_orders.py",
            "tests/lightning_opt_in/test_failed_saves.py",
            "tests/lightning_opt_in/test_packages.py",
            "tests/parallel/test_check.py",
            "tests/test_boundaries.py",
            "tests/test_engine_type.py",
            "tests/weights/test_costs.py",  # As tests/simulated/.
        ),
    ),
}

# Long tests of many configurations. `make test` takes a sample of their cases, and `make matrices` the rest.
MATRICES = (
    "tests/branches/test_frameworks.py::test_the_trainer[",
    "tests/changes/test_optimizers.py::test_unfreezing[",
    "tests/checkpoints/test_kills.py::test_a_kill_at_every_file[",
    "tests/gradients/test_configurations.py::test_orders[",
    "tests/gradients/test_configurations.py::test_reads_and_edits[",
    "tests/gradients/test_piecewise.py::test_orders_reads_and_edits[",
    "tests/gradients/test_random_orders.py::test_random_orders[",
    "tests/optimizers/test_kinds.py::test_each_optimizer[",
    "tests/parallel/test_engine.py::test_phases_inputs_reads_and_edits[",
    "tests/parallel/test_frameworks.py::test_accelerate[",
    "tests/parallel/test_frameworks.py::test_the_trainer[",
)

# What the simulated device cannot run: compiled optimizers, quantized tensors and sparse ones.
NOT_SIMULATED = (
    "tests/changes/test_costs.py::test_the_traffic_and_the_host_memory_of_a_new_layout",
    "tests/command/test_check.py::test_nothing_is_written_where_the_config_says",
    "tests/gradients/test_compiled_optimizers.py",
    "tests/optimizers/test_bitsandbytes.py",
    "tests/optimizers/test_offload.py",
    "tests/optimizers/test_quantized.py",
    "tests/precision/test_accelerate.py::test_a_compiled_model",
    "tests/precision/test_models.py::test_a_model_that_is_compiled_before_prepare",
    "tests/precision/test_models.py::test_compile_with_aot_autograd",
    "tests/precision/test_models.py::test_fullgraph_under_no_grad",
    "tests/precision/test_models.py::test_the_trainers_torch_compile",
    "tests/test_manual.py::test_qlora_saves_the_adapter_that_ddp_saves",
    "tests/weights/test_models.py::test_a_model_that_was_compiled_first",
    "tests/weights/test_models.py::test_compiled_code_that_touches_weights",
    "tests/phases/test_errors.py::test_an_unsupported_engine_is_refused_by_name_and_steps_as_stock[sparse",
    "tests/phases/test_opt_in.py::test_an_engine_that_the_layer_refuses_runs_as_in_stock_and_warns_once",
    # They give the ranks the local ranks of several machines.
    "tests/parallel/test_saves.py::test_a_resume_from_each_machines_own_disk",
    "tests/parallel/test_saves.py::test_disks_that_would_lack_a_part",
    # The Trainer allows bf16 only on devices that it knows, and Accelerate gathers a device's matrix in a
    # shape that gloo refuses.
    "tests/accelerate_opt_in/test_outside_tensors.py::test_sentence_transformers_softmax_loss[z2-bf16",
    "tests/accelerate_opt_in/test_trl.py::test_a_job_and_its_resume_equal_ddp[GRPO",
    "tests/parallel/test_frameworks.py::test_the_trainer",
    "tests/precision/test_trainers.py::test_a_saved_model_loads_in_the_scripts_dtype",
    "tests/precision/test_trainers.py::test_float_labels_under_the_trainer",
    "tests/precision/test_trainers.py::test_lora_on_a_pretrained_model_that_keeps_its_dtype",
    "tests/precision/test_trainers.py::test_the_reference_model_of_dpo_starts_as_the_policy",
    "tests/precision/test_trainers.py::test_the_trainers_bf16_with_torch_autocast",
)


def left_to_matrices(test_ids):
    cases = [test_id for test_id in test_ids if test_id.startswith(MATRICES)]
    return set(cases) - chosen(Selection(one_in=5, of_each="function", always=(), never=()), cases)


def chosen(selection, test_ids):
    groups = defaultdict(list)
    for test_id in test_ids:
        if not test_id.startswith(selection.never + selection.always):
            groups[test_id.partition("::" if selection.of_each == "file" else "[")[0]].append(test_id)
    found = {test_id for test_id in test_ids if test_id.startswith(selection.always)}
    for group in groups.values():
        # Not every n-th, which could be the same stage each time.
        group.sort(key=lambda test_id: zlib.crc32(test_id.encode()))
        found.update(group[: math.ceil(len(group) / selection.one_in)])
    return found
