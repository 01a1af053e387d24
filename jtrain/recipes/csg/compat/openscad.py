"""Programs as OpenSCAD source, with a voxel as the unit."""

import textwrap

from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import CUBE, END, SIDE, SPHERE, UNION, Program

_OPERATIONS = ("union", "intersection", "difference")


def to_openscad(program: Program) -> str:
    """Translate a valid program.

    Curved surfaces pass through the centres of the outermost voxels. Flat surfaces enclose those voxels.
    """
    stack: list[str] = []
    for (kind, *centre, _, _), (dx, _, dz) in zip(
        program.tolist(), language.half_extents(program).tolist(), strict=True
    ):
        if kind == END:
            break
        if kind >= UNION:
            operands = textwrap.indent(stack.pop(-2) + stack.pop(), "  ")
            stack.append(f"{_OPERATIONS[kind - UNION]}() {{\n{operands}}}\n")
            continue
        radius = max(dx, 0.5)
        solids = {SPHERE: f"sphere(r = {radius})", CUBE: f"cube({2 * dx + 1}, center = true)"}
        solid = solids.get(kind, f"cylinder(r = {radius}, h = {2 * dz + 1}, center = true)")
        stack.append(f"translate({centre}) {solid};\n")
    return f"// {language.to_text(program)}, in a volume of side {SIDE}\n$fn = 48;\n{stack[0]}"
