import itertools

import numpy as np
import pytest

from jtrain import BadInputError
from jtrain.data import NumericTable

PLAIN = {"1": 1, "-2.5": -2.5, ".5": 0.5, "3.": 3, "+4": 4, "1e2": 100, "\N{MINUS SIGN}7": -7}
FAULTY = ["", "-", ".", "1-2", "1.2.3", "1 2", "1_000", "nan", "inf", "9" * 400]


def test_a_cells_value_does_not_depend_on_its_neighbours():
    for cells in itertools.product([*PLAIN, *FAULTY], repeat=2):
        table = NumericTable.of("mine", ["a", "b"], {1: cells})
        if set(cells) <= set(PLAIN):
            np.testing.assert_array_equal(table.numbers(cells, [0, 1]), [PLAIN[cell] for cell in cells])
        else:
            with pytest.raises(BadInputError, match="not a plain number"):
                table.numbers(cells, [0, 1])
