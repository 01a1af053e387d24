"""The own `train_loop` of clevr-iep and of IEP-Ref, with their own networks."""

import functools
import importlib
from unittest import mock

import numpy as np
import torch

from tests.loops import batches
from tests.loops.originals.checkouts import checkout

_SIZES = ["--rnn_wordvec_dim=8", "--rnn_hidden_dim=12", "--feature_dim=5,6,6", "--module_dim=8"]
_SIZES += ["--classifier_proj_dim=6", "--classifier_fc_dims=16", f"--num_iterations={batches.UPDATES}"]
# The papers' settings, which jtrain's configs follow. The generator's are the script's defaults.
_ENGINE = ["--model_type=EE", "--learning_rate=1e-4"]
_JOINT = ["--model_type=PG+EE", "--learning_rate=5e-5", "--reward_decay=0.99"]


def train(flags, run, masks=False):
    with checkout(*(("iep-ref", "6fb7d66") if masks else ("clevr-iep", "540b417"))):
        script = importlib.import_module("scripts.train_model")
        # Since PyTorch 0.4, a program is a plain tensor.
        importlib.import_module("iep.models.module_net").Variable = torch.Tensor
        given = batches.draw(batches.expressions if masks else batches.questions)
        arguments = script.parser.parse_args([*_SIZES, *flags, "--record_loss_every=1000", "--batch_size=2"])
        script.utils.load_vocab = lambda _: _vocabularies()
        generator, engine = script.get_program_generator(arguments)[0], script.get_execution_engine(arguments)[0]
        script.get_program_generator, script.get_execution_engine = lambda _: (generator, {}), lambda _: (engine, {})
        networks = {"PG": [generator], "EE": [engine], "PG+EE": [generator, engine]}[arguments.model_type]
        run.start({name: x for network in networks for name, x in network.state_dict().items()})
        _give_samples(generator, iter(torch.tensor(batch["sampled"]) for batch in given))
        loader = mock.MagicMock(**{"__iter__.return_value": [*map(_collate, given)]})
        with mock.patch.object(torch.optim.Adam, "zero_grad", _one_step_count):
            script.train_loop(arguments, *((loader, 0) if masks else (loader,)) * 2)


def _one_step_count(optimizer):
    """A deliberate difference: jtrain's Adam counts a module's steps from the start, and not from its first use.

    After that use the original updates it at every step too, since its PyTorch zeroes gradients and keeps them.
    """
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.zeros_like(weight)


def _give_samples(generator, samples):
    """Replace the two methods that need PyTorch 0.1's `reinforce`.

    A deliberate difference: the tokens after END earn no reward.
    """

    def sample(questions):
        tokens = next(samples)
        previous = torch.nn.functional.pad(tokens[:, :-1], (1, 0), value=batches.START)
        scores = generator.decoder(generator.encoder(questions), previous)[0].log_softmax(-1)
        generator.log_probability = (scores.gather(2, tokens[..., None])[..., 0] * (tokens != batches.PAD)).sum(1)
        return tokens

    generator.reinforce_sample = sample
    generator.reinforce_backward = lambda advantages: (-advantages @ generator.log_probability).backward()


def _vocabularies():
    own = {"question": batches.WORDS, "refexp": batches.WORDS, "program": batches.FUNCTIONS, "answer": batches.ANSWERS}
    lists = {name: ["<NULL>", "<START>", "<END>", "<UNK>", *tokens] for name, tokens in own.items()}
    ids = {f"{name}_token_to_idx": {token: index for index, token in enumerate(x)} for name, x in lists.items()}
    return ids | {f"{name}_idx_to_token": tokens for name, tokens in lists.items()}


def _collate(batch):
    target = batch["region"].astype(int) if "region" in batch else batch["answer"]
    question, features, target, program = map(
        torch.tensor, (batch["question"], np.moveaxis(batch["image"], -1, 1), target, batch["program"])
    )
    return question, None, features.contiguous(), target, program, *[None] * (1 + ("region" in batch))


LOOPS = {
    "clevr_generator": functools.partial(train, ["--model_type=PG"]),
    "clevr_engine": functools.partial(train, _ENGINE),
    "clevr_reinforce": functools.partial(train, _JOINT),
    "iep_ref_engine": functools.partial(train, _ENGINE, masks=True),
    "iep_ref_reinforce": functools.partial(train, _JOINT, masks=True),
}
