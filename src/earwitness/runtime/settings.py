"""Define the base class of settings. Each component declares its own settings, and a recipe gathers them."""

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    """A group of settings is immutable, and rejects unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _listed(value: object) -> object:
    """Convert text such as `1,2,5` from the command line, or a single number, to a list."""
    if isinstance(value, str):
        return [item.strip("\"'") for item in value.strip("[]").replace(",", " ").split()]
    return [value] if isinstance(value, int | float) else value


LISTED = BeforeValidator(_listed)
