"""Programs as CLEVR's nodes, as tokens in prefix order, and as trees."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

RESERVED_TOKENS = ("<NULL>", "<START>", "<END>", "<UNK>")
SCENE = "scene"
MAX_TOKENS = 200
"""The limit for a program or a question. CLEVR's longest have 25 and 44."""

_BINARY = ("union", "intersect", "less_than", "greater_than")
_TOKEN = re.compile(r"[^\s(),\[]+(?:\[[^\]]*\])?")


class Tree(NamedTuple):
    """A function, with the trees that give its inputs."""

    token: str
    inputs: tuple["Tree", ...] = ()

    def prefix(self) -> list[str]:
        """Return the tokens in prefix order."""
        return [self.token, *(token for tree in self.inputs for token in tree.prefix())]

    def subtrees(self) -> list["Tree"]:
        """Return the tree of each function, innermost first."""
        return [*(subtree for tree in self.inputs for subtree in tree.subtrees()), self]


def arity(token: str) -> int:
    """Return how many inputs a function takes, which its name decides."""
    return 0 if token == SCENE else 2 if "equal" in token or token in _BINARY else 1


def split_token(token: str) -> tuple[str, str]:
    """Return the function and its value, such as `filter_color` and `red`."""
    function, _, value = token.partition("[")
    return function, value.removesuffix("]")


def split_program(text: str) -> list[str]:
    """Split a typed program into tokens. Parentheses and commas between them are allowed, and ignored."""
    return _TOKEN.findall(text)


def from_nodes(nodes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the tokens of the last node's tree.

    CLEVR's release calls a node's name `function`, and its question generator calls it `type`.
    """
    tokens: list[str] = []
    stack = [len(nodes) - 1]
    while stack:
        node = nodes[index := stack.pop()]
        name, values = node.get("function") or node["type"], node.get("value_inputs") or node.get("side_inputs")
        name, values = name.strip(), [values] if isinstance(values, str) else values
        tokens.append(f"{name}[{','.join(str(value).strip() for value in values)}]" if values else name)
        inputs = [*map(float, node["inputs"])]  # Some tools write 1 as 1.0, or as "1".
        if len(inputs) != arity(name) or not all(0 <= earlier < index and earlier.is_integer() for earlier in inputs):
            raise ValueError(f"{name} needs {arity(name)} earlier nodes as its inputs, but has {node['inputs']}")
        if len(tokens) > MAX_TOKENS:
            raise ValueError(f"its program has more than {MAX_TOKENS} functions")
        stack += map(int, reversed(inputs))
    return tokens


def parse(tokens: Sequence[str]) -> Tree:
    """Parse any tokens as the engine does: a missing input is the scene, and tokens after a full tree are ignored."""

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
