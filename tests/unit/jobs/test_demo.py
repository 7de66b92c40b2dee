"""The demo's dataset and settings."""

import pyarrow.parquet as pq
import pytest

from crossray.release.settings import GateSettings
from crossray_jobs import demo
from crossray_jobs.settings_loading import load_settings
from helpers import stages


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / demo.DATA_FILE_NAME
    demo.write_demo_data(path)
    return path


def test_every_item_has_a_distinct_image_and_caption(data_path):
    dataset = stages.prepare_locally(data_path)
    assert len(dataset.select_paired_items()) == len(dataset.images.keys) == 672
    assert len(set(pq.read_table(data_path)["caption"].to_pylist())) == 672
    assert ["Quarterly tenné and or, an octopus"] in dataset.items["captions"].to_pylist()


def test_held_out_fields_do_not_occur_in_another_split(data_path):
    fields_by_split = {"train": set(), "validation": set(), "test": set()}
    for row in pq.read_table(data_path, columns=["caption", "split"]).to_pylist():
        fields_by_split[row["split"]].add(row["caption"].partition(",")[0])
    assert [len(fields) for fields in fields_by_split.values()] == [432, 120, 120]
    assert len(set.union(*fields_by_split.values())) == 672


def test_settings_are_valid_and_keep_the_default_gate(data_path):
    settings = load_settings(demo.SETTINGS)
    assert settings.gate == GateSettings()
    assert set(settings.index.attributes) <= set(pq.read_schema(data_path).names)
