"""A trainer for RL Tango. These names are all of the package that is public."""

from tango_fast.api import Loaded, evaluate, export, grade, solve, train, verify
from tango_fast.config.load import load_config
from tango_fast.config.schema import VERSION, Config
from tango_fast.errors import InputError, RunError, Stopped
from tango_fast.records import Candidate, Choice, Review

__version__ = VERSION
__all__ = ["Candidate", "Choice", "Config", "InputError", "Review", "RunError", "Stopped"]
__all__ += ["Loaded", "evaluate", "export", "grade", "load_config", "solve", "train", "verify"]
