"""Caption files, sounds and features, as users have them."""

import json
import pickle
import shutil
import unicodedata
import zlib

import h5py
import kaldi_native_io
import numpy as np
import pytest
import soundfile

from jtrain.data.formats.word_vectors import read_word_vectors
from jtrain.data.pipeline.batches import BatchReader
from jtrain.data.splits import warn_of_overlap
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.caption.config import AugmentConfig
from jtrain.recipes.caption.data.captions import read_captions
from jtrain.recipes.caption.data.frontend import FrontEnd
from jtrain.recipes.caption.data.preprocess import spec_augment
from tests.recipes.caption.support import CLIPS, recipe_for, tiny, tone, write_clips

FRONT_END = FrontEnd(**tiny().audio, max_seconds=10)


def captions_of(file, language="en"):
    clips, problems = read_captions(str(file), language, None)
    assert not problems
    return {clip.name: [" ".join(caption) for caption in clip.captions] for clip in clips}


def frames_of(source):
    return [example["frames"][: example["length"]] for example in (source.example(i, None) for i in range(len(source)))]


@pytest.mark.parametrize(
    ("name", "language", "clips", "captions"),
    [
        ("clotho_captions_evaluation.csv", "en", 1045, 5225),
        ("clotho_captions_development_first1500.csv", "en", 1500, 7500),
        ("audiocaps_test.csv", "en", 975, 4875),
        ("audiocaps_train_first5000.csv", "en", 5000, 5000),
        ("hospital_zh_eval_first100.json", "zh", 100, 300),
    ],
)
def test_real_caption_files_load_whole(real_data, name, language, clips, captions):
    found = captions_of(real_data / "audio_caption" / name, language)
    assert (len(found), sum(map(len, found.values()))) == (clips, captions)


def test_every_layout_gives_the_same_captions(tmp_path):
    texts = ["A dog barks, loudly.", "It\u2019s a \u201cdog\u201d!"]
    files = {
        "clotho.csv": f'file_name,caption_1,caption_2,caption_3\r\nx_30,"{texts[0]}",{texts[1]},\r\n',
        "moved.csv": f'caption_10,caption_2,file_name\n{texts[1]},"{texts[0]}",x_30\n',
        "sheet.csv": f"\ufeffFile Name;Caption\nx_30;{texts[0]}\n\nx_30;{texts[1]}",
        "audiocaps.csv": f'audiocap_id,youtube_id,start_time,caption\n1,x,30,"{texts[0]}"\n2,x,30,{texts[1]}\n',
        "2021.json": json.dumps({"audios": [{"audio_id": "x_30", "captions": [{"caption": x} for x in texts]}]}),
        "2020.json": json.dumps({"key": {"0": "x_30", "1": "x_30"}, "caption": dict(zip("01", texts, strict=True))}),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
        assert captions_of(tmp_path / name) == {"x_30": ["a dog barks loudly", "it s a dog"]}, name


def test_chinese_keeps_its_stored_words_and_is_otherwise_split_into_characters(tmp_path):
    captions = [{"caption": "有人在说话，很吵。", "tokens": "有人 在 说话 很 吵"}, {"caption": "有人在说话，很吵。"}]
    (tmp_path / "zh.json").write_text(json.dumps({"audios": [{"audio_id": 7, "captions": captions}]}))
    assert captions_of(tmp_path / "zh.json", "zh") == {"7": ["有人 在 说话 很 吵", "有 人 在 说 话 很 吵"]}
    with pytest.raises(InputError, match="language=zh"):
        captions_of(tmp_path / "zh.json")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "a.wav,a dog\n", "needs a header"),
        ("a.csv", "file_name,caption\n", "has no captions"),
        ("a.json", '{"audios":\n[}', "a.json:2: this is not valid JSON"),
        ("a.json", '{"audios": [{"captions": [{"caption": "a"}]}]}', "No record in it names its clip"),
        ("a.json", '{"data": [{"id": "a", "text": "a dog"}]}', "No record in it has a caption"),
        ("a.json", '{"audios": [{"audio_id": "a", "captions": [{"text": "a"}]}]}', "lacks 'caption'"),
        ("a.json", '{"clips": [{"id": "a", "caption": "a"}]}', "another shape"),
        ("a.json", '["a dog"]', "another shape"),
    ],
)
def test_a_file_that_is_not_captions_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        captions_of(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 48_000, 6), ("a.flac", 8000, 1), ("a.ogg", 44_100, 2)]
)
def test_any_rate_and_channel_count_gives_the_same_frames(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.tile(tone(1000, rate=rate)[:, None], channels), rate)
    actual, expected = FRONT_END.log_mel(FRONT_END.read(str(tmp_path / name))), FRONT_END.log_mel(tone(1000))
    is_loud = expected > expected.max() - 3
    np.testing.assert_allclose(actual[is_loud], expected[is_loud], atol=0.25)


