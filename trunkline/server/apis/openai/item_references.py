"""The IDs of a response's output items, and the resolution of `item_reference` input items."""

import asyncio
import re

from trunkline.errors import InvalidRequestError, NotFoundError
from trunkline.server.apis.content_blocks import OutputBlock
from trunkline.server.apis.openai.response_input import InputItem
from trunkline.server.http.serialization import Json, to_json
from trunkline.server.storage.resource_store import ResourceStore
from trunkline.server.tenants import Principal

RESPONSE_ID_PREFIX = "resp_"
# Without a limit, a small request could repeat a reference to a large item until memory runs out.
MAX_REFERENCED_BYTES = 16 << 20
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
# An item's ID contains its response's ID, so items need no index of their own.
_ITEM_ID_PATTERN = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]+")


def format_item_id(response_id: str, block: OutputBlock) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{response_id.removeprefix(RESPONSE_ID_PREFIX)}{block.index}"


async def resolve_item_references(items: list[InputItem], store: ResourceStore, principal: Principal) -> bool:
    """Replace each reference in `items` with the output item that `principal` has in `store`.

    Return whether there was any reference.
    """
    stored_items: dict[str, Json] = {}
    referenced_bytes = 0
    for index, item in enumerate(items):
        if not item.is_reference:
            continue
        if item.id not in stored_items and (match := _ITEM_ID_PATTERN.fullmatch(item.id)):
            output = await store.get_field(principal, RESPONSE_ID_PREFIX + match[1], "response.output")
            stored_items |= {entry["id"]: entry for entry in output or ()}
        if item.id not in stored_items:
            raise NotFoundError(
                f"input[{index}].id",
                "no stored output item has this ID. Its response was not stored, has expired or was evicted.",
            )
        referenced_bytes += len(to_json(stored_items[item.id]))
        if referenced_bytes > MAX_REFERENCED_BYTES:
            raise InvalidRequestError(
                f"input[{index}]", f"the referenced items exceed {MAX_REFERENCED_BYTES >> 20} MiB in total."
            )
        items[index] = InputItem.model_validate(stored_items[item.id])
        await asyncio.sleep(0)
    return bool(referenced_bytes)
