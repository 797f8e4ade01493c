"""Datasets in ZIP archives."""

import zipfile

import pytest
from data_writers import (
    CAT,
    get_contents,
    write_image,
    write_yolo,
)


@pytest.mark.parametrize("entry", ["..", ".", "a/..", "..\\"])
def test_zip_with_a_long_name_and_a_directory_entry_is_read(tmp_path, entry):
    with zipfile.ZipFile(path := tmp_path / f"{'x' * 250}.zip", "w") as archive:
        archive.writestr("a.jpg", write_image(tmp_path / "a.jpg").read_bytes())
        archive.writestr("a.txt", write_yolo(tmp_path / "a.txt", [CAT]).read_bytes())
        archive.writestr(entry, "")
    assert get_contents(path) == {"all": [[CAT]]}


def test_zip_from_windows_or_macos_is_extracted_once_and_only_into_the_cache(tmp_path, cache, capsys):
    with zipfile.ZipFile(tmp_path / "data.ZIP", "w") as archive:
        archive.writestr("my_test\\images\\a.jpg", write_image(tmp_path / "a.jpg").read_bytes())
        archive.writestr("my_test\\labels\\a.txt", write_yolo(tmp_path / "a.txt", [CAT]).read_bytes())
        archive.writestr("__MACOSX/pets/images/._a.jpg", "")
        archive.writestr("../../my_test/readme.md", "")
    assert get_contents(tmp_path / "data.ZIP") == get_contents(tmp_path / "data.ZIP") == {"all": [[CAT]]}
    assert capsys.readouterr().out.count("Unpacking") == 1
    assert [path.parents[2].name for path in cache.rglob("readme.md")] == ["archives"]
