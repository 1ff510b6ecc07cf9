"""The names of ShapeNetPart's parts, whose files contain only indices."""

from collections.abc import Sequence

# "other" is a part that covers several things: cables and yokes, or aprons and cabinets.
_PART_NAMES = {
    "Airplane": "body wing tail engine",
    "Bag": "handle body",
    "Cap": "crown brim",
    "Car": "roof hood wheel body",
    "Chair": "back seat leg arm",
    "Earphone": "earcup headband other",
    "Guitar": "head neck body",
    "Knife": "blade handle",
    "Lamp": "base shade canopy pole",
    "Laptop": "keyboard screen",
    "Motorbike": "tank seat wheel handlebar light frame",
    "Mug": "handle body",
    "Pistol": "barrel grip trigger",
    "Rocket": "body fin nose",
    "Skateboard": "wheel deck truck",
    "Table": "top leg other",
}


def get_part_names(class_names: Sequence[str], parts_per_class: Sequence[int]) -> list[str]:
    """Return `"<index> <category> <part>"` for each part, without `<part>` if it is unknown.

    Args:
        class_names: The name of each category.
        parts_per_class: The number of parts of each category. Part indices are consecutive.
    """
    names = []
    for category, part_count in zip(class_names, parts_per_class, strict=False):
        parts = _PART_NAMES.get(category, "").split()
        is_known = len(parts) == part_count
        names += [f"{category} {part}" for part in parts] if is_known else [category] * part_count
    return [f"{index} {name}" for index, name in enumerate(names)]