def test_features_are_computed_once_and_again_when_a_file_changes(tmp_path, monkeypatch):
    file = write_clips(tmp_path)
    first = recipe_for(file).training_data()
    expected, read, opened = frames_of(first), FrontEnd.read, []
    monkeypatch.setattr(FrontEnd, "read", lambda self, path: opened.append(path) or read(self, path))
    np.testing.assert_equal(frames_of(recipe_for(file).training_data()), expected)
    assert not opened
    soundfile.write(tmp_path / "shrill.wav", tone(4000), 16_000)
    assert recipe_for(file).training_data().fingerprint() != first.fingerprint()
    assert opened == [str(tmp_path / "shrill.wav")]


def test_ready_features_give_what_the_sounds_give(tmp_path):
    file = write_clips(tmp_path)
    expected = frames_of(recipe_for(file).training_data())
    matrices = {name: FRONT_END.log_mel(FRONT_END.read(str(tmp_path / name))) for name in CLIPS}
    with h5py.File(tmp_path / "all.h5", "w") as store:
        store.update(matrices)
    for name, rows in {
        "h5": "hdf5_path\n" + "".join(f"{x}\tall.h5\n" for x in CLIPS),
        "wav": "file_name\n" + "".join(f"{x}\t{x}\n" for x in CLIPS),
    }.items():
        (tmp_path / f"{name}.csv").write_text(f"audio_id\t{rows}", "utf-8")
    for audio in ("all.h5", "h5.csv", "wav.csv"):
        np.testing.assert_equal(frames_of(recipe_for(file, data__audio=tmp_path / audio).training_data()), expected)

    file.write_text("key,caption\n" + "".join(f"k{number},a\n" for number in range(len(CLIPS))))
    for kind, cast, more, tolerance in [
        (kaldi_native_io.FloatMatrixWriter, np.float32, {}, 0),
        (kaldi_native_io.DoubleMatrixWriter, np.float64, {}, 0),
        (
            kaldi_native_io.CompressedMatrixWriter,
            np.float32,
            {"method": kaldi_native_io.CompressionMethod.kSpeechFeature},
            0.1,
        ),
    ]:
        with kind(f"ark,scp:{tmp_path}/a.ark,{tmp_path}/a.scp") as model:
            for number, matrix in enumerate(matrices.values()):
                model.write(f"k{number}", np.ascontiguousarray(matrix, cast), **more)
        actual = frames_of(recipe_for(file, data__audio=tmp_path / "a.scp").training_data())
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=tolerance)
    (tmp_path / "a.ark").write_bytes((tmp_path / "a.ark").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"captions.csv:5: .*cut short"):
        recipe_for(file, data__audio=tmp_path / "a.scp").training_data()


def test_a_kaldi_pipe_is_never_run(tmp_path):
    (tmp_path / "a.scp").write_text(f"shrill touch {tmp_path}/ran |\n")
    with pytest.raises(InputError, match=r"a.scp:1: this is a shell command"):
        recipe_for(write_clips(tmp_path), data__audio=tmp_path / "a.scp").training_data()
    assert not (tmp_path / "ran").exists()


