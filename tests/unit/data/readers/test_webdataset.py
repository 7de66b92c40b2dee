import tarfile

import pytest

from crossray.errors import UserError
from helpers.dataset_writers import IMAGE_A, IMAGE_B, read_images_and_captions, write_files, write_tar
from helpers.stages import prepare_locally


def test_members_may_be_unordered_and_have_dots_in_their_names(tmp_path):
    members = {
        "./b.txt": b"two",
        "v1.0.jpg": IMAGE_A,
        "./b.jpg": IMAGE_B,
        "v1.1.jpg": IMAGE_B,
        "v1.0.txt": b"one",
        "b.cls": b"3",
        "c.txt": b"x",
    }
    dataset = prepare_locally(write_tar(tmp_path / "a.tar", members))
    captions_and_labels = {item["id"]: (item["captions"], item["label"]) for item in dataset.items.to_pylist()}
    assert captions_and_labels == {"b": (["two"], "3"), "v1.0.jpg": (["one"], None), "v1.1.jpg": ([], None)}
    assert dataset.summary.reject_reasons == {"the sample has no image": 1}


def test_concatenated_archives_are_read_completely(tmp_path):
    archives = [
        write_tar(tmp_path / "a.tar", {"0.png": image, "0.txt": b"x"}).read_bytes() for image in (IMAGE_A, IMAGE_B)
    ]
    dataset = prepare_locally(write_files(tmp_path, {"a.tar": b"".join(archives)}))
    assert read_images_and_captions(dataset) == sorted([(IMAGE_A, ["x"]), (IMAGE_B, ["x"])])


def test_archive_truncated_between_members_is_an_error(tmp_path):
    archive = write_tar(tmp_path / "a.tar", {"0.png": IMAGE_A, "0.txt": b"x"}).read_bytes()
    first_member_end = tarfile.BLOCKSIZE + len(IMAGE_A) + -len(IMAGE_A) % tarfile.BLOCKSIZE
    with pytest.raises(UserError, match="end-of-archive marker is missing"):
        prepare_locally(write_files(tmp_path, {"a.tar": archive[:first_member_end]}))
