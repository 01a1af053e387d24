import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

import jtrain
from jtrain.data.formats import images, packs, records
from jtrain.main import main
from jtrain.recipes.ocr.data.normalise import normalise
from jtrain.recipes.ocr.recipe import OcrRecipe
from tests.support import LABELS, TINY_OCR, assert_same_bits, draw_line, latest_weights, write_lines


def pack(file, folder, *flags):
    return main(["pack", "--config=ocr", f"--config.data.train={file}", *flags, str(folder)])


def training_data(address, root=None):
    keys = {"data.train": address, "data.root": root, "data.valid_share": 0}
    return OcrRecipe(jtrain.get_config("ocr", keys)).training_data()


def test_packed_data_trains_to_the_same_bits_as_the_loose_files(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "_RECORDS_PER_SHARD", 5)
    monkeypatch.chdir(tmp_path)
    file = write_lines(tmp_path / "loose", [*LABELS, "", "a 1", "b 2", "c 3"])
    test = write_lines(tmp_path / "loose", ["ΩΩ", "zz"], "test.txt")
    assert pack(file, "packed", f"--config.data.test={test}") == 0
    assert len(list(tmp_path.glob("packed/*train.array_record*"))) == 3
    assert training_data("tfds:packed:test").texts == ["ΩΩ", "zz"]
    keys = TINY_OCR | {"steps": 4, "augment.warp": 0.5}
    jtrain.train(jtrain.get_config("ocr", keys | {"data.train": file}), "from-files")
    shutil.rmtree(tmp_path / "loose")
    jtrain.train(jtrain.get_config("ocr", keys | {"data.train": "tfds:packed:train", "data.workers": 1}), "from-pack")
    assert_same_bits(latest_weights("from-pack"), latest_weights("from-files"))


def test_tfds_itself_reads_a_pack(tmp_path):
    pack(write_lines(tmp_path), tmp_path / "packed")
    source = tfds.builder_from_directory(tmp_path / "packed").as_data_source("train")
    assert [source[index]["text"].decode() for index in range(len(source))] == LABELS
    assert source[2]["image"] == (tmp_path / "img/lines2.png").read_bytes()


def test_a_scan_is_cached_until_the_data_set_changes(tmp_path, monkeypatch):
    address = f"tfds:{tmp_path}/packed:train"
    pack(write_lines(tmp_path), tmp_path / "packed")
    training_data(address)
    with monkeypatch.context() as patch:
        patch.setattr(records.TfdsSplit, "read", lambda *_: pytest.fail("a record was read"))
        assert training_data(address).texts == LABELS
    assert pack(tmp_path / "lines.txt", tmp_path / "packed") == 2
    shutil.rmtree(tmp_path / "packed")
    pack(write_lines(tmp_path, LABELS[::-1]), tmp_path / "packed")
    assert training_data(address).texts == LABELS[::-1]


def test_a_data_set_that_tfds_prepared_is_found_by_name(tmp_path):
    class Signs(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.10.0")
        code_path = None  # Looking it up needs a package that TFDS does not declare.

        def _info(self):
            features = {"image": tfds.features.Image(shape=(None, None, 1)), "text": tfds.features.Text()}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return enumerate({"image": images.encode_png(draw_line(text)), "text": text} for text in LABELS)

    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Signs(data_dir=tmp_path, file_format="array_record").download_and_prepare(download_config=offline)
    source = training_data("tfds:signs:train", tmp_path)
    assert sorted(source.texts) == sorted(LABELS)
    assert np.array_equal(source.dataset.image(0), normalise(draw_line(source.texts[0])))
    assert training_data("tfds:signs:1.10.0:train[:50%]", tmp_path).texts == source.texts[:4]
    mistakes = {"tfds:sings:train": "no prepared data set", "tfds:signs:test": "test", "tfds:signs": "NAME:SPLIT"}
    for address, message in mistakes.items():
        with pytest.raises(jtrain.InputError, match=message):
            training_data(address, tmp_path)