def test_sounds_are_found_under_other_suffixes_accents_and_folders(tmp_path):
    write_clips(tmp_path / "audio" / "deep")
    shutil.copy(tmp_path / "audio/deep/shrill.wav", tmp_path / "audio/Y-x.y_30.wav")
    rows = unicodedata.normalize("NFD", "file_name,caption\ncafé.wav,a\nC:\\old\\low hum.wav,b\n")
    (tmp_path / "a.csv").write_text(rows, "utf-8")
    (tmp_path / "b.csv").write_text("audiocap_id,youtube_id,start_time,caption\n1,-x.y,30,c\n")
    found = [str(x) for name in "ab" for x in recipe_for(tmp_path / f"{name}.csv").training_data().dataset.audio]
    assert found == [f"{tmp_path}/audio/{name}" for name in ("deep/café.flac", "deep/low hum.wav", "Y-x.y_30.wav")]
    write_clips(tmp_path / "copy")
    with pytest.raises(InputError, match=r"matches .*audio/deep.* and .*copy"):
        recipe_for(tmp_path / "a.csv").training_data()


def test_odd_clips_work_and_bad_ones_are_named_together(tmp_path, messages):
    file = write_clips(tmp_path)
    sounds = {"silent": np.zeros(4000), "short": tone(500)[1:2], "long": tone(500, 3), "empty": np.zeros(0)}
    for name, samples in (sounds | {"nan": np.full(99, np.nan)}).items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16_000, "FLOAT")
    (tmp_path / "text.wav").write_text("not sound")
    rows = [f"{name}.wav,a\n" for name in (*sounds, "nan", "text", "absent")] + [
        "shrill.wav,...\n",
        "shrill.wav,a, b\n",
    ]
    file.write_text(file.read_text("utf-8") + "".join(rows), "utf-8")
    with pytest.raises(InputError, match="7 bad rows") as error:
        recipe_for(file, data__max_seconds=2).training_data()
    causes = [
        "lasts 3 s",
        "holds no sound",
        "not finite",
        "cannot be read as sound",
        "has no audio",
        "no words",
        "quotes",
    ]
    for number, (line, cause) in enumerate(zip(str(error.value).splitlines()[1:], causes, strict=False), 8):
        assert f"captions.csv:{number}: " in line and cause in line
    frames = frames_of(recipe_for(file, data__max_seconds=2, data__skip_bad_rows=True).training_data())
    assert len(frames) == 6 and len(frames[-1]) == 4 and np.isfinite(np.concatenate(frames)).all()
    assert "are silent, and are used anyway: silent.wav" in messages.text


def test_the_scaler_sees_training_frames_alone(tmp_path):
    recipe = recipe_for(write_clips(tmp_path), data__valid_share=0.5)
    training, validation = recipe.training_data(), recipe.validation_data()["valid"]
    names = [source.dataset.clips[row].name for source in (training, validation) for row in source.rows]
    assert sorted(names) == sorted(CLIPS) and len(validation) == 2
    frames = np.concatenate(frames_of(training))
    np.testing.assert_allclose([frames.mean(0), frames.std(0) - 1], 0, atol=1e-4)


def test_a_copy_of_a_training_clip_is_reported_but_one_with_the_same_crc_is_not(tmp_path, messages):
    file = write_clips(tmp_path)
    content = (tmp_path / "shrill.wav").read_bytes()
    # XOR with CRC-32's own polynomial changes some samples and leaves the checksum as it was.
    twin = (int.from_bytes(content, "little") ^ 0x1DB710641 << 8000).to_bytes(len(content), "little")
    assert zlib.crc32(twin) == zlib.crc32(content) and twin != content
    (tmp_path / "valid.csv").write_text("file_name,caption\nother.wav,a\n")
    fingerprints = set()
    for other, is_reported in ((twin, False), (content, True)):
        (tmp_path / "other.wav").write_bytes(other)
        splits = recipe_for(file, data__valid=tmp_path / "valid.csv").splits
        warn_of_overlap(splits.train, splits.valid)
        assert ("overlap with the training data" in messages.text) == is_reported
        fingerprints.add(splits.valid.fingerprint())
    assert len(fingerprints) == 2


