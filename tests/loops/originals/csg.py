"""3DCSGNet's own network, loss and inputs. Its loop is a script that would need its data set."""

import numpy as np
import torch

from tests.loops import batches
from tests.loops.originals.checkouts import checkout, narrowed

TOKENS = batches.STOP + 1


def csgnet(run):
    with checkout("3DCSGNet", "d3dc7d1"):
        from src.Models.loss import losses_joint
        from src.Models.models import CsgNet
        from src.Utils.train_utils import prepare_input_op

        with narrowed({32: 2, 64: 4, 128: 6, 256: 8, 8 + 128: 8 + 6}):
            model = CsgNet(dropout=0, num_draws=TOKENS, in_sz=8, hd_sz=12, stack_len=0)
        tensors = {name: x for name, x in model.state_dict().items() if not name.startswith(("_enc", "batchnorm_fc"))}
        # Larger outputs give a gradient that is clipped.
        run.start(tensors, scale={"dense_output.weight": 4})
        # A hundredth of the original's rate, at which nudged runs stray by 14%.
        optimizer, lengths = (
            torch.optim.Adam(model.parameters(), 1e-3 / 100),
            batches.PROGRAM_LENGTHS * batches.TRAJECTORIES,
        )
        for batch in batches.draw(batches.programs):
            optimizer.zero_grad()
            for index, length in enumerate(lengths):
                labels = batch["tokens"][index :: len(lengths), : length + 1]
                voxels = torch.tensor(np.array([*map(_render, labels)]), dtype=torch.float32)[:, None, None]
                outputs = model([voxels, torch.tensor(prepare_input_op(labels, TOKENS)), length])
                (losses_joint(outputs, torch.tensor(labels), length + 1) / len(lengths)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 20)
            optimizer.step()


def _render(tokens, spheres=batches.spheres()):  # noqa: B008
    """Render a sphere, to which others are added or from which they are cut."""

    def sphere(token):
        *centre, radius = spheres[token]
        axes = np.ogrid[(slice(0, 64, 64 // batches.GRID),) * 3]
        return sum((axis - x) ** 2 for axis, x in zip(axes, centre, strict=True)) <= (radius - 1) ** 2

    solid = sphere(tokens[0])
    for token, operator in tokens[1:-1].reshape(-1, 2):
        solid = solid | sphere(token) if operator == batches.FIRST_OPERATOR else solid & ~sphere(token)
    return solid


LOOPS = {"csgnet": csgnet}
