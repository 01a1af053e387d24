import hashlib
import itertools

import h5py
import numpy as np
import pytest

import jtrain
from jtrain.errors import BadInputError
from jtrain.recipes.csg import figures, renderer
from jtrain.recipes.csg.config import CsgDataConfig
from jtrain.recipes.csg.data.binvox import parse_binvox
from jtrain.recipes.csg.data.preprocess import read_shapes
from jtrain.recipes.csg.recipe import CsgRecipe

PROGRAMS = ["sp(16,16,16,8)", "cy(48,48,32,8,12)cu(24,24,40,28)+"]


def to_binvox(voxels, end=b"\n"):
    runs = [(value, len([*run])) for value, run in itertools.groupby(voxels.transpose(0, 2, 1).ravel().tolist())]
    pairs = [(value, min(255, count - done)) for value, count in runs for done in range(0, count, 255)]
    header = b"#binvox 1\ndim %d %d %d\ntranslate 0 0 0\nscale 1\ndata\n" % tuple(np.array(voxels.shape)[[0, 2, 1]])
    return header.replace(b"\n", end) + np.array(pairs, np.uint8).tobytes()


def read(path, **keys):
    """Return each shape's voxels on a grid of 16, or the cause for which it is refused."""
    results = []
    for _, load in read_shapes(str(path), str(path), CsgDataConfig(grid=16, **keys)):
        try:
            results.append(renderer.unpack(load()))
        except BadInputError as error:
            results.append(str(error))
    return results


def chiral():
    """Centred, solid, and unlike all its turns and mirror images."""
    voxels = np.zeros((16, 16, 16), bool)
    voxels[2:14, 4:6, 5:7] = voxels[2:4, 4:12, 5:7] = voxels[12:14, 4:6, 5:11] = True
    return voxels


def test_binvox_round_trips_and_every_cut_is_refused():
    rng = np.random.default_rng(0)
    for end in (b"\n", b"\r\n") * 10:
        voxels = rng.random(rng.integers(1, 12, 3)) < rng.choice([0, 0.02, 0.5, 1])
        content = to_binvox(voxels, end)
        np.testing.assert_array_equal(parse_binvox(content, 12), voxels)
        for length in rng.integers(len(content), size=20):
            with pytest.raises(BadInputError, match=r"cut short|#binvox"):
                parse_binvox(content[:length], 12)


def test_real_files(real_data):
    sums = {"1a6f615e": "4547a2f539601337", "1b5e876f": "a74ca793e6d80d94", "9b27e1b5": "d75c2702280c467b"}
    for name, start in sums.items():
        (file,) = (real_data / "csg" / "binvox").glob(f"*{name}*")
        assert hashlib.sha256(np.packbits(parse_binvox(file.read_bytes(), 128))).hexdigest().startswith(start)
    keys = {"data.train": real_data / "csg" / "modelnet10_monitor_32.npz", "data.grid": 32, "data.centre": False}
    recipe = CsgRecipe(jtrain.get_config("csg_self_train", keys | {"data.fill": False}))
    assert (len(recipe.training_data()), len(recipe.validation_data()["valid"])) == (406, 45)


def test_every_format_gives_the_same_shape(tmp_path):
    voxels = chiral()
    np.save(tmp_path / "plain.npy", np.asfortranarray(voxels * np.uint8(255)))
    np.save(tmp_path / "channel.npy", voxels[None, None].astype(np.float32))
    np.savez(tmp_path / "named.npz", voxels=voxels[None], labels=[3])
    np.savez_compressed(tmp_path / "packed.npz", packed=np.packbits(voxels)[None], shape=[1, 16, 16, 16])
    with h5py.File(tmp_path / "stack.H5", "w") as file:
        file["voxels"] = voxels[None, ..., None]
    # With y up: what was z becomes y, and what was y becomes -z.
    (tmp_path / "turned.binvox").write_bytes(to_binvox(voxels.transpose(0, 2, 1)[:, :, ::-1]))
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(read(file), [voxels], file.name)
    np.save(tmp_path / "x.npy", voxels.transpose(2, 1, 0)[:, :, ::-1])
    np.testing.assert_array_equal(read(tmp_path / "x.npy", up="x"), [voxels])


