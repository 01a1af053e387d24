"""Text that prose has too little of: prices, dates, codes and random strings, alone or among words."""

import random
import string
from collections.abc import Sequence

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_UNITS = "kg g mg ml L cm mm m km pcs x % °C MHz GB kWh µm m²".split()  # noqa: SIM905
_CURRENCIES = ("", "", "", "", "", "$", "$", "€", "£", "¥", "-", "+", "@", "=", "USD ", "RM", "Rp ")
_BRACKETS = ("()", "()", "()", "[]", "{}", "<>", '""', "''", "“”", "‘’", "«»", "**")
_JOINERS = (" ", " ", " ", " ", " ", " ", ": ", " : ", ":", ", ", " - ", "-", "/", " / ", ". ", " & ", " = ", " #", "_")


def compose(words: Sequence[str], alphabet: Sequence[str], max_length: int, rng: random.Random) -> str:
    """Return a line such as a form, a table or a receipt has. Its random strings draw on all of `alphabet`."""
    text = _field(words, alphabet, rng)
    while rng.random() < 0.58:
        text += rng.choice(_JOINERS) + _field(words, alphabet, rng)
    if rng.random() < 0.12:
        text = rng.choice([f"{text}:", f"{text} :", f": {text}", f"{text}.", f"{text},", f"*{text}", f"- {text}"])
    return " ".join(text[:max_length].split())


def _field(words: Sequence[str], alphabet: Sequence[str], rng: random.Random) -> str:
    if (kind := rng.random()) < 0.42:
        case, phrase = rng.choice([0, 0, 1, 2]), " ".join(rng.choices(words, k=rng.choice([1, 1, 2, 3])))
        field = (phrase.upper(), phrase.title(), phrase)[case]
    elif kind < 0.53:
        field = "".join(rng.choices(alphabet, k=rng.randint(1, 8)))
    elif kind < 0.55:
        name, domain = rng.choice(words).lower(), f"{rng.choice(words).lower()}.{rng.choice(['com', 'org', 'net'])}"
        field = rng.choice([f"{name}@{domain}", f"www.{domain}", f"https://{domain}/{name}"])
    else:
        field = rng.choices([_price, _number, _date, _time, _code], [12, 12, 4, 3, 12])[0](rng)
    return field.join(rng.choice(_BRACKETS)) if rng.random() < 0.08 else field


def _price(rng: random.Random) -> str:
    amount = int(10 ** rng.uniform(0, 5.5)) // (step := rng.choice([1, 1, 10, 100])) * step / 100
    figure = rng.choices([f"{amount:.2f}", f"{amount:,.2f}", f"{amount:.2f}".replace(".", ",")], [6, 2, 1])[0]
    return rng.choice(_CURRENCIES) + figure


def _number(rng: random.Random) -> str:
    number, other, unit = int(10 ** rng.uniform(0, 4)), rng.randint(0, 999), rng.choice(_UNITS)
    forms = [f"{number}", f"{number}", f"{other % 10}", f"{number}{unit}", f"{number} {unit}", f"{number % 100}%"]
    return rng.choice([*forms, f"{number},{other:03}", f"{number % 10}.{other}", f"{number}{rng.choice('-–')}{other}"])


def _date(rng: random.Random) -> str:
    day, month, year, mark = rng.randint(1, 31), rng.randint(1, 12), rng.randint(1850, 2049), rng.choice("//-.")
    name = rng.choice(_MONTHS)[: rng.choice([3, None])]
    numbers = [(day, month, year), (month, day, year % 100), (year, month, day)]
    forms = [mark.join(f"{number:02}" for number in form) for form in numbers]
    return rng.choice([*forms, f"{day} {name} {year}", f"{name} {day}, {year}", f"({year})"])


def _time(rng: random.Random) -> str:
    time = f"{rng.randrange(24):0{rng.choice([1, 2])}}:{rng.randrange(60):02}"
    return time + rng.choice(["", f":{rng.randrange(60):02}"]) + rng.choice(["", "", " AM", " PM", "pm"])


def _code(rng: random.Random) -> str:
    digits, capitals = string.digits + "00", string.ascii_uppercase
    kinds = [digits, digits, digits, capitals, capitals + digits, string.ascii_letters]
    parts = ("".join(rng.choices(rng.choice(kinds), k=rng.randint(1, 7))) for _ in range(rng.randint(1, 3)))
    return rng.choice(["-", "-", "", "", "/", " ", "."]).join(parts)
