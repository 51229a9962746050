"""Draws the pictures of this example, and lists them in train.jsonl and test.jsonl."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
QUESTION = "Name the colour and the shape, in two words."


def main(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 48), ("test", 16)):
        rows = []
        for index in range(count):
            colour, shape = rng.choice(COLOURS), rng.choice(["circle", "square", "triangle"])
            radius = rng.randint(50, 80)
            centre = tuple(rng.randint(radius, 256 - radius) for _ in range(2))
            image = Image.new("RGB", (256, 256), "white")
            sides = {"circle": 90, "square": 4, "triangle": 3}[shape]
            ImageDraw.Draw(image).regular_polygon((centre, radius), sides, fill=colour)
            name = f"images/{split}-{index}.png"
            image.save(folder / name)
            rows.append({"question": QUESTION, "image": name, "colour": colour, "shape": shape})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