@pytest.mark.parametrize(("gigabytes", "reads"), [(1, {0}), (0, {4}), (6e-6, {2, 3, 4})])
def test_the_cache_keeps_to_its_limit_and_changes_no_feature(tmp_path, monkeypatch, gigabytes, reads):
    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path / "cache"))
    file, read, opened = write_clips(tmp_path), FrontEnd.read, []
    expected = [FRONT_END.log_mel(FRONT_END.read(str(tmp_path / name))) for name in CLIPS]
    source = recipe_for(file, data__cache_gb=gigabytes, data__standardise=False).training_data()
    monkeypatch.setattr(FrontEnd, "read", lambda self, path: opened.append(path) or read(self, path))
    np.testing.assert_equal(frames_of(source), expected)
    assert len(opened) in reads
    assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/*/*")) <= gigabytes * 1e9


def test_a_batch_is_its_clips_standardised_and_padded_with_zeros_and_augmenting_leaves_the_cache_alone(tmp_path):
    source = recipe_for(write_clips(tmp_path), augment__share=1).training_data()
    clips = [FRONT_END.log_mel(FRONT_END.read(str(tmp_path / name))) for name in CLIPS]
    mean, deviation = np.concatenate(clips).mean(0, float), np.concatenate(clips).std(0, float)
    augmented, again, plain = (BatchReader(source, [np.arange(4)], range(4), seed)(0) for seed in (0, 0, None))
    np.testing.assert_equal(augmented, again)
    assert (augmented["frames"] != plain["frames"]).any()
    for padded, frames in zip(plain["frames"], clips, strict=True):
        np.testing.assert_allclose(padded[: len(frames)], (frames - mean) / deviation, atol=1e-4)
        assert not padded[len(frames) :].any()


def test_workers_scan_the_clips_and_fill_the_cache(tmp_path, monkeypatch):
    for number in range(70):
        soundfile.write(tmp_path / f"{number}.wav", tone(100 + 50 * number, 0.1), 16_000)
    (tmp_path / "69.wav").write_text("damaged")
    (file := tmp_path / "a.csv").write_text("file_name,caption\n" + "".join(f"{n}.wav,a tone\n" for n in range(70)))
    expected = [FRONT_END.log_mel(FRONT_END.read(str(tmp_path / f"{number}.wav"))) for number in range(69)]
    monkeypatch.setattr(FrontEnd, "read", None)  # Only another process can now read a file.
    source = recipe_for(file, data__workers=1, data__skip_bad_rows=True, data__standardise=False).training_data()
    np.testing.assert_equal(frames_of(source), expected)


def test_a_source_pickles_and_outlives_its_cached_features(tmp_path, monkeypatch):
    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path / "cache"))
    source = recipe_for(write_clips(tmp_path)).training_data()
    expected = frames_of(source)
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_equal(frames_of(pickle.loads(pickle.dumps(source))), expected)
    (tmp_path / "shrill.wav").write_text("damaged")
    with pytest.raises(InputError, match=r"shrill.wav cannot be read.*intact when checked"):
        frames_of(source)


def test_spec_augment_fills_whole_spans_with_the_mean():
    frames, touched = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32), 0
    for seed in range(500):
        spec_augment(masked := frames.copy(), AugmentConfig(share=0.2), np.random.default_rng(seed))
        changed = masked != frames
        rows, bands = changed.all(1), changed.all(0)
        assert (changed == rows[:, None] | bands).all() and (masked[changed] == frames.mean()).all()
        assert rows.sum() <= 2 * 28 and bands.sum() <= 2 * 13
        touched += changed.any()
    assert 75 < touched < 125


def test_words_are_numbered_by_first_appearance(tmp_path):
    (tmp_path / "a.csv").write_text("file_name,caption_1,caption_2\nx,The dog,a dog\ny,a cat,the end\n")
    for least, expected in ((1, "the dog a cat end"), (2, "the dog a")):
        recipe = recipe_for(tmp_path / "a.csv", data__min_count=least, data__standardise=False)
        assert recipe.vocabulary.tokens == expected.split()


def test_word_vectors_in_text(tmp_path):
    for header in ("", "3 2\n"):
        (tmp_path / "a.vec").write_text(f"{header}cat 1 2\n3 7 8 \ndog 3 4\n")
        vectors = read_word_vectors(str(tmp_path / "a.vec"), Vocabulary(["dog", "eel", "3"]))
        assert vectors[[4, 6]].tolist() == [[3, 4], [7, 8]] and vectors.shape == (7, 2)
    np.save(tmp_path / "a.npy", np.zeros((3, 2)))
    with pytest.raises(InputError, match="a row for each of the 5 ids"):
        read_word_vectors(str(tmp_path / "a.npy"), Vocabulary(["dog"]))
