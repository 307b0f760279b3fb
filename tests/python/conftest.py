import os

from hypothesis import settings

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
