"""All that R calls."""

from kerasfleet.cluster.membership import place_in_cluster
from kerasfleet.program.describing import r_functions_in_loss
from kerasfleet.program.runs import limits, properties, tensorboard
from kerasfleet.session.run import Run
from kerasfleet.sources.choose import kind_of_object
from kerasfleet.sources.feeders import live_sources, make_dataset
from kerasfleet.sources.pending import open_the_way
from kerasfleet.trainer import loop as _loop  # noqa: F401  (imported while R has bytecode off)

__all__ = [
    "Run",
    "kind_of_object",
    "limits",
    "live_sources",
    "make_dataset",
    "open_the_way",
    "place_in_cluster",
    "properties",
    "r_functions_in_loss",
    "tensorboard",
]
