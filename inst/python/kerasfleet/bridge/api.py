"""All that R calls."""
# ruff: noqa: F401

from kerasfleet.bridge.link_check import check_link
from kerasfleet.bridge.loading import load_checkpoint
from kerasfleet.bridge.members import give_member, model_of_design, predict_members
from kerasfleet.bridge.model_files import load_with_r_code, save_with_r_code
from kerasfleet.bridge.questions import dense_ends, limits, loss_of, properties, tensorboard
from kerasfleet.bridge.run import Run
from kerasfleet.bridge.session import is_fork_without_jax_threads
from kerasfleet.cluster.membership import place_in_cluster
from kerasfleet.hosts.fleet import Fleet
from kerasfleet.program.describing import r_functions_of
from kerasfleet.sources.choose import kind_of_object, make_generator_dataset
from kerasfleet.sources.pending import call_r_from_a_thread
