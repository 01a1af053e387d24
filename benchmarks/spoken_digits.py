"""python -m benchmarks.spoken_digits ZIP FOLDER: join the Free Spoken Digit Dataset's recordings into strings."""

import argparse
import io
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import soundfile
import soxr

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_KNOWN = slice(-1)
_UNSEEN = slice(-1, None)
# Each split's speakers, in alphabetical order, its takes and its number of clips. No recording is in two splits.
_SPLITS = {
    "train": (_KNOWN, range(10, 50), 20_000),
    "valid": (_KNOWN, range(5, 10), 500),
    "test": (_KNOWN, range(5), 1000),
    "unseen_speaker": (_UNSEEN, range(50), 1000),
}
_RATE = 8000
_SYNTHETIC_CLIPS = 10_000
_SYNTHETIC_VOICES = 300
_ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp", "en-gb-x-gbclan", "en-gb-x-gbcwmd", "en-029")
_VARIANTS = (*(f"m{number}" for number in range(1, 8)), *(f"f{number}" for number in range(1, 6)), "klatt", "klatt2")


def write_strings(archive: Path, folder: Path) -> None:
    """Write WAV files and captions for each split. A clip is three to five digits by one speaker, with no gaps."""
    with zipfile.ZipFile(archive) as files:
        recordings = {
            Path(name).stem: soundfile.read(io.BytesIO(files.read(name)), dtype="int16") for name in files.namelist()
        }
    speakers = sorted({name.split("_")[1] for name in recordings})
    rng = np.random.default_rng(0)
    for split, (voices, takes, count) in _SPLITS.items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        rows = ["file_name,caption"]
        for number in range(count):
            speaker = rng.choice(speakers[voices])
            digits = rng.integers(10, size=rng.integers(3, 6))
            parts, rates = zip(*(recordings[f"{digit}_{speaker}_{rng.choice(takes)}"] for digit in digits), strict=True)
            soundfile.write(folder / split / f"{number}.wav", np.concatenate(parts), rates[0])
            rows.append(f"{split}/{number}.wav,{' '.join(_DIGITS[digit] for digit in digits)}")
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")


def write_synthetic(folder: Path) -> None:
    """Write such strings in eSpeak NG's voices, at random loudness and in noise, to pretrain an encoder on."""
    rng = np.random.default_rng(0)
    voices = []
    for _ in range(_SYNTHETIC_VOICES):
        voice = f"{rng.choice(_ACCENTS)}+{rng.choice(_VARIANTS)}"
        options = ["-v", voice, "-p", str(rng.integers(20, 80)), "-s", str(rng.integers(120, 220))]
        voices.append([_speak(digit, options) for digit in _DIGITS])
    (folder / "synthetic").mkdir(parents=True, exist_ok=True)
    rows = ["file_name,caption"]
    for number in range(_SYNTHETIC_CLIPS):
        words = voices[rng.integers(len(voices))]
        digits = rng.integers(10, size=rng.integers(3, 6))
        samples = np.concatenate([words[digit] for digit in digits])
        noise = rng.normal(size=len(samples)) * samples.std() * 10 ** rng.uniform(-2.5, -0.7)
        loudness = 10 ** rng.uniform(-1.7, -0.2)
        soundfile.write(folder / "synthetic" / f"{number}.wav", (samples + noise) * loudness, _RATE)
        rows.append(f"synthetic/{number}.wav,{' '.join(_DIGITS[digit] for digit in digits)}")
    (folder / "synthetic.csv").write_text("\n".join(rows) + "\n")


def _speak(word: str, options: list[str]) -> np.ndarray:
    content = subprocess.check_output(["espeak-ng", "--stdout", "-z", *options, word])
    samples, rate = soundfile.read(io.BytesIO(content))
    return soxr.resample(samples, rate, _RATE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.spoken_digits", description=write_strings.__doc__)
    parser.add_argument("archive", type=Path, help="a zip of recordings named DIGIT_SPEAKER_TAKE")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--synthetic", action="store_true", help="also write synthetic.csv; it needs espeak-ng")
    given = parser.parse_args()
    write_strings(given.archive, given.folder)
    if given.synthetic:
        write_synthetic(given.folder)
