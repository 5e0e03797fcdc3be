"""The bundle's lists, under `roles/`, of the images that have influenced the model."""

from dataclasses import dataclass, field
from typing import Any

from pipeline import events
from pipeline.bundle.manifest import Provenance
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.data.identities import Identities
from pipeline.data.near_duplicates import NO_MATCH

TRAINING = "roles/training.txt"
VALIDATION = "roles/judging.txt"
CALIBRATION = "roles/calibration.txt"
INHERITED = "roles/inherited.txt"
"""The training images of the bundle that this one was fine-tuned from."""
PRECISION_VALIDATION = "roles/precision-judging.txt"
"""The validation images that choose between int8 recipes."""
COMPRESSION = "roles/compression.txt"
"""The images on which `pipe compress` fitted and chose its model."""


@dataclass(frozen=True)
class ImageList:
    digests: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """Where the images came from."""
    identities: Identities | None = None
    """Without them, an image is recognized only by its bytes."""

    @classmethod
    def of(
        cls, images: Dataset, *, is_held_out: bool = False, identities: Identities | None = None
    ) -> "ImageList":
        settings = {
            "source": images.source,
            "split": images.split,
            "images": len(images),
            "carved": is_held_out,
            "fingerprint": images.fingerprint,
        }
        if images.groups is not None:
            settings["grouped"] = True
        return cls(images.digests, settings, identities)

    @classmethod
    def read(cls, bundle: Bundle, *list_names: str) -> "ImageList":
        """Return these lists as one, with the settings of the first. A missing list counts as empty."""
        present = [name for name in list_names if name in bundle.manifest.files]
        return cls(
            digests=[digest for name in present for digest in digests_in(bundle, name)],
            settings=settings_of(bundle, list_names[0]),
            identities=Identities.join([identities_in(bundle, name) for name in present]),
        )

    def store(self, bundle: Bundle, list_name: str) -> None:
        """Write the list into the bundle, unless it is there already."""
        if not bundle.is_current(list_name, self.settings):
            with bundle.writing(list_name, Provenance(settings=self.settings)) as (temporary, _):
                temporary.write_bytes("".join(f"{digest}\n" for digest in self.digests).encode())
        identities_name = _identities_name(list_name)
        if self.identities and not bundle.is_current(identities_name, {}):
            with bundle.writing(identities_name, Provenance(bundle.hashes(list_name))) as (temporary, _):
                self.identities.save(temporary)


def inheritable(parent: Bundle, *list_names: str) -> list[str]:
    """Return those of these lists that the parent has. A lost one is no reason to refuse its weights."""
    listed = [name for name in list_names if name in parent.manifest.files]
    intact = [name for name in listed if parent.is_intact(name)]
    if intact != listed:
        events.warn(
            f"The record of the training images in {parent.path} is missing or damaged, so they may get "
            "into the test set. Restore its roles folder, or test on other images."
        )
    return intact


def settings_of(bundle: Bundle, list_name: str) -> dict[str, Any]:
    record = bundle.manifest.files.get(list_name)
    return record.made_from.settings if record else {}


def digests_in(bundle: Bundle, list_name: str) -> list[str]:
    return bundle.verified(list_name).read_text().split()


def identities_in(bundle: Bundle, list_name: str) -> Identities | None:
    name = _identities_name(list_name)
    return Identities.load(bundle.path / name) if bundle.is_current(name, {}) else None


def _identities_name(list_name: str) -> str:
    return list_name.removesuffix(".txt") + ".npz"


def recorded(bundle: Bundle, *list_names: str) -> set[str]:
    """Return the hashes in any of these lists. A list that the bundle lacks counts as empty."""
    present = [name for name in list_names if name in bundle.manifest.files]
    return {digest for name in present for digest in digests_in(bundle, name)}


def recognized(bundle: Bundle, images: Dataset, *list_names: str) -> set[str]:
    """Return the hashes in these lists, and those of any of `images` that is one of them saved again."""
    digests = recorded(bundle, *list_names)
    if digests <= set(images.digests):
        return digests
    known = Identities.join([identities_in(bundle, name) for name in list_names])
    others = Identities.of(images.without(digests)) if known else None
    if known is None or others is None:
        return digests
    is_known = known.match(others, wants_near=False).same != NO_MATCH
    return digests | set(others.digests[is_known].tolist())
