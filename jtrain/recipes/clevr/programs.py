"""Programs as CLEVR's nodes, as tokens in prefix order, and as trees."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

RESERVED_TOKENS = ("<NULL>", "<START>", "<END>", "<UNK>")
SCENE = "scene"
MOST_TOKENS = 200
"""In a program or a question. CLEVR's longest have 25 and 44."""

_BINARY = ("union", "intersect", "less_than", "greater_than")
_TOKEN = re.compile(r"[^\s(),\[]+(?:\[[^\]]*\])?")


class Tree(NamedTuple):
    token: str
    inputs: tuple["Tree", ...] = ()

    def prefix(self) -> list[str]:
        return [self.token, *(token for tree in self.inputs for token in tree.prefix())]


def arity(token: str) -> int:
    return 0 if token == SCENE else 2 if "equal" in token or token in _BINARY else 1


def split_token(token: str) -> tuple[str, str]:
    """Return the function and its value, such as `filter_color` and `red`."""
    function, _, value = token.partition("[")
    return function, value.removesuffix("]")


def read_program(text: str) -> list[str]:
    """Read tokens in prefix order. Parentheses and commas between them are allowed, and mean nothing."""
    return _TOKEN.findall(text)


def from_nodes(nodes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the tokens of the last node's tree. The release calls a node's name `function`, its generator `type`."""
    tokens: list[str] = []
    waiting = [len(nodes) - 1]
    while waiting:
        node = nodes[index := waiting.pop()]
        name, values = node.get("function") or node["type"], node.get("value_inputs") or node.get("side_inputs")
        name, values = name.strip(), [values] if isinstance(values, str) else values
        tokens.append(f"{name}[{','.join(str(value).strip() for value in values)}]" if values else name)
        inputs = [*map(float, node["inputs"])]  # Some tools write 1 as 1.0, or as "1".
        if len(inputs) != arity(name) or not all(0 <= earlier < index and earlier.is_integer() for earlier in inputs):
            raise ValueError(f"{name} needs {arity(name)} earlier nodes as its inputs, but has {node['inputs']}")
        if len(tokens) > MOST_TOKENS:
            raise ValueError(f"its program has more than {MOST_TOKENS} functions")
        waiting += map(int, reversed(inputs))
    return tokens


def parse(tokens: Sequence[str]) -> Tree:
    """Read any tokens as the engine does: a missing input is the scene, and what follows a whole tree is ignored."""

    def take(rest: Iterator[str]) -> Tree:
        token = next(rest, SCENE)
        return Tree(token, tuple(take(rest) for _ in range(arity(token))))

    return take(SCENE if token == "<NULL>" else token for token in tokens if token != "<START>")


def question_type(root: str) -> str:
    """Return the CLEVR paper's group for a program's outermost function."""
    if root in ("equal_integer", "less_than", "greater_than"):
        return "compare_number"
    groups = {"equal": "compare_attribute", "query": "query_attribute"}
    return root if root == "query_text" else groups.get(root.partition("_")[0], root)
