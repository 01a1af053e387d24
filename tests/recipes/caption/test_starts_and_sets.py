"""A pretrained encoder, several training sets, and metrics of one's own."""

import numpy as np
import pytest
import soundfile
import torch
from torch import nn

import jtrain
from jtrain.storage.weights import by_path
from tests.recipes.caption.support import CLIPS, recipe_for, tiny, tone, write_clips
from tests.support import assert_same_bits

CNN10 = {"model__encoder": "cnn10", "model__channels": [4, 6], "model__pools": [[2, 2], [2, 2]]}
PANNS_AUDIO = {"rate": 32_000, "fft": 1024, "window": 1024, "hop": 320, "mels": 64, "lowest": 50, "highest": 14_000}


def randomised(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(0.5 + torch.rand_like(tensor) if tensor.ndim == 1 else torch.randn_like(tensor) / 3)
    return module.eval()


def stage(inputs, outputs):
    convs = [nn.Conv2d(x, outputs, 3, padding=1, bias=False) for x in (inputs, outputs)]
    return [convs[0], nn.BatchNorm2d(outputs), nn.ReLU(), convs[1], nn.BatchNorm2d(outputs), nn.ReLU()]


def start_from(file, folder, **keys):
    return jtrain.create_state(tiny(data__train=write_clips(folder), start__encoder=file, **CNN10 | keys))


@pytest.mark.parametrize("layout", ["panns", "audiocaption", "checkpoint"])
def test_an_encoder_from_a_file_computes_what_it_did_in_pytorch(layout, tmp_path):
    bands, first, second = nn.BatchNorm2d(64), stage(1, 4), stage(4, 6)
    stages = nn.Sequential(*first, nn.AvgPool2d(2), *second, nn.AvgPool2d(2))
    summary, tagger = nn.Linear(6, 6), nn.Linear(6, 527)
    randomised(nn.ModuleList([bands, stages, summary]))
    keys = {"data__standardise": False, "audio__mels": 64}
    if layout == "panns":
        bands.running_var *= 100
        modules = {"bn0": bands, "fc1": summary, "fc_audioset": tagger}
        for number, layers in enumerate((first, second), 1):
            names = {"conv1": layers[0], "bn1": layers[1], "conv2": layers[3], "bn2": layers[4]}
            modules[f"conv_block{number}"] = nn.ModuleDict(names)
        keys |= {f"audio__{key}": x for key, x in PANNS_AUDIO.items()} | {"audio__floor": 1e-10}
    else:
        features = nn.ModuleDict({"0": nn.Sequential(*first), "3": nn.Sequential(*second)})
        modules = {"init_bn": bands, "features": features, "embedding": summary, "outputlayer": tagger}
    if layout == "checkpoint":
        modules = {"encoder": nn.ModuleDict(modules), "decoder": tagger}
    torch.save({"model": nn.ModuleDict(modules).state_dict(), "iteration": 5}, tmp_path / "cnn10.pth")

    with pytest.raises(jtrain.InputError, match=r"other audio features\. Pass .*--config\.data\.standardise=False"):
        start_from(tmp_path / "cnn10.pth", tmp_path)
    with pytest.raises(jtrain.InputError, match="does not fit"):
        start_from(tmp_path / "cnn10.pth", tmp_path, **keys, model__channels=[4], model__pools=[[2, 2]])
    state = start_from(tmp_path / "cnn10.pth", tmp_path, **keys)
    energies = np.random.default_rng(0).uniform(1e-3, 10, (1, 8, 64)).astype(np.float32)
    batch = {"frames": np.log(energies), "length": np.array([8]), "mask": np.array([True])}
    ours = state.apply_fn(state.variables, batch, method="encode", training=False).steps
    x = torch.tensor(10 * np.log10(energies) if layout == "panns" else np.log(energies))[:, None]
    expected = stages(bands(x.transpose(1, 3)).transpose(1, 3)).mean(3).transpose(1, 2)
    np.testing.assert_allclose(ours, expected.detach(), atol=1e-4)


def test_an_encoder_from_a_run_brings_its_scaler_and_leaves_the_decoder_fresh(tmp_path):
    earlier = jtrain.train(tiny(data__demo_examples=4, steps=0, seed=1, **CNN10), tmp_path / "run")
    state = start_from(tmp_path / "run", tmp_path, model__decoder="gru")
    encoders = [
        {x: y for x, y in own.items() if "/encoder/" in x} for own in (by_path(state.variables), earlier.weights())
    ]
    assert_same_bits(*({path: np.asarray(x) for path, x in own.items()} for own in encoders))
    assert state.recipe.assets["scaler"] == earlier.assets["scaler"]
    assert "whistle" in state.recipe.assets["vocabulary"]


def test_several_sets_keep_their_own_audio_where_their_clips_share_a_name(tmp_path):
    first = write_clips(tmp_path / "first")
    (tmp_path / "sounds").mkdir()
    soundfile.write(tmp_path / "sounds/shrill.wav", tone(900, 1.0), 16_000)
    (second := tmp_path / "second.csv").write_text("file_name,caption\nshrill.wav,a kettle\n")
    recipe = recipe_for([first, second], data__audio=[first.parent, tmp_path / "sounds"])
    dataset = recipe.training_data().dataset
    assert [clip.name for clip in dataset.clips] == [*CLIPS, "shrill.wav"]
    assert dataset.scan.lengths[-2:].tolist() == [31, 51] and "kettle" in recipe.vocabulary.tokens
    with pytest.raises(jtrain.InputError, match=r"second\.csv:2.*No clip of that file was found"):
        recipe_for([first, second]).training_data()
    with pytest.raises(jtrain.InputError, match="one for each file"):
        recipe_for([first], data__audio=[tmp_path, tmp_path]).training_data()
    with pytest.raises(jtrain.InputError, match="lists a file twice"):
        recipe_for([first, first]).training_data()


def reference_words(candidates, references):
    assert len(candidates) == len(references) and all(isinstance(text, str) for text in candidates)
    return sum(len(text.split()) for texts in references for text in texts)


def as_aac_metrics(candidates, references):
    return {"fense": torch.tensor(0.25), "bleu_1": torch.tensor(7.0)}, {"fense": torch.zeros(len(candidates))}


def for_each_clip(candidates, references):
    return [0.5] * len(candidates)


def test_own_metrics_are_logged_may_rank_checkpoints_and_replace_none_of_ours(tmp_path):
    file = write_clips(tmp_path)
    own = [f"{__name__}:reference_words", f"{__name__}:as_aac_metrics"]
    keys = {"data__train": file, "data__valid": file, "steps": 1, "checkpoint__metric": "reference_words"}
    run = jtrain.train(tiny(metrics__own=own, **keys), tmp_path / "run")
    last = run.history[-1]
    assert last["reference_words"] == sum(len(caption.split()) for _, caption in CLIPS.values())
    assert (last["fense"], last["own_bleu_1"]) == (0.25, 7) and last["bleu_1"] <= 1
    run.config.metrics.own = f"{__name__}:for_each_clip"
    with pytest.raises(jtrain.InputError, match="one number for the whole set"):
        run.evaluate()
    with pytest.raises(jtrain.InputError, match="cannot be imported"):
        recipe_for(file, metrics__own="absent:metric").training_data()

    stored = tmp_path / "run/config.json"
    stored.write_text(stored.read_text().replace(own[1], "os:execv"))
    with pytest.raises(jtrain.InputError, match="--trust-code"):
        jtrain.load(tmp_path / "run")
