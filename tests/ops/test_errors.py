"""Bad input gets an error that names the argument."""

import re

import pytest
import torch

from gradcheck_cli.ops import last_index_max_pool2d, psroi_pool, roi_pool, sampled_cross_entropy3d, select_mask_pairs

MAPS, BOX = torch.zeros(2, 4, 5, 5), torch.tensor([[0.0, 0, 0, 3, 3]])
WEIGHT = torch.ones(2, 1, 5, 5)
LOGITS, TARGET = torch.zeros(1, 3, 2, 2, 2), torch.zeros(1, 2, 2, 2, dtype=torch.int64)


@pytest.mark.parametrize("pool", [roi_pool, psroi_pool])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MAPS[0], BOX, 2), "input must have shape (N, C, H, W), not (4, 5, 5)"),
        ((MAPS.long(), BOX, 2), "input must have a floating dtype"),
        ((MAPS.to_sparse(), BOX, 2), "input must be a dense tensor"),
        ((MAPS[:, :, :0], BOX, 2), "input must have at least one row"),
        ((MAPS, None, 2), "rois must be a tensor"),
        ((MAPS, BOX[:, 1:], 2), "rois must have shape (K, 5), not (1, 4)"),
        ((MAPS, [BOX[:, 1:]], 2), "for each of the 2 images, but it holds 1"),
        ((MAPS, [BOX[:, 1:], BOX], 2), "rois[1] must have shape (K, 4)"),
        ((MAPS, BOX / 0, 2), "rois must be finite"),
        ((MAPS, BOX, 0), "output_size must be an integer of at least 1"),
        ((MAPS, BOX, (1, 2, 3)), "output_size must be one integer or two"),
        ((MAPS, BOX, 2, 0.0), "spatial_scale must be positive"),
        ((MAPS, BOX, 2, None), "spatial_scale must be positive"),
    ],
)
def test_box_pools(pool, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        pool(*arguments)


@pytest.mark.parametrize("pool", [roi_pool, psroi_pool])
@pytest.mark.parametrize("image", [-1, 2, 0.5])
def test_a_bad_batch_index_is_shown(pool, image):
    with pytest.raises(IndexError, match=re.escape(f"rois[0] has batch index {image}, but input holds 2 images")):
        pool(MAPS, torch.tensor([[image, 0, 0, 3, 3]]), 2)


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        (psroi_pool, (MAPS, BOX, 3), {}, "3×3 maps that output_size asks for"),
        (psroi_pool, (MAPS, BOX, 2), {"group_size": 3}, "3×3 maps that group_size asks for"),
        (last_index_max_pool2d, (MAPS[0, 0], 2), {}, "input must have shape (N, C, H, W) or (C, H, W)"),
        (last_index_max_pool2d, (MAPS.bool(), 2), {}, "input must have a floating or integer dtype"),
        (last_index_max_pool2d, (MAPS, 2.0), {}, "kernel_size must be an integer"),
        (last_index_max_pool2d, (MAPS, 6), {}, "kernel_size spans 6 pixels, but input has only 5"),
        (last_index_max_pool2d, (MAPS, 2), {"stride": 2**40}, "stride must be at most"),
        (last_index_max_pool2d, (MAPS, 2), {"padding": 2}, "padding must be at most half"),
        (last_index_max_pool2d, (MAPS, 2), {"dilation": 0}, "dilation must be an integer of at least 1"),
        (select_mask_pairs, (MAPS[:, :3], WEIGHT, MAPS, WEIGHT), {}, "mask_1 must have a positive square number"),
        (select_mask_pairs, (MAPS, WEIGHT, MAPS, WEIGHT[..., :4]), {}, "weight_2 must have shape (2, 1, 5, 5)"),
        (select_mask_pairs, (MAPS, WEIGHT, MAPS[:1], WEIGHT[:1]), {}, "mask_2 holds 1 samples"),
        (select_mask_pairs, (MAPS, WEIGHT.to("meta"), MAPS, WEIGHT), {}, "weight_1 is on meta, but mask_1 is on cpu"),
        (select_mask_pairs, (MAPS, WEIGHT, MAPS, WEIGHT), {"size": 0}, "size must be an integer of at least 1"),
        (sampled_cross_entropy3d, (LOGITS, TARGET[:, :1]), {}, "target must have shape (1, 2, 2, 2)"),
        (sampled_cross_entropy3d, (LOGITS, TARGET.float()), {}, "target must be uint8 or int64"),
        (sampled_cross_entropy3d, (LOGITS, TARGET, torch.ones(2)), {}, "weight must have one entry for each of the 3"),
        (sampled_cross_entropy3d, (LOGITS, TARGET), {"empty_ratio": -1}, "empty_ratio must be finite and at least 0"),
        (sampled_cross_entropy3d, (LOGITS, TARGET), {"ignore_index": None}, "ignore_index must be an integer"),
        (sampled_cross_entropy3d, (LOGITS, TARGET), {"reduction": "max"}, "reduction must be"),
        (sampled_cross_entropy3d, (LOGITS, TARGET), {"generator": 7}, "generator must be a CPU torch.Generator"),
    ],
)
def test_other_arguments(op, arguments, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        op(*arguments, **options)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_shown_with_its_place(label):
    target = TARGET.clone()
    target[0, 1, 0, 1] = label
    with pytest.raises(IndexError, match=re.escape(f"target[0, 1, 0, 1] is {label}, which is neither a class")):
        sampled_cross_entropy3d(LOGITS, target)
