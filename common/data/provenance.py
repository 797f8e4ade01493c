"""Records which images a model was trained and validated on, so that an evaluation can report any overlap."""

import base64
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

from common.data.records import Record, get_representative_records
from common.data.validation.duplicates import collect_keys, get_source_key
from common.images.decoding import DIGEST_SIZE


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A model's training and validation images, as digests, so that a published model reveals no file name."""

    trained_on: frozenset[bytes]  # From `collect_keys`. It includes the keys of the pretrained weights.
    held_out: frozenset[bytes]  # Content digests of the validation images, which selected the weights and threshold.

    @classmethod
    def from_splits(cls, train: Sequence[Record], val: Sequence[Record], inherited: Self | None = None) -> Self:
        """Returns the provenance of a run. `inherited` is that of its pretrained weights."""
        train = get_representative_records(train, generated_count=0)  # Generated images are in no user's files.
        trained_on = frozenset(collect_keys(train)) | (inherited.trained_on if inherited else frozenset())
        return cls(trained_on, frozenset(record.digest for record in val) - {record.digest for record in train})

    @classmethod
    def from_json(cls, fields: dict[str, str]) -> Self:
        return cls(**{name: frozenset(decode_digests(text)) for name, text in fields.items()})

    def to_json(self) -> dict[str, str]:
        return {name: encode_digests(sorted(digests)) for name, digests in vars(self).items()}

    def was_trained_on(self, record: Record) -> bool:
        """Returns whether the model was trained on this image, or on a copy of its source image."""
        return record.digest in self.trained_on or get_source_key(record) in self.trained_on


def encode_digests(digests: Iterable[bytes]) -> str:
    """Returns the concatenated `digests` in Base64."""
    return base64.b64encode(b"".join(digests)).decode()


def decode_digests(text: str) -> list[bytes]:
    """Returns the digests that `encode_digests` encoded as `text`."""
    content = base64.b64decode(text)
    return [content[start : start + DIGEST_SIZE] for start in range(0, len(content), DIGEST_SIZE)]
