import pytest

from common.data.class_names import join_classes
from common.errors import UserError
from common.spec import Classes


def make_classes(names):
    return Classes(tuple(range(len(names))), tuple(names))


@pytest.mark.parametrize(
    ("model_names", "dataset_names", "expected"),
    [
        (["cat", "Traffic_Light", "fox"], ["traffic light", "cat"], [1, 0, None]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["dog"], ["dog", "dog"], [1]),
        (["airplane", "tv", "couch", "motorcycle"], ["motorbike", "Sofa", "tvmonitor", "aeroplane"], [3, 2, 1, 0]),
        (["sofa", "couch", "potted plant"], ["pottedplant", "couch"], [None, 1, 0]),
        (["dog", "dog"], ["dog", "dog"], [0, 1]),
    ],
)
def test_classes_are_joined_by_name(model_names, dataset_names, expected):
    assert join_classes(make_classes(model_names), make_classes(dataset_names)) == expected


def test_error_for_disjoint_classes_lists_both_sets():
    with pytest.raises(UserError, match=r"(?s)cat, dog.*RBC"):
        join_classes(Classes((0, 17), ("cat", "dog")), Classes((1,), ("RBC",)))
