"""A folder that workers share: bundles that never change, and one file that points at them.

    registry.json     the pointers and their history, replaced whole
    bundles/NAME/     a bundle

Readers take no lock and write nothing, so workers can mount the folder read-only.
"""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from memetag.models.bundles.bundle import CARD, DEFAULT, MANIFEST, Bundle
from memetag.models.errors import BundleError, SetupError, first_problem
from memetag.models.post import Timestamp
from memetag.models.settings import ModelSettings

log = logging.getLogger(__name__)

_STATE = "registry.json"
_LOCK_SECONDS = 120

_Name = Annotated[str, Field(pattern=r"^[^/\\\x00]*-[0-9a-f]{6}$")]  # it names a folder
Action = Literal["add", "promote", "force", "rollback", "shadow", "unshadow"]


class Event(BaseModel):
    at: Timestamp
    action: Action
    bundle: str


class State(BaseModel):
    format_version: Literal[1] = 1
    current: _Name | None = None
    shadow: _Name | None = None
    earlier: list[_Name] = []  # what was current before; a rollback takes the last
    bundles: dict[_Name, str] = {}  # the sha256 of each one's manifest, which covers its weights
    history: list[Event] = []

    def note(self, action: Action, bundle: str) -> None:
        self.history.append(Event(at=datetime.now(UTC), action=action, bundle=bundle))

    def make_current(self, action: Action, bundle: str) -> None:
        self.current, self.shadow = bundle, None if self.shadow == bundle else self.shadow
        self.note(action, bundle)


class Registry:
    def __init__(self, root: Path) -> None:
        self.root = root

    def state(self) -> State:
        """One small read. An empty folder is an empty registry, and a missing one is an error."""
        file = self.root / _STATE
        try:
            names = {entry.name for entry in self.root.iterdir()}
            if MANIFEST in names:
                raise SetupError(f"{self.root} is a bundle, not a registry: give it as --model.")
            return State.model_validate_json(file.read_bytes()) if _STATE in names else State()
        except OSError as error:
            raise SetupError(
                f"Cannot read the registry {self.root} ({error.strerror}): check --registry. "
                "An empty folder starts one."
            ) from error
        except ValidationError as error:
            raise SetupError(
                f"{file} is damaged or from a later memetag ({first_problem(error)}): "
                "restore it, or upgrade."
            ) from error

    def start(self) -> State:
        """Like `state`, but a missing folder is made."""
        if not self.root.exists():
            log.warning("Starting a new registry in %s.", self.root)
            try:
                self.root.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SetupError(f"Cannot make {self.root} ({error.strerror}).") from error
        return self.state()

    def folder(self, name: str) -> Path:
        return self.root / "bundles" / name

    def open(self, name: str) -> Bundle:
        """Raises BundleError unless it is, byte for byte, what was added."""
        known = self.state().bundles
        if name not in known:
            raise BundleError(f"{self.root} has no bundle {name}: see `memetag models list`.")
        bundle = Bundle.open(self.folder(name))
        if _checksum(bundle) != known[name]:
            raise BundleError(f"{self.folder(name)} has changed since it was added: add it again.")
        return bundle

    def current(self) -> Bundle:
        """Until the first promotion, the bundle that ships."""
        if name := self.state().current:
            return self.open(name)
        log.warning("Nothing is promoted in %s yet, so the default bundle is current.", self.root)
        return Bundle.open()

    def find(self, bundle: str) -> Path:
        """The folder of a bundle that is given by its name here, or by its own folder."""
        if self.root.exists() and bundle in self.state().bundles:
            self.open(bundle)
            return self.folder(bundle)
        if os.path.exists(bundle):  # noqa: PTH110 (Path.exists raises on a name too long)
            return Path(bundle)
        if bundle == "default":
            return DEFAULT
        raise BundleError(f"{bundle} is neither a folder nor a name in `memetag models list`.")

    def add(self, source: Path) -> str:
        """Copy a bundle in, and give its name. Adding it again mends a damaged copy."""
        bundle = Bundle.open(source)
        if set(bundle.name) & set("/\\\0"):
            raise BundleError(f"The name in {source / MANIFEST} cannot be a folder's: change it.")
        self.start()
        with self._changing() as state:
            self._copy(state, bundle, source)
        return bundle.name

    def promote(self, name: str, *, replacing: str | None, forced: bool = False) -> None:
        """`replacing` is the `State.current` that the candidate was compared with."""
        with self._changing() as state:
            self.open(name)
            if state.current != replacing:
                raise SetupError(f"{state.current} became current meanwhile: promote again.")
            if state.current == name:
                return
            # The first rollback must find what the workers ran, even after an upgrade.
            if (before := state.current or self._copy(state, Bundle.open(), DEFAULT)) != name:
                state.earlier.append(before)
            state.make_current("force" if forced else "promote", name)

    def rollback(self) -> str:
        """Undo the last promotion that still stands, and give the bundle that is now current."""
        with self._changing() as state:
            if not state.earlier:
                raise SetupError(f"{self.root} has no promotion to roll back.")
            name = state.earlier.pop()
            self.open(name)
            state.make_current("rollback", name)
        return name

    def set_shadow(self, name: str | None) -> None:
        with self._changing() as state:
            if name:
                self.open(name)
                if name == state.current:
                    raise SetupError(f"{name} is current: shadow another bundle.")
                state.note("shadow", name)
            elif state.shadow:
                state.note("unshadow", state.shadow)
            state.shadow = name

    def _copy(self, state: State, bundle: Bundle, source: Path) -> str:
        folder = self.folder(bundle.name)
        if bundle.name in state.bundles:
            try:
                held = self.open(bundle.name)
            except BundleError as error:
                log.warning("Replacing a damaged copy: %s", error)
            else:
                if held.digest != bundle.digest:
                    raise BundleError(f"Another bundle is named {bundle.name}: rename this one.")
                return bundle.name
        card = source / CARD
        bundle.save(folder, card.read_text("utf-8", errors="replace") if card.exists() else "")
        for file in folder.iterdir():
            _flush(file)
        state.bundles[bundle.name] = _checksum(bundle)
        state.note("add", bundle.name)
        return bundle.name

    @contextmanager
    def _changing(self) -> Iterator[State]:
        """The state, which is written back unless the block raises."""
        try:
            self.state()  # before the lock, which would make a mistyped folder
            with FileLock(self.root / ".lock", timeout=_LOCK_SECONDS):
                state = self.state()
                yield state
                draft = self.root / f".{_STATE}.new"
                draft.write_text(f"{state.model_dump_json(indent=2)}\n", encoding="utf-8")
                _flush(draft)
                draft.replace(self.root / _STATE)
        except OSError as error:
            cause = error.strerror or error
            raise SetupError(f"Cannot change the registry {self.root} ({cause}).") from error


def chosen_bundle(settings: ModelSettings) -> Bundle:
    """--model, or else the registry's current bundle, or else the one that ships."""
    if not settings.registry:
        return Bundle.open(settings.model)
    registry = Registry(settings.registry)
    return Bundle.open(registry.find(str(settings.model))) if settings.model else registry.current()


def _checksum(bundle: Bundle) -> str:
    return hashlib.sha256(bundle.written).hexdigest()


def _flush(file: Path) -> None:
    """So that a power cut cannot leave a pointer to what was never written."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
