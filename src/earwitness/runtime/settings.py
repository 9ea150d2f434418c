"""The base of every group of settings. Each part declares its own; a recipe gathers them."""

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _listed(value: object) -> object:
    if isinstance(value, str):
        return value.strip("[]").replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


LISTED = BeforeValidator(_listed)  # takes "1,2,5" from the command line, and one number, as lists
