"""Built-in clips: each is two to four synthesised sounds in a row, and has five differently worded captions."""

import dataclasses

import numpy as np

from jtrain.recipes.caption.data.audio import Audio
from jtrain.recipes.caption.data.captions import Clip
from jtrain.recipes.caption.data.frontend import Frames, FrontEnd, Samples

MAX_EVAL_CLIPS = 300
_NAMES = {
    "beep": ("a high beep", "a beep", "something beeps", "a shrill tone", "beeping"),
    "hum": ("a low hum", "a hum", "a motor hums", "a deep drone", "humming"),
    "rise": ("a rising whistle", "an upward sweep", "a whistle rises", "a climbing tone", "rising whistling"),
    "fall": ("a falling whistle", "a downward sweep", "a whistle falls", "a sinking tone", "falling whistling"),
    "hiss": ("a loud hiss", "a hiss", "steam hisses", "some static", "hissing"),
    "clicks": ("some quick clicks", "a rattle", "something clicks", "rapid ticks", "clicking"),
    "bell": ("a ringing bell", "a chime", "a bell rings", "a fading ding", "ringing"),
    "siren": ("a wailing siren", "an alarm", "a siren wails", "a warbling tone", "wailing"),
}
# Each wording's opening, the link between its sounds, and the link before its last one.
_LINKS = (
    ("", "then", "and then"),
    ("", "followed by", "followed by"),
    ("first", "then", "and finally"),
    ("there is", "next", "and lastly"),
    ("the sound of", "and", "and"),
)


@dataclasses.dataclass(frozen=True)
class DemoAudio(Audio):
    """A synthesised clip. It has no file, and depends only on its split and its number."""

    path: str = dataclasses.field(default="", init=False)
    split: str
    number: int

    def __str__(self) -> str:
        return f"demo {self.split} {self.number}"

    def content(self, frames: Frames) -> bytes:
        # The fingerprints of stored runs depend on this exact text.
        return f"{self}, version 1".encode()

    def frames(self, front_end: FrontEnd) -> Frames:
        return front_end.log_mel(self.samples(front_end.rate))

    def kinds(self) -> list[str]:
        rng = self._rng(0)
        return rng.choice(list(_NAMES), rng.integers(2, 5)).tolist()

    def samples(self, rate: int) -> Samples:
        rng, parts = self._rng(1), []
        for kind in self.kinds():
            sound = _synthesise(kind, np.arange(rng.uniform(0.3, 0.6) * rate) / rate, rng)
            ramp = np.minimum(np.arange(len(sound)) / (0.01 * rate), 1)
            fade = np.minimum(ramp, ramp[::-1])
            parts += [np.zeros(int(rng.uniform(0.05, 0.2) * rate)), sound * fade * rng.uniform(0.1, 0.5)]
        samples = np.concatenate([*parts, np.zeros(int(0.05 * rate))])
        return (samples + rng.normal(0, rng.uniform(0.002, 0.02), len(samples))).astype(np.float32)

    def clip(self) -> Clip:
        captions = []
        for wording, (opening, link, last_link) in enumerate(_LINKS):
            *names, last = (_NAMES[kind][wording] for kind in self.kinds())
            captions.append(tuple(f"{opening} {f' {link} '.join(names)} {last_link} {last}".split()))
        return Clip([str(self)], "demo", self.number + 1, captions)

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.split == "train", self.number, stream])


def _synthesise(kind: str, seconds: Samples, rng: np.random.Generator) -> Samples:
    def tone(hz: Samples | float) -> Samples:
        return np.sin(2 * np.pi * np.cumsum(np.broadcast_to(hz, seconds.shape)) * seconds[1])

    pitch, sweep = rng.uniform(0.75, 1.3), seconds / seconds[-1]
    match kind:
        case "beep":
            return tone(1800 * pitch)
        case "hum":
            return np.sum([tone(110 * pitch * overtone) / overtone for overtone in range(1, 6)], axis=0) / 2
        case "rise" | "fall":
            return tone(700 * pitch * rng.uniform(2, 3) ** (sweep if kind == "rise" else 1 - sweep))
        case "hiss":
            return rng.normal(0, 0.4, len(seconds))
        case "clicks":
            return rng.normal(0, 0.6, len(seconds)) * np.exp(-200 * (seconds % (0.08 * pitch)))
        case "bell":
            return (tone(900 * pitch) + tone(2480 * pitch) / 2) * np.exp(-rng.uniform(6, 10) * seconds)
        case _:
            return tone(1100 * pitch * (1 + 0.25 * np.sin(2 * np.pi * rng.uniform(5, 8) * seconds)))
