"""Chat requests whose responses end naturally, grouped by how much of a response its prompt predicts."""

from typing import Any

ChatTask = dict[str, Any]
"""The fields of a Chat Completions request, other than the model and the sampling parameters."""

_INVENTORY_CODE = """def restock(inventory, deliveries):
    for delivery in deliveries:
        item = inventory.get(delivery.sku)
        if item is None:
            inventory[delivery.sku] = Item(delivery.sku, delivery.quantity)
            continue
        item.quantity += delivery.quantity
        if item.quantity > item.capacity:
            overflow = item.quantity - item.capacity
            item.quantity = item.capacity
            print("Returning", overflow, "units of", delivery.sku)
    return inventory"""

_RETRY_CODE = """def fetch_with_retries(session, url, attempts=3):
    delay = 0.5
    for attempt in range(attempts):
        try:
            response = session.get(url, timeout=10)
        except ConnectionError:
            time.sleep(delay)
            delay *= 2
            continue
        if response.status_code == 200:
            return response.json()
        logger.warning("Attempt %d failed with status %d", attempt, response.status_code)
    raise RuntimeError(f"Could not fetch {url}")"""

_CART_CODE = """function computeTotal(cart, coupon) {
  let total = 0;
  for (const line of cart.lines) {
    total += line.price * line.count;
  }
  if (coupon && coupon.expires > Date.now()) {
    total -= Math.min(coupon.amount, total);
  }
  const shipping = total > 50 ? 0 : 4.95;
  return Math.round((total + shipping) * 100) / 100;
}"""

_LIBRARY_RULES = """1. Loans. A member may borrow up to twelve items at a time, for three weeks each.
2. Late returns. An item that is returned after its due date costs twenty cents a day, up to a maximum of eight euros. \
A member who owes more than fifteen euros cannot borrow again until the whole balance has been paid at the front desk \
or through the website.
3. Study rooms. Rooms can be reserved one week ahead, for at most two hours a day."""

_BACKUP_MANUAL = """Schedule: The backup job starts every night at two o'clock and usually finishes within an hour.
Restoring: To restore a database, stop the application, copy the newest snapshot from the archive server to the data \
directory, and run the recovery script with the name of the snapshot. Start the application only after the script has \
reported that all checksums match.
Retention: Daily snapshots are kept for thirty days."""

_FERRY_NOTICE = """Tickets are sold at the harbor office and on board.
Bicycles travel free of charge, but must be parked on the lower deck.
When the wind is stronger than forty knots, all crossings are cancelled, and passengers may either use their ticket on \
any later crossing within the same month or ask the harbor office for a full refund.
Dogs must be kept on a leash."""


def _make_task(prompt: str, **fields: Any) -> ChatTask:
    return {"messages": [{"role": "user", "content": prompt}], **fields}


def _make_edit_task(instruction: str, language: str, code: str) -> ChatTask:
    return _make_task(f"```{language}\n{code}\n```\n\n{instruction} Return the whole function, with no explanation.")


def _make_quote_task(document: str, question: str) -> ChatTask:
    return _make_task(f"{document}\n\n{question} Answer by quoting the relevant passage word for word.")


def _make_object_schema(**properties: Any) -> dict[str, Any]:
    schemas = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in properties.items()}
    return {"type": "object", "properties": schemas, "required": list(schemas), "additionalProperties": False}


def _make_json_task(prompt: str, **properties: Any) -> ChatTask:
    json_schema = {"name": "record", "strict": True, "schema": _make_object_schema(**properties)}
    return _make_task(prompt, response_format={"type": "json_schema", "json_schema": json_schema})


def _make_tool_task(prompt: str, name: str, **properties: Any) -> ChatTask:
    function = {"name": name, "strict": True, "parameters": _make_object_schema(**properties)}
    return _make_task(
        prompt, tools=[{"type": "function", "function": function}], tool_choice="required", parallel_tool_calls=False
    )


CHAT_TASKS: dict[str, list[ChatTask]] = {
    "edit code": [
        _make_edit_task("Rename the variable `overflow` to `surplus`.", "python", _INVENTORY_CODE),
        _make_edit_task("Change the timeout to 30 and the number of attempts to 5.", "python", _RETRY_CODE),
        _make_edit_task("Make shipping free above 75 instead of 50.", "javascript", _CART_CODE),
    ],
    "quote": [
        _make_quote_task(_LIBRARY_RULES, "What happens if I return a book late?"),
        _make_quote_task(_BACKUP_MANUAL, "How do I restore a database?"),
        _make_quote_task(_FERRY_NOTICE, "What happens in a storm?"),
    ],
    "JSON": [
        _make_json_task(
            "Extract the order as JSON: Order 7731 is for three oak bookshelves at 129 euros each, "
            "to be delivered to 14 Mill Road in Cambridge. It has been paid.",
            order_number="integer",
            product_name="string",
            quantity="integer",
            unit_price="number",
            delivery_address="string",
            is_paid="boolean",
        ),
        _make_json_task(
            "Describe this incident as JSON: The payment service was down for 25 minutes because of an expired "
            "TLS certificate. Customers were affected.",
            service_name="string",
            duration_minutes="integer",
            root_cause="string",
            customers_affected="boolean",
        ),
    ],
    "tool call": [
        _make_tool_task(
            "Find trains from Lyon to Geneva on 2027-03-14 for two passengers.",
            "search_trains",
            departure_city="string",
            arrival_city="string",
            travel_date="string",
            passenger_count="integer",
        ),
        _make_tool_task(
            "Open a ticket titled 'Login page loads slowly' in the project web-frontend, with priority 2.",
            "create_ticket",
            project_name="string",
            title="string",
            priority="integer",
        ),
    ],
    "prose": [
        _make_task("In three sentences, explain why bread rises."),
        _make_task("Describe a harbor at dawn in one short paragraph."),
    ],
}

WARM_UP_TASKS = [
    _make_edit_task(
        "Rename `words` to `tokens`.",
        "python",
        "def count_words(path):\n    with open(path) as file:\n        words = file.read().split()\n"
        "    print(f'{path} has {len(words)} words')\n    return len(words)",
    ),
    _make_json_task("Give the capital of Peru as JSON.", capital="string"),
]

_ANIMALS = ("owl", "whale", "camel", "bee", "otter", "penguin", "spider", "horse")
_QUESTIONS = (
    "What does the {} eat?",
    "Where does the {} live?",
    "How long does the {} live?",
    "How does the {} sleep?",
    "What color is the {}?",
    "How heavy is the {}?",
    "What hunts the {}?",
    "How fast is the {}?",
)
CONCURRENT_TASKS = [
    _make_task(f"Answer in one short sentence. {question.format(animal)}")
    for question in _QUESTIONS
    for animal in _ANIMALS
]
