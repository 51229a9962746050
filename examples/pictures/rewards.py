import re


def named(completion: str, colour: str, shape: str) -> float:
    """Half for each of the two words."""
    words = re.findall(r"[a-z]+", completion.lower())
    return (colour in words) / 2 + (shape in words) / 2


def exact(completion: str, colour: str, shape: str) -> float:
    return float(re.findall(r"[a-z]+", completion.lower()) == [colour, shape])
