"""The settings that R would send. It needs no backend."""

from kerasfleet.r_protocol.settings import Control, Data, Settings

CONTROL = {
    "isolation": "auto",
    "allow_na": False,
    "prefetch": None,
    "step_timeout": None,
    "startup_timeout": 600,
    "max_restarts": 5,
    "checkpoint_every": 600,
    "step_reduction": "auto",
    "remedies": [],
    "cluster": True,
    "worker_timeout": 60,
    "resume": "auto",
    "shard": False,
    "time_limit": None,
    "sync_batch_norm": True,
    "trusted_network": None,
    "on_nan": "stop",
    "launcher": None,
}
SETTINGS = Settings(Data("generator"), {}, Control(**CONTROL))
