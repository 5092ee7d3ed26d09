"""Random configs and calls: plain ones as release 0.1.0 has them, and what later ones added."""

RESIZES = {
    "pillow-13": ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"],
    "pillow-11": ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"],
    "torchvision": ["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"],
    "opencv": ["nearest", "bilinear", "bicubic", "lanczos", "area"],
}
FUNCTIONS = ["abs", "neg", "ceil", "floor", "sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid"]
FUNCTIONS += ["relu", "hard_swish", "softplus"]
TYPES = ["bool", "u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f16", "bf16", "f32", "f64"]
TYPES += ["f8e4m3", "f8e5m2"]
EXTRAS = ["original_size", "resized_size", "count", "crops", "pixel_mask", "grid", "grid_thw"]
EXTRAS += ["tokens", "patch_mask", "patch_positions"]
CLIP_EXTRAS = ["frame_indices", "frames", "total_frames", "fps", "original_size", "resized_size"]
AXES = ["row", "column", "channel"]
ALPHAS = ["drop", "white-unless-file", "pil", "torchvision", "torchvision-drop", "checkerboard"]
ORIENTATIONS = [True, False, "files", "torchcodec", "torchvision", "tiff"]


def random_config(rng):
    """Return a config, which may break a rule between its parts."""
    geometry = [_geometry(rng) for _ in range(rng.randint(0, 2))]
    if rng.random() < 0.6:
        geometry.append({"op": rng.choice(["resize", "center_crop"]), "size": _size(rng)})
    values = [_value(rng) for _ in range(rng.randint(0, 3))]
    kind = rng.randrange(7)
    if kind < 2:
        geometry.append(_pieces(rng))
    elif kind == 2:
        keys = _some(rng, size=96, multiple=8, align="center", value=_number(rng))
        values.insert(rng.randint(0, len(values)), {"op": "pad", **keys})
    elif kind == 3:
        geometry.append({"op": "resize", "rule": "cover", "multiple": 8})
        keys = _some(rng, layout="chw", frames=2, merge=2, order="merged", pad_to=600)
        values.append({"op": "patches", "size": 4, **keys})
    extra = {name: name for name in rng.sample(EXTRAS, rng.choice([0, 1, 1, 2]))}
    output = _some(rng, name="y", layout=rng.choice(["chw", "hwc"]), dtype=rng.choice(TYPES))
    return {"stages": geometry + values, "output": {"dtype": "f32"} | output | {"extra": extra}}


def random_case(rng):
    """Return a config, the sizes of its inputs, and any further arguments of the call."""
    sizes = [[rng.randint(1, 90), rng.randint(1, 90)] for _ in range(3)]
    config = random_config(rng)
    case = {"config": config, "sizes": sizes}
    for feature in rng.choice(FEATURES):
        case |= feature(rng, config, sizes)
    return case


def _with_boxes(rng, config, sizes):
    config["stages"][:0] = rng.choice([[], [], [{"op": "flip"}], [{"op": "turn", "degrees": 90}]])
    return {"call": {"boxes": [_boxes(rng, *size) for size in sizes]}}


def _boxes(rng, height, width):
    corners = [(rng.uniform(-4, width), rng.uniform(-4, height)) for _ in range(rng.randint(0, 3))]
    boxes = [[x, y, x + rng.uniform(9, 50), y + rng.uniform(9, 50)] for x, y in corners]
    return [[round(side, 1) for side in box] for box in boxes]


def _with_warps(rng, config, sizes):
    match = rng.choice(["opencv", "opencv-4", "pillow", "scipy"])
    keys = _some(
        rng, filter=rng.choice(["nearest", "bicubic"]), border="replicate", fill=[9, 0, 77]
    )
    keys |= _some(rng, boxes="vitpose")
    config["stages"].insert(0, {"op": "warp", "size": _size(rng), "match": match, **keys})
    if rng.random() < 0.3:
        return rng.choice([{}, {"call": {"boxes": [_boxes(rng, *size) for size in sizes]}}])
    matrices = [[_matrix(rng, match) for _ in range(rng.randint(0, 2))] for _ in sizes]
    return {"call": {"transforms": matrices}}


