"""Changes a step's operations so that they run when op determinism is on."""

from __future__ import annotations

import re
import zlib
from typing import Any

# Their GPU kernels raise an error under determinism. Their CPU kernels do not.
_REFUSING = re.compile(
    r"(Sparse)?SoftmaxCrossEntropyWithLogits|AdjustContrast(v2)?|(Dense)?Bincount|Svd"
    r"|SparseTensorDenseMatMul|Scatter(Add|Sub|Mul|Div|Min|Max|Update)"
    r"|Segment(Sum|Mean|Prod)(V2)?|UnsortedSegmentProd|ResizeNearestNeighborGrad"
    r"|CropAndResizeGrad(Image|Boxes)|Dilation2DBackprop(Input|Filter)|MaxPoolGradWithArgmax"
    r"|FakeQuantWithMinMaxVars(PerChannel)?Gradient"
)


def refuses_on_gpu(node: Any) -> bool:
    if node.op.startswith("FusedBatchNormGrad"):
        return "is_training" in node.attr and not node.attr["is_training"].b
    return _REFUSING.fullmatch(node.op) is not None


def seed_if_unseeded(node: Any, seed: int) -> None:
    """Determinism refuses a random operation that has no seed."""
    if all(name in node.attr and node.attr[name].i == 0 for name in ("seed", "seed2")):
        node.attr["seed"].i, node.attr["seed2"].i = seed, zlib.crc32(node.name.encode())
