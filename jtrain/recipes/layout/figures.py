"""Draws layouts as labelled boxes."""

from PIL import Image, ImageDraw

from jtrain.recipes.layout.data.dataset import Layout
from jtrain.recipes.layout.metrics import Comparison, Graph
from jtrain.reporting.pictures import Gallery, Picture, caption_font, draw_contact_sheet, legible

_SIDE = 240
_UNMATCHED, _MATCHED, _UNMATCHED_PAIR, _MATCHED_PAIR = "#2458d6", "#13853a", "#d62424", "#e0a800"
_LEGEND = {"objects": "green if matched, else blue", "overlapping pairs": "yellow if matched, else red"}


def draw_layout(
    layout: Layout, categories: list[str], side: int = _SIDE, colours: list[str] | None = None
) -> Image.Image:
    """Draw each object's box and class name, by default in the colour of its class."""
    image = Image.new("RGB", (side, side), "white")
    pen, font = ImageDraw.Draw(image), caption_font(max(11, side // 36))
    pen.rectangle((0, 0, side - 1, side - 1), outline="#aab4c0")
    corners = (layout.corners() * (side - 1)).tolist()
    # Stepping the hue by the golden ratio gives each class a fixed colour that differs from its neighbours'.
    colours = colours or [f"hsv({index * 0.618034 % 1 * 360:.1f}, 90%, 65%)" for index in layout.classes]
    for box, colour in zip(corners, colours, strict=True):
        pen.rectangle(box, outline=colour, width=max(2, side // 160))
    # The names are drawn last, so that no outline crosses them.
    names = [legible(name, f"object {number}") for number, name in enumerate(layout.names(categories), 1)]
    for box, colour, name in zip(corners, colours, names, strict=True):
        corner = max(min(box[0] + 2, side - font.getlength(name) - 2), 2), min(box[1], side - font.size - 4)
        left, _, right, _ = pen.textbbox(corner, name, font)
        pen.rectangle((left - 2, corner[1], right + 2, corner[1] + font.size + 3), colour)
        pen.text(corner, name, "white", font)
    return image


def draw_matches(sentence: str, comparison: Comparison, categories: list[str]) -> Image.Image:
    """Draw the two layouts side by side, coloured by which objects and pairs were matched."""

    def draw(title: str, graph: Graph, objects: list[int], pairs: list[int], notes: dict[str, str]) -> Picture:
        colours = [_MATCHED if row in objects else _UNMATCHED for row in range(len(graph.centres))]
        image = draw_layout(graph.layout, categories, 2 * _SIDE, colours)
        pen = ImageDraw.Draw(image)
        for row, ends in enumerate((graph.centres[graph.pairs] * image.width).tolist()):
            colour = _MATCHED_PAIR if row in pairs else _UNMATCHED_PAIR
            pen.line([*map(tuple, ends)], colour, 3)
            for x, y in ends:
                pen.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
        return Picture(image, {"Layout": title} | {name: f"{name}: {note}" for name, note in notes.items()})

    objects, pairs = comparison.objects, comparison.pairs
    names = "unigram_f3", "unigram_coord", "bigram_f3", "scale", "ratio"
    scores = {name: f"{comparison.scores[name]:.2f}" for name in names}
    predicted = draw("Predicted", comparison.predicted, objects.predicted, pairs.predicted, scores)
    true = draw("True", comparison.true, objects.true, pairs.true, _LEGEND)
    return draw_contact_sheet([Gallery(sentence, [predicted, true])], min_width=1000)
