"""`pipe profile`: the time and memory of each operator, in an engine's inference or in a training step."""

from stages.profile.options import DEFAULT_TRACE, ProfileOptions
from stages.profile.stage import Profiled, profile_inference, profile_training

__all__ = ["DEFAULT_TRACE", "ProfileOptions", "Profiled", "profile_inference", "profile_training"]
