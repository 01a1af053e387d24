"""python -m jtrain.recipes.ocr.pretraining EXPORT [--workdir=FOLDER] [--config.KEY=VALUE ...]"""

import argparse
import sys

from jtrain.commands.flags import split_overrides
from jtrain.errors import InputError, TrainingError
from jtrain.recipes.ocr.pretraining.build import build


def main() -> None:
    parser = argparse.ArgumentParser("python -m jtrain.recipes.ocr.pretraining", description="Train latin_print anew.")
    parser.add_argument("export", metavar="EXPORT", help="the folder to write the model to")
    parser.add_argument("--workdir", default="runs/pretraining", help="for the fonts, the text and the runs")
    parser.epilog = "--config.KEY=VALUE changes a key of the training config. The same command again resumes."
    try:
        rest, overrides = split_overrides(sys.argv[1:])
        options = parser.parse_args(rest)
        build(options.workdir, options.export, overrides)
    except (InputError, TrainingError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
