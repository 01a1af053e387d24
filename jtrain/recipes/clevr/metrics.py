"""What the model's outputs say, and how often they are right."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.special

from jtrain.data.source import Example
from jtrain.recipes.clevr.model import Vocabularies
from jtrain.recipes.clevr.programs import RESERVED_TOKENS, question_type
from jtrain.recipes.clevr.questions import ABSENT, Questions
from jtrain.recipes.clevr.tokens import spell

Row = dict[str, Any]


def describe(output: Example, vocabularies: Vocabularies) -> Row:
    row: Row = {}
    if "scores" in output:
        chances = scipy.special.softmax(output["scores"])
        (answer,) = vocabularies.answers.spell([int(chances.argmax())], RESERVED_TOKENS)
        row |= {"answer": answer, "confidence": float(chances.max())}
    if "program" in output:
        row["program"] = " ".join(spell(output["program"], vocabularies.functions))
    return row | ({"truncated": bool(output["truncated"])} if "truncated" in output else {})


def judge(questions: Questions, index: int, output: Example, vocabularies: Vocabularies) -> Row:
    """Return a question's result beside the truth. `correct` is about the mask, the answer or else the program."""
    truth = {name: column.row(index) for name, column in questions.tokens.items()}
    row = {"input": int(questions.numbers[index]), "question": " ".join(truth.get("words", []))}
    row |= describe(output, vocabularies)
    if functions := truth.get("functions"):
        row |= (
            {"type": question_type(functions[0])}
            if questions.targets[index] == ABSENT and "union" not in output
            else {}
        )
        row["true_program"] = " ".join(functions)
    if "union" in output:
        intersection, union = int(output["intersection"]), int(output["union"])
        iou = intersection / max(union, 1)
        return row | {"intersection": intersection, "union": union, "iou": iou, "correct": iou > 0.5}
    if "answer" in row:
        return row | {"label": "".join(truth["answers"]), "correct": [row["answer"]] == truth["answers"]}
    return row | {"correct": _has_true_program(row)}


def score(questions: Questions, outputs: Mapping[int, Example], vocabularies: Vocabularies) -> dict[str, float]:
    marks = collections.defaultdict(list)
    for index, output in outputs.items():
        row = judge(questions, index, output, vocabularies)
        marks["accuracy"].append(row["correct"])
        if "type" in row:
            marks[f"accuracy:{row['type']}"].append(row["correct"])
        if {"truncated", "true_program"} <= row.keys() and row.keys() & {"answer", "iou"}:
            marks["program_accuracy"].append(_has_true_program(row))
        if "iou" in row:
            marks["mean_iou"].append(row["iou"])
    scores = {name: float(np.mean(marks[name])) for name in sorted(marks)}
    if "mean_iou" not in scores:
        return scores
    intersection, union = (sum(int(output[name]) for output in outputs.values()) for name in ("intersection", "union"))
    return {"iou": intersection / max(union, 1)} | scores


def _has_true_program(row: Row) -> bool:
    return row["program"] == row.get("true_program") and not row["truncated"]
