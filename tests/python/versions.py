"""Says which libraries a test run has loaded. Both suites end with it."""

import os
import sys
from pathlib import Path

LIBRARIES = ("keras", "tf_keras", "tensorflow", "jax", "jaxlib", "ml_dtypes", "numpy")


def loaded():
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    return {name: version for name, version in found.items() if version}


def summary():
    return "Ran on " + ", ".join(f"{name} {version}" for name, version in loaded().items())


def complaints():
    """A line for each library that was loaded in another version than KERASFLEET_WHEELS has."""
    folder, versions = os.environ.get("KERASFLEET_WHEELS"), loaded()
    wheels = (wheel.name.split("-")[:2] for wheel in Path(folder).glob("*.whl")) if folder else ()
    return [
        f"{name} {versions[name]} was loaded, but KERASFLEET_WHEELS has {version}."
        for name, version in wheels
        if versions.get(name, version) != version
    ]
