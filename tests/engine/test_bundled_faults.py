"""Each known way to get a bundled op wrong draws its code from the general checks, in its own file."""

import importlib

import pytest
from gallery import examine

CODES = {
    "roi": {
        "thnn_back_end": "legacy-api",
        "boxes_scaled_in_place": "mutates-input",
        "height_and_width_exchanged": "wrong-output",
        "box_outside_the_map": "shape-mismatch",
    },
    "psroi": {
        "no_backward": "backward-missing",
        "state_on_self": "legacy-api",
        "returns_data": "graph-cut",
        "not_position_sensitive": "wrong-output",
        "keepdim_mean_into_a_slice": "shape-mismatch",
        "float32_output_buffer": "precision-loss",
    },
    "maxpool": {
        "int64_kernel_given_floats": "dtype-mismatch",
        "first_index_kept": "wrong-gradient",
        "running_maximum_starts_at_zero": "wrong-output",
        "gradient_shaped_like_the_output": "index-range",
        "assignment_where_windows_overlap": "wrong-gradient",
        "window_hard_coded_in_backward": "wrong-gradient",
    },
    "mask_pair": {
        "nonzero_as_an_index": "index-rank",
        "squeezed_index": "index-rank",
        "map_size_hard_coded": "shape-mismatch",
        "accumulator_on_the_cpu": None,  # on another device only
    },
    "ce3d": {
        "mask_repeated_the_wrong_way": "mask-shape",
        "mask_merely_reshaped": "wrong-output",
        "logits_permuted_but_not_the_target": "wrong-output",
        "ignored_label_reaches_the_loss": "index-range",
        "every_voxel_ignored": "non-finite",
    },
}


@pytest.mark.parametrize("name", CODES)
def test_codes_and_files(name, seed):
    module = importlib.import_module(f"gradcheck_cli.cases.{name}_faults")
    found = {key[5:]: examine(case, seed=seed).findings for key, case in vars(module).items() if key[:5] == "case_"}
    assert {key: findings[0].code if findings else None for key, findings in found.items()} == CODES[name]
    assert {finding.locations[0].file for findings in found.values() for finding in findings} == {module.__file__}
    assert max(map(len, found.values())) == 1
