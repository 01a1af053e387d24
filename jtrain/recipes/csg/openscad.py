"""Programs as OpenSCAD source, with a voxel as the unit."""

import textwrap

from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import CUBE, END, SIDE, SPHERE, UNION, Program

_OPERATIONS = ("union", "intersection", "difference")


def to_openscad(program: Program) -> str:
    """Write a valid program. Curved surfaces pass through the centres of the outermost voxels, and flat ones around."""
    stack: list[str] = []
    for (kind, *centre, _, _), (across, _, up) in zip(program.tolist(), language.reach(program).tolist(), strict=True):
        if kind == END:
            break
        if kind >= UNION:
            operands = textwrap.indent(stack.pop(-2) + stack.pop(), "  ")
            stack.append(f"{_OPERATIONS[kind - UNION]}() {{\n{operands}}}\n")
            continue
        radius = max(across, 0.5)
        solids = {SPHERE: f"sphere(r = {radius})", CUBE: f"cube({2 * across + 1}, center = true)"}
        solid = solids.get(kind, f"cylinder(r = {radius}, h = {2 * up + 1}, center = true)")
        stack.append(f"translate({centre}) {solid};\n")
    return f"// {language.spell(program)}, in a volume of side {SIDE}\n$fn = 48;\n{stack[0]}"
