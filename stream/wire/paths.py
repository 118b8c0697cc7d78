"""Where a document keeps its fields, as in `upload.media.*.url`. The settings check the syntax."""

from dataclasses import dataclass, field

from pydantic import JsonValue

Item = tuple[int | str, ...]  # the position or key that each * stands for


@dataclass(slots=True)
class Found:
    # None where a list has an item that lacks the field, or where the path does not fit.
    values: dict[Item, JsonValue] = field(default_factory=dict)
    empty_list: bool = False  # the path fits, and the post has nothing there
    left_out: bool = False  # the path takes one item of a list, and others have the field too


class FieldPath:
    def __init__(self, text: str) -> None:
        self._text = text
        self._steps = text.split(".")
        self.list = text[: text.rfind("*") + 1]  # the one that it runs through, if any

    def __str__(self) -> str:
        return self._text

    def at(self, item: Item) -> str:
        """As it reads for one item."""
        keys = iter(item)
        return ".".join(str(next(keys, "*"))[:40] if s == "*" else s for s in self._steps)

    def value(self, document: JsonValue) -> JsonValue:
        """For a path with no *."""
        if len(self._steps) == 1 and isinstance(document, dict):
            return document.get(self._text)
        return self.find(document).values.get(())

    def starts_in(self, document: JsonValue) -> bool:
        """If not, there is nothing to find."""
        return not isinstance(document, dict) or self._steps[0] in document or self._steps[0] == "*"

    def find(self, document: JsonValue) -> Found:
        found = Found()
        if self.starts_in(document):
            self._walk(document, 0, (), found)
        return found

    def _walk(self, node: JsonValue, start: int, item: Item, found: Found) -> None:
        expected = bool(item) and "*" not in self._steps[start:]
        for depth, step in enumerate(self._steps[start:], start + 1):
            if not node:
                found.empty_list |= node in ([], {}) and (step == "*" or step.isdecimal())
                node = None
                break
            if step == "*" and isinstance(node, list | dict):
                for key, each in enumerate(node) if isinstance(node, list) else node.items():
                    self._walk(each, depth, (*item, key), found)
                return
            if isinstance(node, dict):
                node = node.get(step)
            elif isinstance(node, list) and step.isdecimal():
                others = (each for at, each in enumerate(node) if at != int(step))
                found.left_out |= any(self._has(other, depth) for other in others)
                node, expected = node[int(step)] if int(step) < len(node) else None, True
            else:
                node, expected = None, depth > 1
        if node not in (None, ""):
            found.values[item] = node
        elif expected:
            found.values[item] = None

    def _has(self, node: JsonValue, start: int) -> bool:
        found = Found()
        self._walk(node, start, (), found)
        return any(found.values.values())
