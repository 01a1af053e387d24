"""Generates questions and referring expressions about a scene, each with its program, in CLEVR's words."""

import collections
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from jtrain.recipes.clevr.data.letters import ALPHABET
from jtrain.recipes.clevr.data.symbolic import ORDERS, ORDINALS, IllPosedError, SceneGraph, execute, format_answer
from jtrain.recipes.clevr.data.synthetic.scenes import ATTRIBUTES
from jtrain.recipes.clevr.programs import SCENE, Tree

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
_EXPRESSIONS = "plain", "related", "matching", "both", "either", "ordinal", "ordinal_beside", "visible"
_MAX_ATTEMPTS = 12


class Phrase(NamedTuple):
    """Part of a question, with the program that computes it."""

    text: str
    tree: Tree

    def clause(self, verb: str) -> str:
        """Return the text as a relative clause, such as " that are left of the cube"."""
        return self.text and f" that {verb} {self.text}"


EVERYTHING = Phrase("", Tree(SCENE))


def call(text: str, function: str, *inputs: Phrase) -> Phrase:
    """Return the phrase whose program applies `function` to the programs of `inputs`."""
    return Phrase(text, Tree(function, tuple(phrase.tree for phrase in inputs)))


class GeneratedQuestion(NamedTuple):
    """A question with its program, its answer and the index of its family."""

    text: str
    tree: Tree
    answer: str
    family: int


class QuestionTemplates:
    """Random questions about one scene.

    Each of `families` is the name of a method and its argument. The method may raise `IllPosedError`, or return a
    question that raises it when it is executed.
    """

    families: tuple[tuple[str, str], ...] = (
        *((method, root) for method in ("plain", "related", "matching") for root in ("count", "exist", "query")),
        *(("both", "count"), ("both", "query"), ("either", "count"), ("numbers", "compare"), ("attributes", "compare")),
    )

    def __init__(self, scene: SceneGraph, rng: random.Random) -> None:
        self._scene, self._rng, self._choose = scene, rng, rng.choice

    def plain(self, root: str) -> Phrase:
        return self._ask(root, EVERYTHING)

    def related(self, root: str) -> Phrase:
        return self._ask(root, self._beside())

    def matching(self, root: str) -> Phrase:
        attribute = self._attribute()
        anchor = self._single(EVERYTHING, attribute)
        among = call(f"the same {attribute} as the {anchor.text}", f"same_{attribute}", anchor)
        return self._ask(root, among, attribute)

    def both(self, root: str) -> Phrase:
        first, second = self._beside(), self._beside()
        if first.tree.inputs == second.tree.inputs:
            raise IllPosedError
        return self._ask(root, call(f"both {first.text} and {second.text}", "intersect", first, second))

    def either(self, root: str) -> Phrase:
        first, second = self._distinct_pair(self._several)
        text = f"How many {self._synonym('thing')}s are either {first.text} or {second.text}?"
        return call(text, root, call("", "union", first, second))

    def numbers(self, _: str) -> Phrase:
        root = self._choose([*_COMPARISONS])
        first, second = self._distinct_pair(self._several)
        text = _COMPARISONS[root].format(first.text, second.text)
        return call(text, root, call("", "count", first), call("", "count", second))

    def attributes(self, _: str) -> Phrase:
        attribute = self._attribute()
        first, second = self._distinct_pair(self._single, attribute)
        wording = self._choose(("Does the {} have the same {} as the {}?", "Is the {} the same {} as the {}?"))
        values = (call("", f"query_{attribute}", one) for one in (first, second))
        return call(wording.format(first.text, attribute, second.text), f"equal_{attribute}", *values)

    def _ask(self, root: str, among: Phrase, *excluded: str) -> Phrase:
        """Count, find or query among some objects. `excluded` are attributes that would give the answer away."""
        if root == "query":
            attribute = self._attribute(*excluded)
            one = self._single(among, attribute, *excluded)
            wording = self._choose(("What {} is the {}{}?", "What is the {} of the {}{}?"))
            return call(wording.format(attribute, one.text, among.clause("is")), f"query_{attribute}", one)
        some, clause = self._several(among, *excluded), among.clause("are")
        wordings = f"How many {some.text} are {among.text or 'there'}?", f"What is the number of {some.text}{clause}?"
        return call(self._choose(wordings) if root == "count" else f"Are there any {some.text}{clause}?", root, some)

    def _beside(self, anchor: Phrase | None = None) -> Phrase:
        anchor, relation = anchor or self._single(EVERYTHING), self._choose([*self._scene["relationships"]])
        return call(f"{self._synonym(relation)} the {anchor.text}", f"relate[{relation}]", anchor)

    def _objects(self, among: Phrase) -> list[Mapping[str, str]]:
        """Return the objects that a phrase refers to, of which there must be at least one."""
        if not (indices := execute(among.tree, self._scene)):
            raise IllPosedError
        return [self._scene["objects"][index] for index in indices]

    def _single(self, among: Phrase, *excluded: str) -> Phrase:
        """Pick one object from `among`, and name its attributes until no other object matches them."""
        candidates = self._objects(among)
        chosen, values = self._choose(candidates), {}
        for name in self._shuffled(excluded)[:3]:
            if len(candidates) > 1 or self._rng.random() < 0.2:
                values[name] = chosen[name]
                candidates = [other for other in candidates if other[name] == chosen[name]]
        named = self._noun_phrase(values, among, "")
        return call(named.text, "unique", named)

    def _several(self, among: Phrase, *excluded: str) -> Phrase:
        """Name up to two random attributes, which no object need have."""
        names = self._shuffled(excluded)[: self._rng.randint(0 if among.text else 1, 2)]
        return self._noun_phrase({name: self._choose(ATTRIBUTES[name]) for name in names}, among, "s")

    def _distinct_pair(self, pick: Callable[..., Phrase], *excluded: str) -> tuple[Phrase, Phrase]:
        first, second = pick(EVERYTHING, *excluded), pick(EVERYTHING, *excluded)
        is_single = first.tree.token == "unique"
        if first.tree == second.tree or (
            is_single and len({execute(x.tree, self._scene) for x in (first, second)}) < 2
        ):
            raise IllPosedError
        return first, second

    def _noun_phrase(self, values: Mapping[str, str], among: Phrase, ending: str) -> Phrase:
        words = []
        for name in ATTRIBUTES:
            if name in values:
                among = call("", f"filter_{name}[{values[name]}]", among)
                words.append(values[name])
        if "shape" not in values:
            words.append("thing")
        return Phrase(" ".join(map(self._synonym, words)) + ending, among.tree)

    def _attribute(self, *excluded: str) -> str:
        return self._choose([name for name in ATTRIBUTES if name not in excluded])

    def _shuffled(self, excluded: tuple[str, ...]) -> list[str]:
        names = [name for name in ATTRIBUTES if name not in excluded]
        self._rng.shuffle(names)
        return names

    def _synonym(self, word: str) -> str:
        return self._choose(_SYNONYMS.get(word, (word,)))


