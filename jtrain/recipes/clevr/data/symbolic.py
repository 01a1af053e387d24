"""The symbolic executor, which runs programs on scene graphs to find the true answers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jtrain.recipes.clevr.programs import SCENE, Tree, split_token

SceneGraph = Mapping[str, Any]
"""A scene as CLEVR's JSON has it, with `objects` and `relationships`. `filter_visible` needs `visibility` too."""

_SIMPLE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "count": len,
    "exist": bool,
    "union": lambda first, second: sorted({*first, *second}),
    "intersect": lambda first, second: sorted({*first} & {*second}),
    "less_than": operator.lt,
    "greater_than": operator.gt,
}
# In CLEVR-Ref+'s own spelling.
_ORDINAL_WORDS = "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "nineth"
ORDINALS = [f"the {word} one of the" for word in _ORDINAL_WORDS]
ORDERS = {"from left": (0, 1), "from right": (0, -1), "from front": (2, 1)}
"""Which of `pixel_coords` each one sorts by, and which way."""


class IllPosedError(Exception):
    """The question refers to one object where the scene has none or several."""


def execute(tree: Tree, scene: SceneGraph) -> Any:
    """Run a program. It gives a list of object indices, one index, an attribute, a number or a truth value."""
    objects, inputs = scene["objects"], [execute(branch, scene) for branch in tree.inputs]
    function, value = split_token(tree.token)
    verb, _, attribute = function.partition("_")
    if function == SCENE:
        return list(range(len(objects)))
    match verb:
        case "filter" if attribute == "ordinal":
            return _pick_ordinal(inputs[0], objects, *value.split(","))
        case "filter" if attribute == "visible":
            if not (scene["visibility"] and inputs[0]):
                raise IllPosedError
            return [index for index in inputs[0] if scene["visibility"][index] == value]
        case "filter":
            return [index for index in inputs[0] if objects[index][attribute] == value]
        case "unique":
            if len(inputs[0]) != 1:
                raise IllPosedError
            return inputs[0][0]
        case "relate":
            return scene["relationships"][value][inputs[0]]
        case "same":
            wanted = objects[inputs[0]][attribute]
            return [index for index, other in enumerate(objects) if other[attribute] == wanted and index != inputs[0]]
        case "query":
            return objects[inputs[0]][attribute]
        case "equal":
            return inputs[0] == inputs[1]
    return _SIMPLE_FUNCTIONS[function](*inputs)


def _pick_ordinal(among: list[int], objects: Sequence[Mapping[str, Any]], ordinal: str, order: str) -> list[int]:
    place, (axis, sign) = ORDINALS.index(ordinal), ORDERS[order]
    if len(among) <= max(place, 1):
        raise IllPosedError
    return [sorted(among, key=lambda index: sign * objects[index]["pixel_coords"][axis])[place]]


def format_answer(answer: Any) -> str:
    """Write an answer as CLEVR's files do."""
    return ("yes" if answer else "no") if isinstance(answer, bool) else str(answer).strip()
