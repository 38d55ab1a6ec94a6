import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random
from tests.support.graphs import declared, graph

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def resize(name, operands, mode="nearest", transform="half_pixel", extra=""):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{transform}"{extra and ", "}{extra}'
    return f"{name} = Resize<{attributes}>(x, {operands})\n"


def test_static_images_are_one_composite():
    nodes = "".join(
        resize(f"{mode}_{transform}_{sizes}", f'"", "", {sizes}', mode, transform)
        for mode in ("nearest", "linear")
        for transform in ("half_pixel", "asymmetric", "align_corners")
        for sizes in ("larger", "mixed")
    )
    nodes += "".join(resize(way, '"", twice', extra=f'nearest_mode="{way}"') for way in ROUNDINGS[1:])
    constants = "int64[4] larger = {2, 3, 8, 15}, int64[4] mixed = {2, 3, 1, 7}, float[4] twice = {1, 1, 2, 2}"
    model = graph("float[2,3,4,5] x", nodes, constants)
    assert {node.op.name for node in import_model(model).graph.nodes} == {"resize2d"}
    cross_check(model, [random(2, 3, 4, 5)], **CLOSE)


def test_a_fractional_scale_places_the_samples_even_though_the_size_is_rounded():
    nodes = "".join(resize(transform, '"", scales', "linear", transform) for transform in TRANSFORMS)
    nodes += resize("nearest", '"", scales') + resize("cubic", '"", scales', "cubic")
    cross_check(graph("float[1,2,3,5] x", nodes, "float[4] scales = {1, 1, 1.75, 1.25}"), [random(1, 2, 3, 5)], **CLOSE)


def test_filters_and_policies():
    nodes = resize("sharp", '"", "", sizes', "cubic", extra="axes=[3, 2], cubic_coeff_a=-0.5, exclude_outside=1")
    for mode in ("linear", "cubic"):
        nodes += resize(f"smooth_{mode}", '"", "", sizes', mode, extra="axes=[2, 3], antialias=1")
    for policy in ("not_larger", "not_smaller"):
        nodes += resize(policy, '"", "", sizes', "linear", extra=f'axes=[2, 3], keep_aspect_ratio_policy="{policy}"')
    cross_check(graph("float[1,2,9,7] x", nodes, "int64[2] sizes = {4, 5}"), [random(1, 2, 9, 7)], **CLOSE)


def test_constant_scales_keep_open_dims_symbolic():
    nodes = resize("a", '"", twice') + resize("b", '"", uneven', "linear") + resize("c", '"", awkward', "linear")
    constants = "float[4] twice = {1, 1, 2, 2}, float[4] uneven = {1, 1, 0.5, 1.5}, float[4] awkward = {1, 1, 0.7, 1.3}"
    model = graph("float[n,2,h,w] x", nodes, constants)
    assert list(map(str, import_model(model).graph.outputs[0].shape)) == ["n", "2", "2*h", "2*w"]
    cross_check(model, [random(1, 2, 10, 5)], [random(2, 2, 3, 4)], **CLOSE)


def test_run_time_scales_and_sizes():
    nodes = resize("a", '"", scales', "linear") + resize("b", '"", "", sizes', transform="asymmetric")
    nodes += resize("c", '"", "", sizes', "cubic", extra="antialias=1")
    model = graph("float[1,2,h,w] x, float[4] scales, int64[4] sizes", nodes)
    first = [random(1, 2, 6, 5), np.float32([1, 1, 1.5, 0.5]), np.array([1, 2, 2, 9])]
    cross_check(model, first, [random(1, 2, 3, 8), np.float32([1, 1, 1, 2.25]), np.array([1, 2, 7, 3])], **CLOSE)
    with pytest.raises(InputError, match="scales must be positive"):
        interpreter(model)([first[0], np.float32([1, 1, 0, 1]), first[2]])


def test_run_time_scales_do_not_spread_nan_across_channels():
    model = graph("float[1,2,2] x, float[3] scales", resize("y", '"", scales', "linear"))
    (y,) = interpreter(model)([np.float32([[[0, 4], [np.nan, np.inf]]]), np.float32([1, 1, 2])])
    assert y[0, 0].tolist() == [0, 1, 3, 4]


def test_crop_with_a_run_time_region():
    nodes = "".join(
        resize(mode, 'roi, "", sizes', mode, "tf_crop_and_resize", "extrapolation_value=9.0")
        for mode in ("nearest", "linear", "cubic")
    )
    model, x = graph("float[1,2,5,6] x, float[8] roi", nodes, "int64[4] sizes = {1, 2, 4, 3}"), random(1, 2, 5, 6)
    inside, beyond = np.float32([0, 0, 0.1, 0.3, 1, 1, 0.8, 0.95]), np.float32([0, 0, -0.3, 0.8, 1, 1, 0.9, 1.3])
    cross_check(model, [x, inside], [x, beyond], **CLOSE)


def test_scales_apply_to_the_cropped_region():
    """As the specification's formula for the output size says. onnxruntime scales the whole axis."""
    constants = "float[2] roi = {0.25, 0.75}, float[1] scales = {1.25}"
    model = graph("float[9] x", resize("y", "roi, scales", "linear", "tf_crop_and_resize"), constants)
    assert_same(interpreter(model)([np.arange(9, dtype="float32")]), [np.float32([2, 3, 4, 5, 6])])


def test_a_scale_that_keeps_the_size_still_moves_the_samples():
    """onnxruntime returns the input."""
    model = graph("float[3] x", resize("y", '"", scales', "linear", "asymmetric"), "float[1] scales = {1.25}")
    assert_same(interpreter(model)([np.float32([0, 5, 10])]), [np.float32([0, 4, 8])])


