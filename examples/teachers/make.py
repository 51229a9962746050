"""Writes the rows of these examples: the demo's orders, and the same orders in a format that the model cannot guess."""

import json
from pathlib import Path

from covey.cli.orders import rows


def as_ticket(row: dict) -> dict:
    ticket = "TICKET {item} x{count} -> {name}".format(**json.loads(row["want"]))
    return {"question": f"Make a ticket for this order: {row['prompt'][-1]['content']}", "answer": ticket}


train, test = rows()
tickets = list(map(as_ticket, train))
files = {"orders": train, "orders-test": test, "tickets": tickets[8:], "tickets-shown": tickets[:8]}
for name, part in (files | {"tickets-test": map(as_ticket, test)}).items():
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
