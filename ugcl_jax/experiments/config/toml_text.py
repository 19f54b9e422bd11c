"""TOML as people save and type it."""

import re
import tomllib
from pathlib import Path
from typing import Any

from ugcl_jax.errors import InputError

COPYING_FAULTS = {
    r"^\s*```": "remove the code fence",
    r"[^\S \t]": "replace the unusual space with a plain one",
    r"[\u2018-\u201e]": "replace the curly quotes with straight ones",
    r"\\": "write a path with / or between single quotes",
}


def read_toml(path: Path) -> dict[str, Any]:
    """The tables in a file, or an error that names the faulty line."""
    try:
        content = path.read_bytes()
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"is not valid TOML: {error}{_faulty_line(text, error)}") from None


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line that `error` names, with the way out of the faults that copying brings."""
    place = re.search(r"at line (\d+)", str(error))
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    hints = [hint for pattern, hint in COPYING_FAULTS.items() if re.search(pattern, line)]
    return "; ".join([f" in {line[:100]!r}", *hints[:1]])


def toml_value(text: str) -> Any:
    """TOML where it can be read so, else a list if it has commas, else text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return [toml_value(part) for part in text.split(",")] if "," in text else text
