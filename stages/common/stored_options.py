"""The build options in effect for a file: those given now, or else those that it was last made with."""

from dataclasses import replace
from typing import Any, TypeVar

from pipeline.bundle.store import Bundle
from pipeline.engines.base import allows_tf32
from pipeline.engines.tensorrt.builder import DEFAULT_OPTIMIZATION_LEVEL, BuildSettings
from pipeline.precisions.conversion import SearchSettings
from pipeline.precisions.variants import OnnxVariant, all_variants
from stages.common import budget
from stages.common.options import BuildOptions

T = TypeVar("T")


class EffectiveOptions:
    def __init__(self, bundle: Bundle, given: BuildOptions, *, keeps_stored: bool) -> None:
        """Without `keeps_stored`, an option that is left out takes its default."""
        self._bundle = bundle
        self._given = given
        self._keeps_stored = keeps_stored
        self.force = given.force

    @property
    def keep_accuracy(self) -> float:
        """The accuracy budget: the share of fp32's top-1 that a faster configuration must keep."""
        compression = self._bundle.manifest.compression
        stored = compression.keep_accuracy if compression else self._stored_search().keep_accuracy
        return _given_or(self._given.keep_accuracy, stored)

    def keep_float(self, variant: OnnxVariant) -> tuple[str, ...]:
        """Return the modules that the file of an uncalibrated precision leaves in fp32."""
        stored = self._stored_settings(variant.file).get("keep_float", ())
        return tuple(_given_or(self._given.keep_float, stored))

    def search(self, variant: OnnxVariant) -> SearchSettings:
        """Return the search settings for the file of a calibrated precision."""
        stored = self._stored_search(variant)
        wanted = self._with_given(stored)
        # A new budget is no reason to make a file again that is already known to meet it.
        differs_only_in_budget = replace(wanted, keep_accuracy=stored.keep_accuracy) == stored
        if differs_only_in_budget and self._meets(variant, max(wanted.keep_accuracy, stored.keep_accuracy)):
            return stored
        return wanted

    def tensorrt_settings(self, file: str, precision: str, batch_size: int) -> BuildSettings:
        stored = self._stored_settings(file)
        stored_level = stored.get("optimization_level", DEFAULT_OPTIMIZATION_LEVEL)
        return BuildSettings(
            batch_size,
            tf32=allows_tf32(precision),
            workspace_mib=_given_or(self._given.workspace_mib, stored.get("workspace_mib")),
            optimization_level=_given_or(self._given.optimization_level, stored_level),
        )

    def _stored_settings(self, file: str) -> dict[str, Any]:
        record = self._bundle.manifest.files.get(file)
        return record.made_from.settings if record and self._keeps_stored else {}

    def _stored_search(self, *preferred: OnnxVariant) -> SearchSettings:
        """Return this file's stored search settings, or else those of any calibrated file."""
        for variant in (*preferred, *all_variants()):
            stored = self._stored_settings(variant.file).get(variant.precision)
            if stored:
                return SearchSettings.from_json(stored)
        return SearchSettings()

    def _with_given(self, stored: SearchSettings) -> SearchSettings:
        given = self._given
        first_recipe = given.recipe or stored.first
        if given.keep_float is not None:
            from_recipe = given.recipe.keep_float if given.recipe else ()
            first_recipe = replace(first_recipe, keep_float=(*from_recipe, *given.keep_float))
        return SearchSettings(
            keep_accuracy=_given_or(given.keep_accuracy, stored.keep_accuracy),
            first=first_recipe,
            # --recipe is applied as it is, with no search, until --search-time asks for one again.
            replay=given.recipe is not None or (stored.replay and given.search_time is None),
            search_time=_given_or(given.search_time, stored.search_time),
        )

    def _meets(self, variant: OnnxVariant, keep_accuracy: float) -> bool:
        record = self._bundle.manifest.files.get(variant.file)
        estimate = budget.estimate(variant.precision, record.details) if record else None
        return bool(self._keeps_stored and estimate and estimate["kept"] >= keep_accuracy)


def _given_or(given: T | None, stored: T) -> T:
    return stored if given is None else given
