"""Programs run on scene descriptions, which is where true answers come from."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jtrain.recipes.clevr.programs import SCENE, Tree, split_token

Description = Mapping[str, Any]
"""A scene as CLEVR's JSON has it, with `objects` and `relationships`. `filter_visible` needs `visibility` too."""

_PLAIN: dict[str, Callable[..., Any]] = {
    "count": len,
    "exist": bool,
    "union": lambda first, second: sorted({*first, *second}),
    "intersect": lambda first, second: sorted({*first} & {*second}),
    "less_than": operator.lt,
    "greater_than": operator.gt,
}
# In CLEVR-Ref+'s own spelling.
_PLACES = "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "nineth"
ORDINALS = [f"the {word} one of the" for word in _PLACES]
ORDERS = {"from left": (0, 1), "from right": (0, -1), "from front": (2, 1)}
"""Which of `pixel_coords` each one sorts by, and which way."""


class IllPosedError(Exception):
    """The question speaks of one object where the scene has none or several."""


def execute(tree: Tree, scene: Description) -> Any:
    """Return a list of objects' indices, one index, an attribute's value, a number or a truth value."""
    objects, inputs = scene["objects"], [execute(branch, scene) for branch in tree.inputs]
    function, value = split_token(tree.token)
    verb, _, attribute = function.partition("_")
    if function == SCENE:
        return list(range(len(objects)))
    match verb:
        case "filter" if attribute == "ordinal":
            return _pick(inputs[0], objects, *value.split(","))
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
    return _PLAIN[function](*inputs)


def _pick(among: list[int], objects: Sequence[Mapping[str, Any]], ordinal: str, order: str) -> list[int]:
    place, (axis, sign) = ORDINALS.index(ordinal), ORDERS[order]
    if len(among) <= max(place, 1):
        raise IllPosedError
    return [sorted(among, key=lambda index: sign * objects[index]["pixel_coords"][axis])[place]]


def spell_answer(answer: Any) -> str:
    return ("yes" if answer else "no") if isinstance(answer, bool) else str(answer).strip()
