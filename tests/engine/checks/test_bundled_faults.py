"""Each known way to get a bundled op wrong draws its code from the general checks, at its line."""

import importlib

import pytest

from tests.support.gallery import examine

# Each code, and a piece of the first line that the finding shows.
FAULTS = {
    "roi": {
        "thnn_back_end": ("legacy-api", "def forward("),
        "boxes_scaled_in_place": ("mutates-input", "mul_(scale)"),
        "height_and_width_exchanged": ("wrong-output", "return torch.stack("),
        "box_outside_the_map": ("shape-mismatch", "adaptive_max_pool2d(crop"),
    },
    "psroi": {
        "no_backward": ("backward-missing", "def forward("),
        "state_on_self": ("legacy-api", "def forward(self"),
        "returns_data": ("graph-cut", "output.data"),
        "not_position_sensitive": ("wrong-output", ".mean(dim=2)"),
        "keepdim_mean_into_a_slice": ("shape-mismatch", "keepdim=True"),
        "float32_output_buffer": ("precision-loss", "torch.zeros("),
    },
    "maxpool": {
        "int64_kernel_given_floats": ("dtype-mismatch", "index_copy("),
        "first_index_kept": ("wrong-gradient", "F.max_pool2d("),
        "running_maximum_starts_at_zero": ("wrong-output", "return best"),
        "gradient_shaped_like_the_output": ("index-range", "scatter_add_("),
        "assignment_where_windows_overlap": ("wrong-gradient", "scatter_("),
        "window_hard_coded_in_backward": ("wrong-gradient", "return gradient"),
    },
    "mask_pair": {
        "nonzero_as_an_index": ("index-rank", ".nonzero()"),
        "squeezed_index": ("index-rank", ".squeeze()"),
        "map_size_hard_coded": ("shape-mismatch", "25 * 25"),
        "accumulator_on_the_cpu": None,  # on another device only
    },
    "ce3d": {
        "mask_repeated_the_wrong_way": ("mask-shape", "kept.repeat("),
        "mask_merely_reshaped": ("wrong-output", "scores[mask]"),
        "logits_permuted_but_not_the_target": ("wrong-output", "target.flatten()"),
        "ignored_label_reaches_the_loss": ("index-range", "target.flatten()"),
        "every_voxel_ignored": ("non-finite", "total / "),
    },
}


@pytest.mark.parametrize("name", FAULTS)
def test_codes_and_lines(name, seed):
    module = importlib.import_module(f"gradcheck_cli.cases.{name}_faults")
    found = {key[5:]: examine(case, seed=seed).findings for key, case in vars(module).items() if key[:5] == "case_"}
    assert found.keys() == FAULTS[name].keys()
    for key, expected in FAULTS[name].items():
        assert [finding.code for finding in found[key]] == list(expected or ())[:1], key
        for finding in found[key]:
            assert (finding.locations[0].file, expected[1] in finding.locations[0].source) == (module.__file__, True), (
                key
            )