class ExpressionTemplates(QuestionTemplates):
    """Referring expressions in CLEVR-Ref+'s families. Each refers to at least one object."""

    families = tuple((method, "") for method in _EXPRESSIONS)

    def either(self, _: str) -> Phrase:
        first, second = self._distinct_pair(self._some)
        return call(f"Any things that are either {first.text} or {second.text}", "union", first, second)

    def ordinal(self, _: str, among: Phrase = EVERYTHING) -> Phrase:
        some = self._some(among, min_attributes=0)
        place, order = self._choose(ORDINALS[: len(self._objects(some))]), self._choose([*ORDERS])
        text = f"{place.capitalize()} {some.text} {order}{among.clause('are')}"
        return call(text, f"filter_ordinal[{place},{order}]", some)

    def ordinal_beside(self, root: str) -> Phrase:
        return self.ordinal(root, self._beside())

    def visible(self, _: str) -> Phrase:
        state = self._choose(("fully visible", "partially visible"))
        some = self._some(call(state, f"filter_visible[{state}]", EVERYTHING))
        return Phrase(f"The {state} {some.text}", some.tree)

    def _ask(self, root: str, among: Phrase, *excluded: str) -> Phrase:
        some = self._some(among, *excluded)
        return Phrase(f"The {some.text}{among.clause('are')}", some.tree)

    def _some(self, among: Phrase, *excluded: str, min_attributes: int = 1) -> Phrase:
        """Pick one object from `among`, and name a few of its attributes. Other objects may match them too."""
        chosen = self._choose(self._objects(among))
        names = self._shuffled(excluded)[: self._rng.randint(0 if among.text else min_attributes, min_attributes + 1)]
        return self._noun_phrase({name: chosen[name] for name in names}, among, "s")


class LetterTemplates(QuestionTemplates):
    """Questions that cannot be answered without the letters."""

    families = (
        *((method, "read") for method in ("plain", "related", "beside_letter")),
        *(("beside_letter", "count"), ("beside_letter", "query"), ("about_letter", "query"), ("present", "exist")),
    )

    def beside_letter(self, root: str) -> Phrase:
        return self._ask(root, self._beside(self._object_by_letter()))

    def about_letter(self, _: str) -> Phrase:
        attribute, one = self._attribute(), self._object_by_letter()
        return call(f"What {attribute} is the {one.text}?", f"query_{attribute}", one)

    def present(self, root: str) -> Phrase:
        letter = self._choose(self._choose((ALPHABET, [thing["text"] for thing in self._scene["objects"]])))
        return call(f"Is the letter {letter} on anything?", root, call("", f"filter_text[{letter}]", EVERYTHING))

    def _ask(self, root: str, among: Phrase, *excluded: str) -> Phrase:
        if root != "read":
            return super()._ask(root, among, *excluded)
        one = self._single(among)
        return call(f"What letter is on the {one.text}{among.clause('is')}?", "query_text", one)

    def _object_by_letter(self) -> Phrase:
        letter = self._choose(self._scene["objects"])["text"]
        text = f"{self._synonym('thing')} with the letter {letter}"
        return call(text, "unique", call("", f"filter_text[{letter}]", EVERYTHING))


def generate_questions(
    scenes: Iterable[SceneGraph], per_scene: int, rng: random.Random, kind: type[QuestionTemplates] = QuestionTemplates
) -> Iterator[list[GeneratedQuestion]]:
    """Yield `per_scene` questions for each scene. Answers are kept balanced, so that guessing does not pay."""
    answer_counts: dict[tuple[int, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def try_family(templates: QuestionTemplates, scene: SceneGraph, family: int) -> GeneratedQuestion | None:
        method, root = templates.families[family]
        for _ in range(_MAX_ATTEMPTS):
            try:
                text, tree = getattr(templates, method)(root)
                answer = format_answer(execute(tree, scene))
            except IllPosedError:
                continue
            counts = answer_counts[family, tree.token]
            if counts[answer] <= (0.34 if root == "count" else 0.5) * counts.total() + 3:
                counts[answer] += 1
                return GeneratedQuestion(text, tree, answer, family)
        return None

    for scene in scenes:
        templates, found = kind(scene, rng), list[GeneratedQuestion]()
        # A scene of identical objects allows few questions, which must not hold up the rest.
        for _ in range(20 * per_scene):
            if len(found) < per_scene and (question := try_family(templates, scene, rng.randrange(len(kind.families)))):
                found.append(question)
        yield found
