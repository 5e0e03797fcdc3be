"""`pipe export`: the ONNX files that were asked for."""

from collections.abc import Sequence

from pipeline.errors import BadInput
from pipeline.onnx_io import contract
from stages.common.context import Job
from stages.common.exporter import Artifact, Exporter


def export(job: Job, precisions: Sequence[str] = (), input_types: Sequence[str] = ()) -> list[Artifact]:
    """An int8 file that misses the budget is kept, so that it can be measured: see `budget_error`."""
    require_files_for(precisions)
    exporter = Exporter(job, calibrates_on_data=True, keeps_request=False)
    artifacts = [exporter.onnx(form) for form in exporter.forms(precisions, input_types)]
    job.remember_data()
    return artifacts


def require_files_for(precisions: Sequence[str]) -> None:
    for precision in (each for each in precisions if each not in contract.PRECISIONS):
        raise BadInput(
            f"{precision} has no file of its own: an engine runs the fp32 model in it. Use --precision "
            f"{', '.join(contract.PRECISIONS)} here, and {precision} with `pipe bench`."
        )
