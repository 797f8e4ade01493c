"""How generated data is recognized."""

import collections

from common.data.records import Dataset
from common.data.shapes import CLASSES, Shapes, shapes_dataset


class UnreadableSplits(collections.UserDict):
    def __getitem__(self, name):
        raise AssertionError(f"the {name} split was read")


def test_is_generated_depends_on_the_records_and_not_the_format():
    assert shapes_dataset().is_generated
    assert not Dataset("shapes", CLASSES, {"train": Shapes(0, 2)[:]}).is_generated


def test_is_generated_does_not_read_lazy_splits():
    assert not Dataset("tfds", CLASSES, UnreadableSplits(train=[])).is_generated
