"""Real pretrained weights, against the features that timm and transformers computed with them."""

import numpy as np
import pytest
from PIL import Image

import jtrain
from jtrain.data.formats import hub
from tests.parity.pretrained_backbones.record import FILE, MODELS, SIZES, picture
from tests.recipes.classify.support import write_chexpert


@pytest.mark.slow
@pytest.mark.parametrize("key", MODELS)
def test_a_name_alone_gives_the_makers_features_at_any_size(key, tmp_path):
    try:
        hub.model_weights(MODELS[key])
    except jtrain.InputError as error:
        pytest.skip(str(error))
    keys = {"model.pretrained": MODELS[key], "data.train": write_chexpert(tmp_path), "data.blank": "negative"}
    keys |= {"steps": 0, "data.valid_share": 0, "optimizer.ema_decay": None, "model.fine_tune": "head"}
    jtrain.train(jtrain.get_config("classify_finetune", keys | {"optimizer.groups": []}), tmp_path / "run")
    for size in SIZES:
        run = jtrain.load(tmp_path / "run", overrides={"data.size": size, "predict.embeddings": True})
        (row,) = run.predict(Image.fromarray(picture(size)))
        np.testing.assert_allclose(row["embedding"], np.load(FILE)[f"{key}_{size}"], rtol=0, atol=1e-4)
