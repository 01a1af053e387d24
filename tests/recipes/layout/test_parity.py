"""The model and its losses, with the same weights, against numbers that Text2Scene computed."""

import json
import os
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import jtrain
from benchmarks.peers.layout_train import FactoredText2Scene, Text2Scene
from jtrain.contract.recipe import Step
from jtrain.contract.terms import MetricAccumulator
from jtrain.main import main
from jtrain.recipes.layout.models.decoding import Reader, decode
from jtrain.recipes.layout.models.model import start_row
from jtrain.recipes.layout.recipe import LayoutRecipe
from jtrain.storage.weights import as_variables
from tests.parity.weights import state_dict
from tests.recipes.layout.support import write_bert_description
from tests.support import flags

pytestmark = pytest.mark.parity

CASES = Path(os.environ.get("JTRAIN_PARITY") or Path(__file__).parents[2] / "parity")


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def read_case(name):
    folder = CASES / name
    manifest = json.loads((folder / "manifest.json").read_text())["config"]
    tensors = {name: torch.as_tensor(tensor) for name, tensor in state_dict(folder).items()}
    return types.SimpleNamespace(manifest=manifest, tensors=tensors, **np.load(folder / "case.npz"))


@pytest.fixture(scope="module", params=["layout_model", pytest.param("layout_model/bert", marks=pytest.mark.slow)])
def case(request, tmp_path_factory):
    case, folder = read_case(request.param), tmp_path_factory.mktemp("case")
    manifest, tokens = case.manifest, case.word_inds
    keys = {
        "model.canvas": manifest["input_size"][0],
        "model.grid": manifest["grid_size"][0],
        "model.decoder_hidden": manifest["n_tgt_hidden"] * (1 + manifest["bidirectional"]),
        "model.embedding": manifest["n_embed"],
        "model.encoder_hidden": manifest["n_src_hidden"],
        "loss.attention_weight": manifest["attn_loss_weight"],
        "loss.end_weight": manifest["eos_loss_weight"],
    }
    if manifest["text_encoder"] == "bert":
        pytest.importorskip("tokenizers", "1.0")  # An offline machine's own may be older than jtrain asks for.
        keys["model.bert"] = write_bert_description(folder / "bert", manifest["bert"])
    else:
        words = ["<pad>", "<sos>", "<eos>", *(f"w{index}" for index in range(3, manifest["input_vocab_size"]))]
        (folder / "words.json").write_text(json.dumps({"index2word": words}))
        keys["data.vocabulary"] = folder / "words.json"
    torch.save(case.tensors, folder / "ckpt.pkl")
    arguments = ["import", "--config=layout_text2scene", f"{folder}/ckpt.pkl", f"--workdir={folder}/run"]
    assert main([*arguments, *flags(keys)]) == 0
    run = jtrain.load(folder / "run")
    case.config = jtrain.get_config("layout_text2scene", keys)
    case.recipe, case.variables = LayoutRecipe(case.config), as_variables(run.weights())
    if manifest["text_encoder"] == "gru":
        encoded = [case.recipe.tokenizer(" ".join(words[index] for index in row if index > 2)).ids for row in tokens]
        tokens = np.array([np.pad(ids, (0, tokens.shape[1] - len(ids))) for ids in encoded])
    case.batch = {"tokens": tokens, "length": case.word_lens, "rows": case.out_inds, "mask": np.ones(len(tokens), bool)}
    case.batch["boxes"] = np.zeros(case.out_inds.shape, np.float32)
    case.real = case.out_msks[..., 0] > 0
    return case


def test_the_originals_weights_start_only_a_model_that_they_fill(case):
    recipe = LayoutRecipe(jtrain.get_config(case.config, {"init_from": "ckpt.pkl"}))
    tensors = {name: x.numpy() for name, x in case.tensors.items()}
    assert "params/what/output/bias" in recipe.import_weights(tensors)
    del tensors["what_decoder.decoder.2.bias"]
    with pytest.raises(jtrain.InputError, match="what/output/bias is missing"):
        recipe.import_weights(tensors)


