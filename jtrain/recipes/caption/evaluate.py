"""The metrics of a split, and each clip's result. `metrics.py` defines the metrics themselves."""

import logging
import statistics
from collections.abc import Iterator, Sequence

from jtrain.contract.recipe import Outputs, Row
from jtrain.recipes.caption import metrics, own_metrics, spice
from jtrain.recipes.caption.data.captions import Words, detokenize
from jtrain.recipes.caption.data.source import ClipSource
from jtrain.recipes.caption.predict import describe, output_words

logger = logging.getLogger(__name__)


def score(source: ClipSource, outputs: Outputs) -> dict[str, float]:
    """Score the generated captions against all references of their clips."""
    candidates = [output_words(output, source.vocabulary) for output in outputs.values()]
    references = [source.captions[index] for index in outputs]
    if len(outputs) == 1:
        logger.warning("cider is undefined on one clip, where every phrase has weight 0. Use bleu_4 or more clips.")
    scores = metrics.score_captions(candidates, references)
    if source.settings.metrics.spice:
        each = spice.score_spice(*_as_text(candidates, references))
        scores["spice"] = statistics.fmean(each)
        scores["spider"] = (scores["cider"] + scores["spice"]) / 2
    for path in source.settings.metrics.functions:
        own = own_metrics.score(path, *_as_text(candidates, references))
        # aac-metrics has its own BLEU, which must not take the place of the one that ranks checkpoints.
        scores |= {f"own_{name}" if name in {*scores, "loss", "count"} else name: x for name, x in own.items()}
    return scores


def results(source: ClipSource, outputs: Outputs) -> Iterator[Row]:
    """Yield each clip's references, its generated caption and its CIDEr, which is None if it is the only clip."""
    cider, language = metrics.Cider([source.captions[index] for index in outputs]), source.settings.data.language
    for index, output in outputs.items():
        clip = source.dataset.clips[source.rows[index]]
        yield {
            "input": clip.name,
            "labels": [detokenize(words, language) for words in clip.captions],
            **describe(output, source.vocabulary, language),
            "cider": cider.score(output_words(output, source.vocabulary), clip.captions) if len(outputs) > 1 else None,
        }


def _as_text(candidates: list[list[str]], references: Sequence[Sequence[Words]]) -> tuple[list[str], list[list[str]]]:
    return [*map(" ".join, candidates)], [[*map(" ".join, texts)] for texts in references]
