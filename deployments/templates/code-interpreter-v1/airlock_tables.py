"""Turns a DataFrame into the `data` of E2B's results."""

import math
import sys
from typing import Any

MAX_CELLS = 100_000


def plain(value: Any) -> Any:
    """Gives what JSON can hold. JavaScript's parser refuses NaN and the infinities, so they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__module__ == "numpy" and type(native := value.tolist()).__module__ != "numpy":
        return plain(native)
    return str(value)


def table_of(value: Any) -> dict[str, list[Any]] | None:
    """Gives each column's values under its name, or None for what is no DataFrame or is too large."""
    pandas = sys.modules.get("pandas")
    if not pandas or not isinstance(value, pandas.DataFrame) or value.size > MAX_CELLS:
        return None
    return {str(name): plain(column.tolist()) for name, column in value.items()}
