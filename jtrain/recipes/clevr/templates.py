"""Questions about a scene, each with its program, in CLEVR's words."""

import collections
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from jtrain.recipes.clevr.programs import SCENE, Tree
from jtrain.recipes.clevr.scenes import ATTRIBUTES
from jtrain.recipes.clevr.symbolic import Description, IllPosedError, execute, spell_answer

_SYNONYMS = {
    "small": ("small", "tiny"),
    "large": ("large", "big"),
    "rubber": ("rubber", "matte"),
    "metal": ("metal", "metallic", "shiny"),
    "cube": ("cube", "block"),
    "sphere": ("sphere", "ball"),
    "thing": ("thing", "object"),
    "left": ("left of", "to the left of"),
    "right": ("right of", "on the right side of"),
    "front": ("in front of",),
}
_COMPARISONS = {
    "greater_than": "Are there more {} than {}?",
    "less_than": "Are there fewer {} than {}?",
    "equal_integer": "Are there the same number of {} and {}?",
}
EVERYTHING = Tree(SCENE)
_TRIES = 12

Values = Mapping[str, str]


class Phrase(NamedTuple):
    text: str
    tree: Tree


class Asked(NamedTuple):
    text: str
    tree: Tree
    answer: str
    family: int


class Asker:
    """A family is a method and its argument. It may raise `IllPosedError`, or return a question that does when run."""

    families: tuple[tuple[str, str], ...] = (
        *((way, root) for way in ("plain", "related", "matching") for root in ("count", "exist", "query")),
        *(("both", "count"), ("both", "query"), ("either", "count"), ("numbers", "compare"), ("attributes", "compare")),
    )

    def __init__(self, scene: Description, rng: random.Random) -> None:
        self._scene, self._rng, self._objects = scene, rng, scene["objects"]

    def plain(self, root: str) -> Phrase:
        return self._ask(root, Phrase("", EVERYTHING))

    def related(self, root: str) -> Phrase:
        return self._ask(root, self._beside())

    def matching(self, root: str) -> Phrase:
        attribute = self._rng.choice(list(ATTRIBUTES))
        anchor = self._single(EVERYTHING, attribute)
        text = f"the same {attribute} as the {anchor.text}"
        return self._ask(root, Phrase(text, Tree(f"same_{attribute}", (anchor.tree,))), attribute)

    def both(self, root: str) -> Phrase:
        first, second = self._beside(), self._beside()
        if first.tree.inputs == second.tree.inputs:
            raise IllPosedError
        return self._ask(
            root, Phrase(f"both {first.text} and {second.text}", Tree("intersect", (first.tree, second.tree)))
        )

    def either(self, root: str) -> Phrase:
        first, second = self._two(lambda: self._several(EVERYTHING, 1))
        text = f"How many {self._say('thing')}s are either {first.text} or {second.text}?"
        return Phrase(text, Tree(root, (Tree("union", (first.tree, second.tree)),)))

    def numbers(self, _: str) -> Phrase:
        root, (first, second) = self._rng.choice(list(_COMPARISONS)), self._two(lambda: self._several(EVERYTHING, 1))
        counts = Tree("count", (first.tree,)), Tree("count", (second.tree,))
        return Phrase(_COMPARISONS[root].format(first.text, second.text), Tree(root, counts))

    def attributes(self, _: str) -> Phrase:
        attribute = self._rng.choice(list(ATTRIBUTES))
        first, second = self._two(lambda: self._single(EVERYTHING, attribute))
        values = Tree(f"query_{attribute}", (first.tree,)), Tree(f"query_{attribute}", (second.tree,))
        wording = self._rng.choice(("Does the {} have the same {} as the {}?", "Is the {} the same {} as the {}?"))
        return Phrase(wording.format(first.text, attribute, second.text), Tree(f"equal_{attribute}", values))

    def _ask(self, root: str, among: Phrase, *unsaid: str) -> Phrase:
        """Count, find or query among some objects. `unsaid` are attributes that would give the answer away."""
        clause = among.text and f" that are {among.text}"
        if root == "query":
            attribute = self._rng.choice([name for name in ATTRIBUTES if name not in unsaid])
            one = self._single(among.tree, attribute, *unsaid)
            wording = self._rng.choice(("What {} is the {}{}?", "What is the {} of the {}{}?"))
            text = wording.format(attribute, one.text, among.text and f" that is {among.text}")
            return Phrase(text, Tree(f"query_{attribute}", (one.tree,)))
        some = self._several(among.tree, 0 if among.text else 1, *unsaid)
        wordings = f"How many {some.text} are {among.text or 'there'}?", f"What is the number of {some.text}{clause}?"
        text = self._rng.choice(wordings) if root == "count" else f"Are there any {some.text}{clause}?"
        return Phrase(text, Tree(root, (some.tree,)))

    def _beside(self, anchor: Phrase | None = None) -> Phrase:
        anchor, relation = anchor or self._single(EVERYTHING), self._rng.choice(list(self._scene["relationships"]))
        return Phrase(f"{self._say(relation)} the {anchor.text}", Tree(f"relate[{relation}]", (anchor.tree,)))

    def _single(self, among: Tree, *unsaid: str) -> Phrase:
        """Pick one of some objects, and name attributes of it until no other fits."""
        if not (rivals := [self._objects[index] for index in execute(among, self._scene)]):
            raise IllPosedError
        chosen, values = self._rng.choice(rivals), {}
        for name in self._shuffled(unsaid)[:3]:
            if len(rivals) > 1 or self._rng.random() < 0.2:
                values[name] = chosen[name]
                rivals = [other for other in rivals if other[name] == chosen[name]]
        named = self._name(values, among, "")
        return Phrase(named.text, Tree("unique", (named.tree,)))

    def _several(self, among: Tree, fewest: int, *unsaid: str) -> Phrase:
        names = self._shuffled(unsaid)[: self._rng.randint(fewest, 2)]
        return self._name({name: self._rng.choice(ATTRIBUTES[name]) for name in names}, among, "s")

    def _two(self, pick: Callable[[], Phrase]) -> tuple[Phrase, Phrase]:
        first, second = pick(), pick()
        is_one_object = (
            first.tree.token == "unique" and len({execute(x.tree, self._scene) for x in (first, second)}) < 2
        )
        if is_one_object or first.tree == second.tree:
            raise IllPosedError
        return first, second

    def _name(self, values: Values, tree: Tree, ending: str) -> Phrase:
        said = [name for name in ATTRIBUTES if name in values]
        for name in said:
            tree = Tree(f"filter_{name}[{values[name]}]", (tree,))
        words = [values[name] for name in said] + ["thing"] * ("shape" not in values)
        return Phrase(" ".join(map(self._say, words)) + ending, tree)

    def _shuffled(self, unsaid: tuple[str, ...]) -> list[str]:
        names = [name for name in ATTRIBUTES if name not in unsaid]
        self._rng.shuffle(names)
        return names

    def _say(self, word: str) -> str:
        return self._rng.choice(_SYNONYMS.get(word, (word,)))


def ask_about(
    scenes: Iterable[Description], each: int, rng: random.Random, kind: type[Asker] = Asker
) -> Iterator[list[Asked]]:
    """Yield `each` questions for each scene. No answer gets far ahead of its rivals, so that guessing does not pay."""
    given: dict[tuple[int, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def try_family(asker: Asker, scene: Description, family: int) -> Asked | None:
        way, root = kind.families[family]
        for _ in range(_TRIES):
            try:
                text, tree = getattr(asker, way)(root)
                answer = spell_answer(execute(tree, scene))
            except IllPosedError:
                continue
            counts = given[family, tree.token]
            if counts[answer] <= (0.34 if root == "count" else 0.5) * counts.total() + 3:
                counts[answer] += 1
                return Asked(text, tree, answer, family)
        return None

    for scene in scenes:
        asker, found = kind(scene, rng), list[Asked]()
        # A scene of identical objects allows few questions, which must not hold up the rest.
        for _ in range(20 * each):
            if len(found) < each and (asked := try_family(asker, scene, rng.randrange(len(kind.families)))):
                found.append(asked)
        yield found
