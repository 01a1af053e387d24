"""Two more kinds of built-in text: expressions that refer to objects, and questions about the letters on them."""

from jtrain.recipes.clevr.letters import ALPHABET
from jtrain.recipes.clevr.programs import Tree
from jtrain.recipes.clevr.scenes import ATTRIBUTES
from jtrain.recipes.clevr.symbolic import ORDERS, ORDINALS, IllPosedError, execute
from jtrain.recipes.clevr.templates import EVERYTHING, Asker, Phrase

_ANY = Phrase("", EVERYTHING)


class Referrer(Asker):
    """Its families are CLEVR-Ref+'s, and each means at least one object."""

    families = tuple(
        (way, "") for way in ("plain", "related", "matching", "both", "either", "ordinal", "ordinal_beside", "visible")
    )

    def either(self, _: str) -> Phrase:
        first, second = self._two(lambda: self._some(_ANY))
        return Phrase(
            f"Any things that are either {first.text} or {second.text}", Tree("union", (first.tree, second.tree))
        )

    def ordinal(self, _: str, among: Phrase = _ANY) -> Phrase:
        some = self._some(among, fewest=0)
        place, order = self._rng.choice(ORDINALS[: len(execute(some.tree, self._scene))]), self._rng.choice([*ORDERS])
        text = f"{place.capitalize()} {some.text} {order}" + (among.text and f" that are {among.text}")
        return Phrase(text, Tree(f"filter_ordinal[{place},{order}]", (some.tree,)))

    def ordinal_beside(self, root: str) -> Phrase:
        return self.ordinal(root, self._beside())

    def visible(self, _: str) -> Phrase:
        state = self._rng.choice(("fully visible", "partially visible"))
        some = self._some(Phrase(state, Tree(f"filter_visible[{state}]", (EVERYTHING,))))
        return Phrase(f"The {state} {some.text}", some.tree)

    def _ask(self, root: str, among: Phrase, *unsaid: str) -> Phrase:
        some = self._some(among, *unsaid)
        return Phrase(f"The {some.text}" + (among.text and f" that are {among.text}"), some.tree)

    def _some(self, among: Phrase, *unsaid: str, fewest: int = 1) -> Phrase:
        """Name a few attributes of one of some objects, which others may share."""
        if not (found := execute(among.tree, self._scene)):
            raise IllPosedError
        chosen = self._objects[self._rng.choice(found)]
        names = self._shuffled(unsaid)[: self._rng.randint(0 if among.text else fewest, fewest + 1)]
        return self._name({name: chosen[name] for name in names}, among.tree, "s")


class LetterAsker(Asker):
    """None of its questions can be answered without the letters."""

    families = (
        *((way, "read") for way in ("plain", "related", "beside_letter")),
        *(("beside_letter", root) for root in ("count", "query")),
        *(("about_letter", "query"), ("present", "exist")),
    )

    def beside_letter(self, root: str) -> Phrase:
        return self._ask(root, self._beside(self._lettered()))

    def about_letter(self, _: str) -> Phrase:
        attribute, one = self._rng.choice([*ATTRIBUTES]), self._lettered()
        return Phrase(f"What {attribute} is the {one.text}?", Tree(f"query_{attribute}", (one.tree,)))

    def present(self, root: str) -> Phrase:
        letter = self._rng.choice(self._rng.choice((ALPHABET, [thing["text"] for thing in self._objects])))
        return Phrase(
            f"Is the letter {letter} on anything?", Tree(root, (Tree(f"filter_text[{letter}]", (EVERYTHING,)),))
        )

    def _ask(self, root: str, among: Phrase, *unsaid: str) -> Phrase:
        if root != "read":
            return super()._ask(root, among, *unsaid)
        one = self._single(among.tree)
        text = f"What letter is on the {one.text}{among.text and f' that is {among.text}'}?"
        return Phrase(text, Tree("query_text", (one.tree,)))

    def _lettered(self) -> Phrase:
        letter = self._rng.choice(self._objects)["text"]
        tree = Tree("unique", (Tree(f"filter_text[{letter}]", (EVERYTHING,)),))
        return Phrase(f"{self._say('thing')} with the letter {letter}", tree)