def _matrix(rng, match):
    def near(value, spread):
        return round(rng.uniform(value - spread, value + spread), 3)

    last = [0, 0, 1] if match == "scipy" else rng.choice([[0, 0, 1], [near(0, 0.004), 0.001, 1]])
    return [
        [near(1, 0.4), near(0, 0.4), near(0, 9)],
        [near(0, 0.4), near(1, 0.4), near(0, 9)],
        last,
    ]


def _in_floats(rng, config, sizes):
    match = rng.choice(["torch", "torch-aliased", "torch-corners", "torch-blurred", "slanext"])
    arithmetic = {"match": match, "filter": rng.choice(["bilinear", "bicubic"])}
    last = rng.choice([{"op": "resize", **_rule(rng)}, {"op": "tiles", "size": 8, "max_tiles": 4}])
    config["stages"] = [
        *[_geometry(rng) for _ in range(rng.randint(0, 1))],
        {"op": "to_float", **_some(rng, scale=1 / 255, mean=[0.4, 0.5, 0.6], std=0.25)},
        last | arithmetic,
        *rng.choice([[], [{"op": "pad"}], [_value(rng)]]),
    ]
    return rng.choice([{}, {}, _with_boxes(rng, {"stages": []}, sizes)])


def _of_clips(rng, config, sizes):
    rule = rng.choice(["starts", "grouped", "middles", "ends"])
    sampling = rng.choice([{}, {"frames": rng.randint(1, 5)}, {"fps": rng.choice([4, 7.5])}])
    config["input"] = {"kind": "video", "sampling": rule, **sampling}
    extras = rng.sample(CLIP_EXTRAS, 2)
    if rng.random() < 0.3:
        area = {"min_pixels": 64, "max_pixels": rng.randint(500, 9000), "multiple": 8}
        config["stages"] = [
            {"op": "resize", "rule": "clip-range", **area},
            {"op": "patches", "size": 4, "frames": 2, **_some(rng, merge=2, layout="frames-chw")},
        ]
        extras += ["grid_thw", "tokens", "frame_tokens"]
    elif rng.random() < 0.4:
        config["output"] |= {"nested": True, **_some(rng, pad_frames=True)}
    config["output"]["extra"] |= {name: name for name in extras}
    forms = ["stack", "list", "planes", "file"]
    return {"clips": [[rng.choice(forms), rng.randint(1, 12)] for _ in sizes]}


def _with_kept_samples(rng, config, sizes):
    dtype, bands = rng.choice(["u1", "u2", "i2", "f4"]), rng.choice([1, 1, 2, 3, 4, 13])
    picked = [rng.randrange(bands) for _ in range(rng.choice([1, 3, 3, 5]))]
    config["input"] = {"samples": "keep", **_some(rng, bands=picked, layout="chw")}
    match = rng.choice(["pillow-13", "pillow-11", "torch", "torch-aliased", "torch-corners"])
    arithmetic = {"match": match, "filter": rng.choice(["nearest", "bilinear", "bicubic"])}
    resize = {"op": "resize", "size": _size(rng), **arithmetic}
    letterbox = {"op": "letterbox", "size": _size(rng), "fill": 9, **arithmetic}
    config["stages"] = [
        rng.choice([*[resize] * 4, letterbox, _windows(rng)]),
        *[_value(rng) for _ in range(rng.randint(0, 1))],
    ]
    forms = ["array", "npy"] + ["png"] * 2 * (dtype == "u1" and bands < 5)
    forms += ["png"] * 2 * (dtype == "u2" and bands == 1)
    return {"images": {"form": rng.choice(forms), "dtype": dtype, "bands": bands}}


def _with_windows(rng, config, sizes):
    config["stages"] = [*[_geometry(rng) for _ in range(rng.randint(0, 1))], _windows(rng)]
    return {}


