"""The batches that both sides train on, in jtrain's form. The originals' environment imports this too, without JAX.

The stored cases depend on every number here. RandomState gives the same stream in every NumPy release.
"""

import itertools

import numpy as np

UPDATES = 20
WARMUP = 8
PAD, START, END, RESERVED = 0, 1, 2, 4

CHARACTERS = "abcdefgh"
WORDS = [f"w{number}" for number in range(4, 12)]
FUNCTIONS = ["count", "filter_color[red]", "relate[left]", "scene", "union", "unique"]
ANSWERS = ["no", "yes"]
SAMPLE_LENGTH = 8
BERT = {
    "vocab_size": 14,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
CLASSES, CELLS, CANVAS, LAYOUT_ACCUMULATE = 83, 4, 16, 4
GRID, PROGRAM_LENGTHS, TRAJECTORIES, FIRST_OPERATOR, STOP = 32, (3, 5, 7), 2, 6631, 6634


def draw(make_batch):
    """Return a batch for each update."""
    rng = np.random.RandomState(0)
    return [make_batch(rng) for _ in range(UPDATES)]


def sentences(rng, rows, length, tokens):
    """Random tokens, then the end token and padding. The first row is full, so that no column is all padding."""
    ids, ends = rng.randint(RESERVED, RESERVED + tokens, (rows, length)), rng.randint(2, length, (rows, 1))
    ends[0] = length - 1
    return np.select([np.arange(length) < ends, np.arange(length) == ends], [ids, END], PAD)


def after_start(targets):
    return np.pad(targets, ((0, 0), (1, 0)), constant_values=START)


def pictures(rng, rows, height, width):
    """Noise with a brightness and a contrast of its own in each picture, so that their features differ."""
    low, high = rng.uniform(0, 100, (rows, 1, 1, 3)), rng.uniform(155, 255, (rows, 1, 1, 3))
    return rng.uniform(low, high, (rows, height, width, 3)).astype(np.uint8)


def table(rng):
    """Most batches are short, as an epoch's last one is."""
    x, classes = rng.randint(0, 2, (32, 10)), rng.randint(0, 4, 32)
    mask = np.arange(32) < rng.randint(28, 33)
    return {"x": x.astype(np.float32), "y": np.eye(4, dtype=np.float32)[classes], "mask": mask}


def lines(rng):
    return {
        "image": pictures(rng, 6, 32, 40),
        "width": np.full(6, 40),
        "targets": sentences(rng, 6, 6, len(CHARACTERS)),
    }


def findings(rng):
    """-1 is an uncertain label, and -2 a missing one."""
    labels = rng.choice([1, 0, -1, -2], (8, 14), p=[0.3, 0.5, 0.1, 0.1]).astype(np.float32)
    return {"image": pictures(rng, 8, 64, 64), "labels": labels, "weight": np.ones(8, np.float32)}


def votes(rng):
    return findings(rng) | {"labels": rng.randint(0, 2, (8, 1)).astype(np.float32)}


def questions(rng, rows=8):
    """`sampled` stands for the generator's samples, which need not be valid programs."""
    programs = np.zeros((rows, 12), int)
    for row in programs:
        ids = [START, *(RESERVED + FUNCTIONS.index(name) for name in _program(rng, 2)), END]
        row[: len(ids)] = ids
    return {
        "question": after_start(sentences(rng, rows, 6, len(WORDS))),
        "image": rng.rand(rows, 6, 6, 5).astype(np.float32),
        "program": programs,
        "answer": RESERVED + rng.randint(0, len(ANSWERS), rows),
        "sampled": sentences(rng, rows, SAMPLE_LENGTH, len(FUNCTIONS)),
    }


def _program(rng, depth):
    name = FUNCTIONS[rng.randint(len(FUNCTIONS))] if depth else "scene"
    return [name, *(x for _ in range({"scene": 0, "union": 2}.get(name, 1)) for x in _program(rng, depth - 1))]


def expressions(rng):
    """IEP-Ref's masks are always 320 px square."""
    return questions(rng, 2) | {"region": (rng.rand(2, 4, 4) < 0.4).repeat(80, 1).repeat(80, 2)}


def clips(rng):
    """The clips are equally long, since the original lets padding into its convolutions and BatchNorm.

    Each batch has every clip of the training set, since the original's CIDEr counts n-grams in the batch alone.
    A position is given the true word if its coin is below the probability of teacher forcing.
    """
    references = sentences(np.random.RandomState(1), 12, 6, len(WORDS)).reshape(6, 2, 6)
    return {
        "frames": (rng.randn(6, 48, 16) + rng.randn(6, 1, 16)).astype(np.float32),
        "length": np.full(6, 48),
        "targets": sentences(rng, 6, 6, len(WORDS)),
        "references": np.where(references == END, PAD, references),
        "sampled": sentences(rng, 6, 6, len(WORDS)),
        "coins": rng.rand(6).astype(np.float32),
    }


def scenes(rng):
    """Row i is in micro-batch i % LAYOUT_ACCUMULATE.

    Each micro-batch has four objects. The original averages their mean losses, and jtrain divides their summed losses
    by the total count, which is the same only then.
    """
    first, size = rng.randint(1, 4, LAYOUT_ACCUMULATE), 2 * LAYOUT_ACCUMULATE
    counts = np.concatenate([first, 4 - first])[:, None, None]
    objects = np.stack([rng.randint(*ends, (size, 4)) for ends in ((3, 6), (0, CELLS**2), (4, 14), (5, 12))], -1)
    steps, tokens = np.arange(4)[:, None], after_start(sentences(rng, size, 5, BERT["vocab_size"] - RESERVED))
    return {
        "tokens": tokens,
        "length": (tokens != PAD).sum(1),
        "rows": np.select([steps < counts, steps == counts], [objects, np.array([END, 0, 0, 0])], PAD),
        "boxes": np.zeros((size, 4, 4), np.float32),
    }


def spheres():
    """The centres and radii of CSGNet's first tokens, which are sorted by their text."""
    every = itertools.product(*[range(8, 57, 8)] * 3, range(8, 33, 4))
    fitting = [sphere for sphere in every if all(sphere[3] <= centre <= 64 - sphere[3] for centre in sphere[:3])]
    return np.array(sorted(fitting, key=lambda sphere: "p({},{},{},{})".format(*sphere)))


def programs(rng):
    """Unions and differences of large spheres. Row i is in micro-batch i % 6, whose programs have one length."""
    lengths, large = PROGRAM_LENGTHS * TRAJECTORIES * 4, np.flatnonzero(spheres()[:, 3] >= 16)
    tokens = np.full((len(lengths), max(lengths) + 1), STOP)
    for row, length in zip(tokens, lengths, strict=True):
        row[:length] = rng.choice(large, length)
        row[2:length:2] = FIRST_OPERATOR + rng.choice([0, 0, 2], length // 2)
    return {"tokens": tokens}
