"""Scores, and the result of each question."""

import collections

import numpy as np
import scipy.special

from jtrain.contract.recipe import Outputs, Row
from jtrain.data.source import Example
from jtrain.recipes.clevr.data.dataset import ABSENT
from jtrain.recipes.clevr.data.source import QuestionSource
from jtrain.recipes.clevr.data.tokens import Vocabularies, decode_ids
from jtrain.recipes.clevr.programs import RESERVED_TOKENS, question_type


def decode_output(output: Example, vocabularies: Vocabularies) -> Row:
    """Turn one example's outputs into its answer and its program, as far as the model gives them."""
    row: Row = {}
    if "scores" in output:
        probabilities = scipy.special.softmax(output["scores"])
        (row["answer"],) = vocabularies.answers.to_tokens([int(probabilities.argmax())], RESERVED_TOKENS)
        row["confidence"] = float(probabilities.max())
    if "program" in output:
        row["program"] = " ".join(decode_ids(output["program"], vocabularies.functions))
    if "truncated" in output:
        row["truncated"] = bool(output["truncated"])
    return row


def result_row(source: QuestionSource, index: int, output: Example) -> Row:
    """Return a question's result beside the truth. `correct` is about the mask, the answer or else the program."""
    number = int(source.rows[index])
    truth = {name: column.row(number) for name, column in source.dataset.tokens.items()}
    row = {"input": number, "question": " ".join(truth["words"])}
    row |= decode_output(output, source.vocabularies)
    if functions := truth.get("functions"):
        if source.dataset.targets[number] == ABSENT and "union" not in output:
            row["type"] = question_type(functions[0])
        row["true_program"] = " ".join(functions)
    if "union" in output:
        intersection, union = int(output["intersection"]), int(output["union"])
        iou = intersection / max(union, 1)
        return row | {"intersection": intersection, "union": union, "iou": iou, "correct": iou > 0.5}
    if "answer" in row:
        return row | {"label": "".join(truth["answers"]), "correct": [row["answer"]] == truth["answers"]}
    return row | {"correct": _has_true_program(row)}


def score(source: QuestionSource, outputs: Outputs) -> dict[str, float]:
    """Return the accuracy, in all and by question type. For masks, add the overall and the mean IoU."""
    values, intersection, union = collections.defaultdict(list), 0, 0
    for index, output in outputs.items():
        row = result_row(source, index, output)
        values["accuracy"].append(row["correct"])
        if "type" in row:
            values[f"accuracy:{row['type']}"].append(row["correct"])
        if {"truncated", "true_program"} <= row.keys() and row.keys() & {"answer", "iou"}:
            values["program_accuracy"].append(_has_true_program(row))
        if "iou" in row:
            values["mean_iou"].append(row["iou"])
            intersection, union = intersection + row["intersection"], union + row["union"]
    scores = {name: float(np.mean(values[name])) for name in sorted(values)}
    return {"iou": intersection / max(union, 1)} | scores if "mean_iou" in scores else scores


def _has_true_program(row: Row) -> bool:
    return row["program"] == row.get("true_program") and not row["truncated"]
