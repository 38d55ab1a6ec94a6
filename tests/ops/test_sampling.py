"""GridSample, AffineGrid and the region operators."""

import numpy as np
import pytest

from relay_onnx import InputError
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import graph

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
PADDINGS = ["zeros", "border", "reflection"]


def samplers(modes, paddings=PADDINGS, alignments=(0, 1)):
    return "\n".join(
        f'{mode}_{padding}{align} = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align}>(x, grid)'
        for mode in modes
        for padding in paddings
        for align in alignments
    )


def test_every_kind_of_grid_sample():
    model = graph("float[n,c,h,w] x, float[n,p,q,2] grid", samplers(["nearest", "linear", "cubic"]))
    halfway = np.float32([[[[step / 4, -step / 2] for step in range(-9, 10)]]])
    run = interpreter(model)
    for data in (
        [random(2, 3, 4, 5), 2 * random(2, 6, 3, 2)],
        [random(1, 1, 5, 4), halfway],
        [random(1, 2, 1, 2), random(1, 2, 2, 2)],
    ):
        assert_same(run(data), oracle(model, data), **CLOSE)


def test_grid_sample_in_opset_16_with_open_dims():
    nodes = [
        samplers(["bilinear"], ["zeros"], [0]),
        samplers(["nearest"], ["border"], [0]),
        samplers(["bicubic"], ["reflection"], [1]),
    ]
    model = graph("float[n,3,h,w] x, float[n,p,3,2] grid", "\n".join(nodes), opset=16)
    cross_check(model, [random(2, 3, 4, 5), random(2, 6, 3, 2)], [random(1, 3, 2, 2), random(1, 1, 3, 2)], **CLOSE)


def test_grid_sample_of_a_volume():
    model = graph("float[2,2,3,4,5] x, float[2,2,3,2,3] grid", samplers(["linear"], alignments=[0]))
    cross_check(model, [random(2, 2, 3, 4, 5), random(2, 2, 3, 2, 3)], **CLOSE)


def test_distant_points_are_outside_the_image():
    """onnxruntime moves them to the first edge, as both do with NaN."""
    model = graph("float[1,1,2] x, float[1,5,1] grid", samplers(["linear"], PADDINGS[:2], [0]))
    grid = np.float32([np.inf, 1e30, -1e30, -np.inf, np.nan]).reshape(1, 5, 1)
    expected = [np.float32([[[0, 0, 0, 0, 1]]]), np.float32([[[6, 6, 2, 2, 2]]])]
    cross_check(model, [np.float32([[[2, 6]]]), grid], expected=[expected])


def test_grid_sample_of_integers():
    model = graph("int64[1,1,2] x, float[1,2,1] grid", samplers(["nearest", "linear"], ["zeros"], [1]))
    actual = interpreter(model)([np.array([[[2**40, 2**40 + 3]]]), np.float32([[[0], [0.5]]])])
    assert_same(actual, [2**40 + np.array([[[0, 3]]]), 2**40 + np.array([[[1, 2]]])])


def test_affine_grid():
    nodes = """
        a = AffineGrid(flat, image)  b = AffineGrid<align_corners=1>(flat, image)
        c = AffineGrid<align_corners=1>(solid, volume)"""
    model = graph("float[n,2,3] flat, int64[4] image, float[1,3,4] solid", nodes, "int64[5] volume = {1, 9, 2, 3, 4}")
    datasets = ([random(size[0], 2, 3), np.array(size), random(1, 3, 4)] for size in ([2, 1, 3, 4], [1, 3, 5, 2]))
    cross_check(model, *datasets)


REGIONS = np.float32([[0, 0, 7, 5], [1.5, 2.25, 4, 3], [-4, -3, 3, 2], [5, 4, 14, 11], [2, 2, 2, 2], [20, 20, 24, 25]])
IMAGES = np.array([0, 1, 1, 0, 1, 0])
ROI_INPUTS = "float[2,3,6,8] x, float[r,4] rois, int64[r] images"


def test_roi_align():
    nodes = """
        fixed = RoiAlign<output_height=2, output_width=3, sampling_ratio=2>(x, rois, images)
        adaptive = RoiAlign<output_height=3, output_width=2, spatial_scale=0.75>(x, rois, images)
        peak = RoiAlign<mode="max", output_width=2, coordinate_transformation_mode="output_half_pixel">
            (x, rois, images)"""
    x = random(2, 3, 6, 8)
    cross_check(graph(ROI_INPUTS, nodes), *([x, REGIONS[:count], IMAGES[:count]] for count in (6, 1, 0)), **CLOSE)


def test_roi_align_does_not_shift_in_opset_10():
    model = graph(ROI_INPUTS, "y = RoiAlign<output_height=2, sampling_ratio=1>(x, rois, images)", opset=10)
    cross_check(model, [random(2, 3, 6, 8), REGIONS, IMAGES], **CLOSE)
    with pytest.raises(InputError, match="batch index"):
        interpreter(model)([random(2, 3, 6, 8), REGIONS, IMAGES + 1])


def test_max_roi_pool():
    nodes = """
        a = MaxRoiPool<pooled_shape=[2, 3]>(x, rois)
        b = MaxRoiPool<pooled_shape=[3, 1], spatial_scale=0.5>(x, rois)"""
    rois = np.column_stack([IMAGES, REGIONS]).astype("float32")
    model = graph("float[2,3,h,8] x, float[r,5] rois", nodes)
    cross_check(model, [random(2, 3, 6, 8), rois], [random(2, 3, 9, 8), rois[2:4]])
