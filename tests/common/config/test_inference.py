"""Parsing of the inference config."""

import pytest

from common.config.inference import InferenceConfig, parse_inference_config
from common.errors import UserError

DECODING_KEYS = ("top_p", "temperature", "eos_offset", "beam_count")


def test_overrides_are_parsed_from_text_and_values(tmp_path):
    assert parse_inference_config(DECODING_KEYS, {"batch_size": None, "top_p": None}) == InferenceConfig()
    overrides = {"batch_size": "4", "skip_bad_files": "true", "font": tmp_path, "top_p": "0", "beam_count": 3}
    actual = parse_inference_config(DECODING_KEYS, overrides)
    decoding = {"top_p": 0.0, "beam_count": 3}
    assert actual == InferenceConfig(batch_size=4, skip_bad_files=True, font=str(tmp_path), decoding=decoding)
    assert isinstance(actual.decoding["beam_count"], int)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dtype", "half"),
        ("batch_size", 0),
        ("image_size", 31),
        ("image_size", 8193),
        ("seed", -1),
        ("seed", 2**31),
        ("seed", None),
        ("top_p", 1.5),
        ("temperature", -1),
        ("eos_offset", "high"),
        ("decoding", 1),
        ("steps", 1),
    ],
)
def test_invalid_override_raises_an_error_that_names_the_key(key, value):
    with pytest.raises(UserError, match=key):
        parse_inference_config(DECODING_KEYS, {key: value})