def _windows(rng):
    size = rng.choice([rng.randint(8, 40), [rng.randint(8, 40), rng.randint(8, 40)]])
    keys = _some(rng, overview=rng.choice(["first", "last"]))
    return {"op": "tiles", "size": size, "overlap": rng.choice([0, 0.2, 0.25, 0.5]), **keys}


def _by_opencv(rng, config, sizes):
    arithmetic = {"match": "opencv", "filter": rng.choice(RESIZES["opencv"])}
    # OpenCV has other code for whole factors.
    halved = [max(side // 2, 1) for side in sizes[0]]
    keys = rng.choice([{"size": _size(rng)}, {"size": halved}, _rule(rng)])
    line = {"rule": "line-widening", "size": [8, 12]}
    config["stages"] = [
        {"op": "resize", **rng.choice([keys] * 5 + [line]), **arithmetic},
        {"op": "pad", **_some(rng, min_size=[8, 30])},
    ]
    config["input"] = _some(rng, order="bgr", layout="chw")
    return {"images": {"form": "array", "dtype": "u1", "bands": 3}}


def _in_grey(rng, config, sizes):
    match = rng.choice(["pillow", "opencv", "torchvision", "torchvision-v1"])
    stage = {"op": "grayscale", "match": match, **_some(rng, channels=3)}
    config["stages"].insert(rng.randint(0, 1), stage)
    return {}


def _of_planes(rng, config, sizes):
    layout = rng.choice(["nv12", "nv21", "i420", "yuyv", "uyvy"])
    colours = _some(rng, matrix=rng.choice(["bt709", "bt2020"]), range="full")
    return {"planes": {"layout": layout, **rng.choice([colours, {"match": "opencv"}])}}


def _with_policies(rng, config, sizes):
    config["input"] = {"alpha": rng.choice(ALPHAS), "orientation": rng.choice(ORIENTATIONS)}
    images = {"form": rng.choice(["png", "pil"]), "dtype": "u1", "bands": rng.choice([2, 4])}
    if rng.random() < 0.3:
        config["input"]["range"] = [rng.randint(0, 999), rng.randint(4000, 60000)]
        images |= {"dtype": "u2", "bands": 1}
    return {"images": images | {"orientation": rng.randint(1, 8)}}


def _with_masks(rng, config, sizes):
    config["output"] |= _some(rng, mask_fill=-100, mask_filter="nearest-exact")
    return {"masks": True}


def _going_back(rng, config, sizes):
    config["output"]["dtype"] = "f32"
    return {"also": ["boxes_to_source", "maps_to_source"]}


def _with_bad_boxes(rng, config, sizes):
    boxes = [_boxes(rng, *size) for size in sizes]
    rng.choice(boxes).insert(0, [20, 20, 5, 5])
    return {"call": {"boxes": boxes}, "also": ["box_indices"]}


def _with_times(rng, config, sizes):
    return {"also": ["times"]}


# What is new in the release that was recorded last. A case has the features of one entry.
FEATURES = [
    *[[_with_kept_samples]] * 4,
    *[[_by_opencv]] * 2,
    *[[_in_grey]] * 2,
    *[[_of_planes]] * 2,
    *[[_with_policies]] * 2,
    [_with_bad_boxes],
    [_of_clips, _with_times],
    [_of_clips, _with_boxes],
    [_of_clips, _with_warps],
    *[
        [*geometry, use]
        for geometry in ([], [_with_windows], [_with_boxes], [_with_warps], [_in_floats])
        for use in (_with_masks, _going_back)
    ],
]


def _some(rng, **keys):
    return {key: value for key, value in keys.items() if rng.random() < 0.4}


def _size(rng):
    return rng.choice([rng.randint(1, 40), [rng.randint(1, 40), rng.randint(1, 40)]])


def _number(rng):
    return rng.choice([rng.randint(-3, 200), round(rng.uniform(-2, 2), 2)])


def _operand(rng):
    return rng.choice([_number(rng), [_number(rng) for _ in range(3)]])


def _arithmetic(rng):
    match = rng.choice(list(RESIZES))
    return rng.choice([{}, *[{"match": match, "filter": rng.choice(RESIZES[match])}] * 3])


def _rule(rng):
    size, side, multiple = _size(rng), rng.randint(1, 50), rng.choice([1, 2, 7, 8])
    area = {"max_pixels": rng.randint(200, 3000), "multiple": multiple}
    rules = {
        "shortest": {"shortest": side, **_some(rng, longest=side + rng.randrange(30))},
        "cover": {"multiple": multiple},
        "pixel-range": {"min_pixels": rng.randint(1, 200), **area, **_some(rng, max_aspect=4)},
    }
    rules |= {name: {"longest": side} for name in ("longest", "longest-even")}
    rules |= {name: {"size": size} for name in ("fit", "fit-down", "fit-ratio")}
    rules |= dict.fromkeys(["pixel-budget", "patch-budget"], area)
    for name in ("stretch", "shrink", "least-change"):
        rules[name] = {"size": size, **_some(rng, multiple=multiple)}
    name = rng.choice(list(rules))
    return rng.choice([{"rule": name, **rules[name]}] * 6 + [{"shortest": side}, {"longest": side}])


def _geometry(rng):
    size, fill = _size(rng), rng.choice([7, [1, 2, 250]])
    centred = _some(rng, round="even", fill=fill, odd_border="first")
    boxed = _some(rng, fill=fill, multiple=8) | _arithmetic(rng)
    return rng.choice(
        [
            *[{"op": "resize", **_rule(rng), **_arithmetic(rng)}] * 5,
            {"op": "center_crop", "size": size, **centred},
            {"op": "crop", "size": size, **_some(rng, top=3, left=5)},
            {"op": "letterbox", "size": size, **boxed},
            {"op": "channel_order", "order": rng.choice(["rgb", "bgr"])},
        ]
    )


def _pieces(rng):
    side, overview = rng.randint(4, 16), rng.choice(["first", "last"])
    canvases = [[side * rng.randint(1, 3), side * rng.randint(1, 3)] for _ in range(3)]
    tiles = {"op": "tiles", "size": side, **_some(rng, overview=overview, stack=True)}
    strips = {"min_aspect": 1.2, "min_length": rng.randint(2, 20), "max_strips": rng.randint(2, 5)}
    return _arithmetic(rng) | rng.choice(
        [
            tiles | {"canvases": canvases},
            tiles | {"max_tiles": rng.randint(2, 9), **_some(rng, min_tiles=2)},
            {"op": "strips", "size": _size(rng), **strips},
        ]
    )


def _value(rng):
    test = {rng.choice(["lt", "le", "gt", "ge", "eq", "ne"]): _number(rng)}
    over = _some(rng, over=rng.sample(AXES, rng.randint(1, 2)))
    return rng.choice(
        [
            *[{"op": "normalize", "divisor": 255, **_some(rng, mean=_operand(rng), std=0.25)}] * 3,
            *[{"op": rng.choice(FUNCTIONS)}] * 4,
            *[{"op": rng.choice(["add", "sub", "mul", "div"]), "other": _operand(rng)}] * 2,
            {"op": rng.choice(["leaky_relu", "silu", "hard_sigmoid"]), **_some(rng, alpha=0.3)},
            {"op": "gelu", **_some(rng, approximate="tanh")},
            {"op": "cast", "to": rng.choice(TYPES)},
            {"op": "clip", "min": _operand(rng), **_some(rng, max=220)},
            {"op": "select", "mask": test, rng.choice(["then", "else"]): _operand(rng)},
            {"op": "transpose", "axes": rng.sample(AXES, 3)},
            *[{"op": rng.choice(["sum", "mean", "min", "max"]), **over}] * 2,
            {"op": "norm", **over, **_some(rng, p=1)},
            {"op": "dot", "other": [_number(rng) for _ in range(3)]},
            {"op": "matmul", "other": [[_number(rng), _number(rng)] for _ in range(3)]},
        ]
    )
