"""Define the option that every command with an output file has."""

from typing import Annotated

from typer import Option

Force = Annotated[bool, Option("--force", help="Let the output replace a file of another kind.")]