def test_shapes_are_filled_centred_and_resampled_without_stretching(tmp_path):
    hollow = np.zeros((8, 5, 6), bool)
    hollow[:4, :4, 2:] = True
    hollow[1:3, 1:3, 3:5] = False
    np.save(tmp_path / "hollow.npy", hollow)
    np.testing.assert_array_equal(read(tmp_path / "hollow.npy")[0], np.pad(np.ones((8, 8, 8), bool), 4))
    as_it_is = np.kron(np.pad(hollow, ((0, 0), (0, 3), (0, 2))), np.ones((2, 2, 2), bool))
    np.testing.assert_array_equal(read(tmp_path / "hollow.npy", centre=False, fill=False)[0], as_it_is)
    np.save(tmp_path / "fine.npy", np.kron(chiral(), np.ones((3, 3, 3))))
    np.testing.assert_array_equal(read(tmp_path / "fine.npy")[0], chiral())
    np.save(tmp_path / "full.npy", np.ones((5, 5, 5)))
    assert read(tmp_path / "full.npy")[0].all()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((4, 4, 4)), "is empty"),
        (np.ones((4, 4)), "not numbers in"),
        (np.ones((0, 4, 4, 4)), "not numbers in"),
        (np.full((4, 4, 4), "1"), "not numbers in"),
        (np.full((4, 4, 4), None), "cannot be read"),
        (np.full((4, 4, 4), np.nan), "negative or not numbers"),
        (np.ones((600, 2, 2)), "the most is 512"),
        (np.ones((200, 1, 1)), "too thin"),
    ],
)
def test_an_unusable_array_gets_its_cause(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "a.npz", array)
    assert cause in read(tmp_path / "a.npy")[0] and cause in read(tmp_path / "a.npz")[0]


def test_truncated_and_missing_files_get_their_cause(tmp_path):
    np.save(tmp_path / "a.npy", chiral())
    np.savez(tmp_path / "a.npz", chiral())
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["voxels"] = chiral()
    (tmp_path / "a.binvox").write_bytes(to_binvox(chiral()))
    for file in tmp_path.iterdir():
        for length in (len(file.read_bytes()) * 3 // 4, 20, 0):
            file.write_bytes(file.read_bytes()[:length])
            (cause,) = read(file)
            assert "cut short" in cause or "#binvox" in cause, file.name
        assert "No such file" in read(tmp_path / f"missing{file.suffix}")[0]


def test_expression_lists_in_folders_and_from_spreadsheets(tmp_path):
    def programs(path, config="csg", **keys):
        keys = {f"data.{key}": value for key, value in (keys | {"train": path, "valid_share": 0}).items()}
        source = CsgRecipe(jtrain.get_config(config, keys)).training_data()
        return [source.name(index) for index in range(len(source))]

    for name, program in zip(("one_op", "two_ops"), PROGRAMS, strict=True):
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "expressions.txt").write_text(program + "\n")
    assert programs(tmp_path / "data") == PROGRAMS
    (tmp_path / "data" / "primitives.h5").write_bytes(b"the original's cache")
    assert programs(tmp_path / "data") == PROGRAMS

    file = tmp_path / "list.txt"
    file.write_text(f'"{PROGRAMS[0]}"\r\n\r\n{PROGRAMS[1]} \r\nsp(16,16,16,8)sp(17,16,16,8)+\r\n', "utf-8-sig")
    with pytest.raises(jtrain.InputError, match=r"list\.txt:4: column 15: sp\(17,16,16,8\) is not in the vocabulary"):
        programs(file)
    assert programs(file, skip_bad_rows=True) == PROGRAMS
    with pytest.raises(jtrain.InputError, match="self-training takes voxel files"):
        programs(tmp_path / "data", "csg_self_train")


def test_bad_shapes_and_copies_are_left_out_of_a_data_set(tmp_path):
    np.save(tmp_path / "a.npy", np.stack([0 * chiral(), chiral(), chiral(), ~chiral()]))
    (tmp_path / "b.binvox").write_bytes(b"")
    keys = {"data.train": tmp_path, "data.grid": 16, "data.valid_share": 0}
    with pytest.raises(jtrain.InputError, match=r"2 bad rows:\n.*a\.npy\[0\]: is empty.*\n.*b\.binvox: does not begin"):
        CsgRecipe(jtrain.get_config("csg_self_train", keys)).training_data()
    keys["data.skip_bad_rows"] = True
    source = CsgRecipe(jtrain.get_config("csg_self_train", keys)).training_data()
    assert [source.name(index) for index in range(len(source))] == [f"{tmp_path}/a.npy[{index}]" for index in (1, 3)]
    with pytest.raises(jtrain.InputError, match="no programs to learn from"):
        CsgRecipe(jtrain.get_config("csg", keys)).training_data()
    with pytest.raises(jtrain.InputError, match="has no usable shapes"):
        CsgRecipe(jtrain.get_config("csg_self_train", keys | {"data.train": tmp_path / "b.binvox"})).training_data()


@pytest.mark.parametrize("side", [16, 64])
def test_a_drawn_cube_has_three_faces_and_no_gaps(side):
    pixels = np.asarray(figures._draw_view(np.ones((side,) * 3, bool), (200, 0, 0)))
    colours, counts = np.unique(pixels[60:160, 40:160].reshape(-1, 3), axis=0, return_counts=True)
    assert not colours[:, 1:].any()
    assert (counts > 1000).sum() == 3
