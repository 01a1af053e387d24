"""python -m tests.loops.originals CLONES NAME...: run the originals' training loops, and store their numbers.

CLONES is a folder with a git clone of each original, under its repository's name. Run this in an environment with
torch, torchvision, einops, h5py, pyyaml, scikit-learn and pycocoevalcap. It needs neither JAX nor a GPU.
"""

import sys
from pathlib import Path

from tests.loops.originals import caption, checkouts, classify, clevr, csg, layout, mlp, ocr
from tests.loops.originals.recording import record

LOOPS = mlp.LOOPS | ocr.LOOPS | classify.LOOPS | layout.LOOPS | clevr.LOOPS | caption.LOOPS | csg.LOOPS

if __name__ == "__main__":
    checkouts.CLONES = Path(sys.argv[1])
    for name in sys.argv[2:]:
        print(name, record(LOOPS[name], Path(__file__).parents[1] / "cases" / name), flush=True)
