"""Two worked examples before each question, without which so small a model hardly ever answers with only the number."""

QUESTION = "State the final answer to the following arithmetic problem: {} ="


def add_examples(row: dict) -> dict:
    return {"history": [[QUESTION.format("3 + 6"), "9"], [QUESTION.format("12 - 5"), "7"]]}