def test_teacher_forced_outputs(case):
    model, batch, real = case.recipe.model, case.batch, case.real

    @jax.jit
    def run(variables):
        text = model.apply(variables, batch["tokens"], batch["length"], method="encode")
        return text, *model.apply(variables, batch["tokens"], batch["length"], jnp.asarray(batch["rows"]))

    text, what, where = run(case.variables)
    assert_near(text.keys, np.concatenate([case.text_features, case.text_embeddings], -1))
    assert_near(text.summary, np.concatenate(case.text_state, -1))
    assert_near(np.moveaxis(what.states, -1, 2)[:, :, :4][real], case.rnn_state_head[real])
    assert_near(jax.nn.softmax(what.logits)[real], case.obj_probs[real])
    assert_near(jax.nn.softmax(where.cell_logits)[real], case.coord_probs[real])
    sizes = np.concatenate([jax.nn.softmax(half) for half in np.split(where.cell_outputs, 2, -1)], -1)
    assert_near(sizes.swapaxes(2, 3)[real], case.attri_probs[real])
    assert_near(np.exp(what.log_attention)[real], case.what_attention[real])
    assert_near(np.exp(where.log_attention)[real], case.where_attention[real])


def test_new_pixels_add_up_to_the_canvases(case):
    previous = jnp.concatenate([start_row(len(case.out_inds)), case.out_inds[:, :-1]], 1)
    pixels = case.recipe.model.grid.new_pixels(previous, previous[:, :-1])
    kinds = np.eye(case.canvas.shape[2])[previous[..., 0]]
    canvases = np.einsum("btyx,btc->btcyx", pixels, kinds).cumsum(1)
    np.testing.assert_array_equal(canvases[case.real], case.canvas[case.real])


def test_losses_accuracies_and_gradients(case):
    def loss(params):
        terms, _ = case.recipe.loss(
            {"params": params}, jax.tree.map(jnp.asarray, case.batch), Step(False, jax.random.key(0))
        )
        return sum(term.weight * term.total / term.count for term in terms.values()), terms

    gradients, terms = jax.jit(jax.grad(loss, has_aux=True))(case.variables["params"])
    accumulator = MetricAccumulator()
    accumulator.add(terms)
    means = accumulator.means()
    assert_near(means["loss"], case.loss)
    assert_near(means["prediction_loss"], case.pred_loss)
    assert_near(means["attention_loss"] * case.manifest["attn_loss_weight"], case.attn_loss)
    assert_near(means["end_loss"] * case.manifest["eos_loss_weight"], case.eos_loss)
    np.testing.assert_allclose([means[f"{x}_accuracy"] for x in ("class", "cell", "scale", "ratio")], case.accuracy)
    norm = jax.jit(optax.tree.norm)
    assert_near(norm(gradients), case.grad_norm)
    parts = gradients["text"], gradients["canvas"], (gradients["rnn"], gradients["what"]), gradients["where"]
    np.testing.assert_allclose([*map(norm, parts)], case.grad_norm_parts, rtol=1e-4)


def test_greedy_decoding(case):
    @jax.jit
    def run(variables):
        text = case.recipe.model.apply(variables, case.batch["tokens"], case.batch["length"], method="encode")
        return decode([Reader(case.recipe.model, variables, text)], case.greedy_inds.shape[1])

    decoded = run(case.variables)
    np.testing.assert_array_equal(decoded.rows, case.greedy_inds)
    assert_near(decoded.class_probabilities, case.greedy_obj_probs)


@pytest.mark.parametrize("network", [Text2Scene, FactoredText2Scene])
def test_the_benchmarks_peer_is_the_same_model(network):
    case = read_case("layout_model/bert")
    manifest = case.manifest
    peer = network(manifest["bert"], manifest["output_cls_size"], manifest["n_tgt_hidden"], manifest["grid_size"][0])
    peer.load_state_dict(case.tensors)
    tokens, rows = torch.tensor(case.word_inds).long(), torch.tensor(case.out_inds).long()
    canvases = torch.tensor(case.canvas).float()
    if network is FactoredText2Scene:
        canvases = canvases.sum(2).diff(dim=1, prepend=torch.zeros_like(canvases[:, :1, 0]))
    loss = peer.eval()(tokens, canvases, rows)
    loss.backward()
    assert_near(loss.item(), case.pred_loss)
    # The attention losses, which the benchmark leaves off, do not reach the where-decoder.
    gradients = [weight.grad for weight in peer.where_decoder.parameters()]
    assert_near(torch.nn.utils.get_total_norm(gradients).item(), case.grad_norm_parts[3])
