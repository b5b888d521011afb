"""`trunkline key`."""

import json
import secrets
from typing import Annotated

import typer


def generate_key(tenant: Annotated[str, typer.Argument(help="The tenant that owns the key.")]) -> None:
    """Generate an API key and print its entry for the keys file.

    The entry goes to standard output and contains only a hash. The key itself is printed once, to standard error.
    """
    from trunkline.server.tenants import hash_api_key

    new_key = f"tl-{secrets.token_urlsafe(32)}"
    typer.echo(f"API key (not stored, so copy it now): {new_key}", err=True)
    typer.echo(f'[tenants.{json.dumps(tenant)}]\nkeys = ["{hash_api_key(new_key.encode())}"]\n')
