"""Field types that parse values as people write them: `Yes`, `22GiB`, `90%`, `20, 22.5`.

The config file, environment variables and flags all deliver text, and the key's type decides what it means.
So the folder `3.10` stays "3.10" and `1e5` is a number, whatever YAML would have guessed. The message of each
ValueError tells the user what to write instead.
"""

import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

# U+2212 is the minus sign that word processors write.
_QUANTITY = re.compile(r"([-+\u2212]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,3})?)\s*([a-z%]*)", re.IGNORECASE)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:[,_'\s]\d{3})+")
_LIST_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+(?=[-+.\d]|GPU-|MIG-|cuda:)")
_DEVICE_UUID = re.compile(r"(GPU|MIG)-([0-9a-f][0-9a-f-]*|GPU-[0-9a-f-]+/\d+/\d+)", re.IGNORECASE)
_BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_MAX_WHOLE_NUMBER = 2**31 - 1
MAX_FACTOR = 1_000_000

# Cards are sold in "GB" that are GiB, and TabbyAPI's "GB" are GiB too.
_IN_MIB = dict.fromkeys(("m", "mb", "mi", "mib"), 1.0) | dict.fromkeys(("g", "gb", "gi", "gib"), 1024.0)
_IN_GIB = {unit: size / 1024 for unit, size in _IN_MIB.items()}
_IN_SECONDS = {"ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in words


def read_switch(value: object) -> bool:
    boolean = _BOOLEANS.get(str(value).strip().lower())
    if boolean is None:
        raise ValueError("write true or false")
    return boolean


def read_number(value: object, units: Mapping[str, float], example: str) -> float:
    """Reads a finite number, and converts it to the key's own unit if it carries one of `units`."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None or (match[2] and match[2].lower() not in units):
        raise ValueError(f"write {example}")
    number = float(match[1].replace("\u2212", "-")) * units.get(match[2].lower(), 1.0)
    if not math.isfinite(number):
        raise ValueError(f"write {example}")
    return number


def read_whole_number(value: object) -> int:
    text = str(value).strip()
    if _GROUPED_DIGITS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    if re.fullmatch(r"\d+\.\d{3}", text):
        raise ValueError(
            f"the point could mark thousands or decimals; write {text.replace('.', '')} if thousands"
        )
    number = read_number(text, {}, "a whole number, in digits alone")
    if not number.is_integer():
        raise ValueError("write a whole number")
    if abs(number) > _MAX_WHOLE_NUMBER:
        raise ValueError(f"this is past the limit of {_MAX_WHOLE_NUMBER} on whole numbers")
    return int(number)


def read_cache_mode(value: object) -> str:
    widths = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    mode = widths.upper().replace(" ", "")
    if not re.fullmatch(r"FP16|FP8|Q[468]|[2-8],[2-8]", mode):
        raise ValueError("write FP16, FP8, Q8, Q6, Q4, or key and value bits such as 8,4")
    return mode


def read_text(value: object) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("write one piece of text, in quotes if it holds brackets or a colon")
    text = str(value).strip()
    if not text:
        raise ValueError("write some text, or leave it out")
    for character in text:
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in "\u200b\ufeff":
            raise ValueError(f"remove the invisible character U+{ord(character):04X}")
    if text[0] in "\u2018\u201c\u201e" and text[-1] in "\u2019\u201c\u201d":
        raise ValueError("these are typographic quotes; remove them, or use straight ones")
    return text


def read_exact_text(value: object) -> str:
    """Keeps whitespace, since it matters in text that a model reads or writes."""
    if not isinstance(value, str):
        raise ValueError("write one piece of text, in quotes if it holds brackets or a colon")
    if any(unicodedata.category(character) == "Cs" for character in value):
        raise ValueError("this holds half of a character; write it whole")
    return value


def read_marker(value: object) -> str:
    marker = read_exact_text(value)
    if not marker.strip():
        raise ValueError("write some text, or leave it out")
    return marker


def read_scaling(value: object) -> float:
    scaling = read_number(value, {"%": 0.01}, "a number, such as 0.5")
    if abs(scaling) > MAX_FACTOR:
        raise ValueError(f"write a number between -{MAX_FACTOR} and {MAX_FACTOR}")
    return scaling


def _read_budget(value: object) -> int | None:
    if value is None or is_word(value, "auto"):
        return None
    tokens = read_whole_number(value)
    return None if tokens < 0 else tokens


def _read_choice(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _read_auto(value: object) -> object:
    return None if is_word(value, "auto") else value


def _read_token_limit(value: object) -> int | None:
    if value is None or is_word(value, "auto"):
        return None
    tokens = read_whole_number(value)
    # TabbyAPI spells "unset" as 0 or -1.
    return None if tokens in (0, -1) else tokens


def _read_fraction(value: object) -> float:
    example = "a fraction above 0 and at most 1, such as 0.9 or 90%"
    fraction = round(read_number(value, {"%": 0.01}, example), 12)
    if not 0 < fraction <= 1:
        raise ValueError(f"write {example}")
    return fraction


def _read_numbers(value: object) -> object:
    if is_word(value, "auto"):
        return ()
    if not isinstance(value, str):
        return (value,) if isinstance(value, int | float) else value
    text = " ".join(value.split())
    if re.fullmatch(r"[1-9]\d?[, ]\d{3}\s*[A-Za-z]*", text):
        raise ValueError("this could be one number or two; write one without a gap, or two in [brackets]")
    if re.search(r"\d,\d", text) and re.search(r";|,\s", text):
        raise ValueError("write decimals with a point, and separate the entries in one way: [20, 22.5]")
    return _LIST_SEPARATOR.split(text.rstrip(",;")) if text else ()


def _read_names(value: object) -> object:
    return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _read_device(value: object) -> int | str:
    text = str(value).strip()
    if index := re.fullmatch(r"(?:cuda:)?(\d{1,4})", text, re.IGNORECASE):
        return int(index[1])
    if uuid := _DEVICE_UUID.fullmatch(text):
        return f"{uuid[1].upper()}-{uuid[2].lower().replace('gpu-', 'GPU-')}"
    raise ValueError("write a device number such as 0, or a UUID as `nvidia-smi -L` lists it")


def _read_devices(value: object) -> object:
    return None if is_word(value, "all", "auto") else _read_numbers(value)


def _check_devices(devices: tuple[int | str, ...] | None) -> tuple[int | str, ...] | None:
    if devices == ():
        raise ValueError("list at least one device, or write all")
    if devices and len(set(devices)) < len(devices):
        raise ValueError("list each device once")
    return devices


Switch = Annotated[bool, BeforeValidator(read_switch)]
WholeNumber = Annotated[int, BeforeValidator(read_whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(read_whole_number)]
TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_read_token_limit)]
TokenBudget = Annotated[int | None, BeforeValidator(_read_budget)]
Scaling = Annotated[float, BeforeValidator(read_scaling)]
Fraction = Annotated[float, BeforeValidator(_read_fraction)]
Gibibytes = Annotated[
    float,
    Field(ge=0, le=2**20),
    BeforeValidator(lambda value: read_number(value, _IN_GIB, "a size in GiB, such as 22.5 or 22GiB")),
]
Mebibytes = Annotated[
    float,
    Field(le=2**30),
    BeforeValidator(lambda value: read_number(value, _IN_MIB, "a size in MiB, such as 512 or 1GiB")),
]
Seconds = Annotated[
    float,
    # System calls that wait take milliseconds as a 32-bit number, which runs out at 24 days.
    Field(ge=0, le=1_000_000),
    BeforeValidator(lambda value: read_number(value, _IN_SECONDS, "seconds, such as 90 or 5min")),
]
Factor = Annotated[
    float,
    Field(gt=0, le=MAX_FACTOR),
    BeforeValidator(lambda value: read_number(value, {}, "a number, such as 2.5")),
]
# Sample configs write 1.0, which must not override the model's own scaling factor.
RopeScale = Annotated[
    Factor | None, BeforeValidator(_read_auto), AfterValidator(lambda scale: None if scale == 1 else scale)
]
CacheMode = Annotated[str, BeforeValidator(read_cache_mode)]
Text = Annotated[str, BeforeValidator(read_text)]
ExactText = Annotated[str, BeforeValidator(read_exact_text)]
Marker = Annotated[str, BeforeValidator(read_marker)]
Location = Annotated[Path, BeforeValidator(read_text)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_read_names)]
Devices = Annotated[
    tuple[Annotated[int | str, BeforeValidator(_read_device)], ...] | None,
    BeforeValidator(_read_devices),
    AfterValidator(_check_devices),
]

AnyCase = BeforeValidator(_read_choice)
OrAuto = BeforeValidator(_read_auto)
NumberList = BeforeValidator(_read_numbers)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())