def test_integers_round_and_saturate():
    """The specification is silent. onnxruntime truncates, which darkens an image."""
    nodes = resize("a", '"", scales') + resize("b", '"", scales', "linear") + resize("c", '"", scales', "cubic")
    expected = [[0, 0, 0, 255, 255, 255], [0, 0, 85, 170, 255, 255], [0, 0, 80, 175, 255, 255]]
    model = graph("uint8[2] x", nodes, "float[1] scales = {3}")
    cross_check(model, [np.uint8([0, 255])], expected=[list(np.uint8(expected))])


@pytest.mark.parametrize(("name", "dtype"), [("bool", "bool"), ("int64", "int64"), ("float16", "float16")])
def test_nearest_moves_any_dtype(name, dtype):
    x = random(2, 3, dtype=dtype)
    model = graph(f"{name}[2,3] x", resize("y", '"", scales'), "float[2] scales = {2, 1}")
    assert_same(interpreter(model)([x]), [x.repeat(2, 0)])


def test_empty_tensors():
    model = graph("float[n,1,h] x", resize("y", '"", scales', "linear"), "float[3] scales = {1, 1, 0.5}")
    for shape, result in [((0, 1, 4), (0, 1, 2)), ((2, 1, 1), (2, 1, 0)), ((2, 1, 0), (2, 1, 0))]:
        assert interpreter(model)([random(*shape)])[0].shape == result


def test_opset_11_has_empty_operands_and_a_transformation_of_its_own():
    nodes = resize("a", "none, none, sizes", transform="tf_half_pixel_for_nn") + resize("b", "none, scales", "linear")
    constants = "float[0] none = {}, int64[4] sizes = {1, 1, 3, 7}, float[4] scales = {1, 1, 2, 0.6}"
    cross_check(graph("float[1,1,4,5] x", nodes, constants, opset=11), [random(1, 1, 4, 5)], **CLOSE)


@pytest.mark.parametrize(("op", "opset", "scales"), [("Resize", 10, [1, 1, 0.6, 1.6]), ("Upsample", 9, [1, 1, 2, 1.6])])
def test_scales_as_the_only_operand(op, opset, scales):
    nodes = f'a = {op}(x, scales)  b = {op}<mode="linear">(x, scales)  c = {op}(x, twice)'
    model = graph("float[1,2,5,5] x, float[4] scales", nodes, "float[4] twice = {1, 1, 2, 2}", opset=opset)
    cross_check(model, [random(1, 2, 5, 5), np.float32(scales)], **CLOSE)


def test_upsample_by_attributes():
    x = np.float32([[[[0, 4]]]])
    nodes = 'a = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)  b = Upsample<mode="linear", scales=[1.0, 1.0, 1.0, 2.0]>(x)'
    cross_check(graph("float[1,1,1,2] x", nodes, opset=7), [x])
    model = graph("float[1,1,1,2] x", 'y = Upsample<mode="bilinear", height_scale=2.0, width_scale=2.0>(x)', opset=1)
    cross_check(model, [x], expected=[[np.float32([[[[0, 2, 4, 4]] * 2]])]])


@st.composite
def resizes(draw):
    mode, transform = draw(st.sampled_from(["nearest", "linear", "cubic"])), draw(st.sampled_from(TRANSFORMS))
    shape = [draw(st.integers(1, 2)), 2, draw(st.integers(1, 9)), draw(st.integers(1, 9))]
    extra = f'nearest_mode="{draw(st.sampled_from(ROUNDINGS))}"'
    if mode == "cubic":
        extra += f", cubic_coeff_a={draw(st.sampled_from([-0.5, -0.75]))}, exclude_outside={draw(st.integers(0, 1))}"
    if mode != "nearest" and transform == "half_pixel":
        extra += f", antialias={draw(st.integers(0, 1))}"
    if draw(st.booleans()):
        operands, dtype, target = (
            '"", "", t',
            "int64",
            np.array([*shape[:2], *(draw(st.integers(1, 12)) for _ in "hw")]),
        )
    else:
        factors = st.sampled_from([0.3, 0.5, 0.6, 0.75, 1, 1.25, 1.7, 2, 3])
        operands, dtype, target = '"", t', "float", np.float32([1, 1, draw(factors), draw(factors)])
        sizes = (target * np.float32(shape)).astype(int)
        assume(all(sizes > 0) and all((sizes != shape) | (target == 1)))  # onnxruntime copies if the size stays
    x, node = declared("x", shape, is_open=draw(st.booleans())), resize("y", operands, mode, transform, extra)
    if draw(st.booleans()):
        return graph(f"{x}, {dtype}[4] t", node), [random(*shape), target]
    return graph(x, node, f"{dtype}[4] t = {{{', '.join(map(str, target))}}}"), [random(*shape)]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(resizes())
def test_random_resizes_match_onnxruntime(case):
    model, data = case
    assert_same(interpreter(model)(data), oracle(model, data), **CLOSE)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Resize(x)", "exactly one of scales and sizes"),
        ('Resize(x, "", scales, sizes)', "exactly one of scales and sizes"),
        ('Resize<axes=[0]>(x, "", scales)', "length of scales"),
        ('Resize<axes=[1, -1]>(x, "", scales)', "repeat"),
        ('Resize<mode="area">(x, "", scales)', "mode must be one of"),
        ('Resize(x, "", "", sizes)', "empty axis"),
    ],
)
def test_malformed(node, message):
    with pytest.raises(ModelError, match=message):
        import_model(graph("float[2,0] x", f"y = {node}", "float[2] scales = {1, 2}, int64[2] sizes = {2, 2}"))
