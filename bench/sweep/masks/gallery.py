"""Draws every kind of mask, for the manual.

PYTHONPATH=build/full/python:bench python -m sweep.masks.gallery > docs/masks.svg
"""

import itertools
from collections.abc import Iterator

import tilewise

from .kinds import KINDS

LENGTH = 4096
PARTS = 64
SHADES = 4
ACROSS = 5
WIDTH, HEIGHT = 80, 84  # Of one mask with its caption, in parts.


def paths(mask: tilewise.BlockMask) -> Iterator[str]:
    """One for each shade, of a stroke for each run of parts."""
    strokes: dict[int, list[str]] = {shade: [] for shade in range(SHADES + 1)}
    for y, row in enumerate((SHADES * mask.picture(PARTS)[0, 0]).ceil().int().tolist()):
        x = 0
        for shade, run in itertools.groupby(row):
            strokes[shade].append(f"M{x} {y}.5h{(length := len(list(run)))}")
            x += length
    for shade in range(1, SHADES + 1):
        yield f'<path stroke="#1f5fbf" opacity="{shade / SHADES}" d="{"".join(strokes[shade])}"/>'


def main() -> None:
    size = f"{ACROSS * WIDTH} {-(-len(KINDS) // ACROSS) * HEIGHT}"
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" font-family="sans-serif"')
    print('font-size="5.5" text-anchor="middle" shape-rendering="crispEdges">')
    print('<rect width="100%" height="100%" fill="white"/>')
    for n, (name, kind) in enumerate(KINDS.items()):
        mask = tilewise.BlockMask.from_mask_mod(kind(LENGTH, "cpu"), 1, 1, LENGTH, LENGTH, "cpu")
        print(f'<g transform="translate({n % ACROSS * WIDTH + 8} {n // ACROSS * HEIGHT + 6})">')
        print(f'<rect width="{PARTS}" height="{PARTS}" fill="#eef0f3"/>', *paths(mask), sep="")
        print(f'<text x="{PARTS // 2}" y="{PARTS + 8}">{name}, {mask.density:.0%}</text></g>')
    print("</svg>")


if __name__ == "__main__":
    main()
