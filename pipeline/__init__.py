"""The library under `pipe`: bundles, data, feeds, models, engines and measurement.

Only the names in `__all__` are public.
"""

import os

from pipeline.errors import BadInput, CheckFailed, PipeError, Unavailable

__all__ = ["BadInput", "CheckFailed", "PipeError", "Unavailable"]
__version__ = "0.1.0"

# These libraries read their switches once, on import.
for _switch in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
    os.environ.setdefault(_switch, "1")
