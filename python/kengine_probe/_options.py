from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args, get_origin, overload

from kengine_probe import _wit
from kengine_probe._guards import converter, integer

T = TypeVar("T")


@dataclass(frozen=True)
class Recording:
    """An earlier run that the user names."""

    _option: str

    def item_count(self) -> int:
        return int(_wit.recordings.item_count(self._option))

    def tokens(self, item: int) -> list[int] | None:
        tokens: list[int] | None = _wit.recordings.tokens(self._option, integer(item))
        return tokens

    def row(self, item: int, tensor: str, position: int) -> list[float] | None:
        """Of a tensor such as `layers.3.moe_in`. None if it is not recorded."""
        found = _wit.recordings.read(self._option, integer(item), str(tensor), integer(position), 1)
        return list(found.values) if found and found.positions else None


_SINGLE = {bool: "Boolean", int: "Integer", float: "Number", str: "Text", bytes: "File", Recording: "Recording"}
_LISTS = {int: "Integers", float: "Numbers", str: "Texts"}


class Option(Generic[T]):
    """A class attribute that the user sets with `--set PROBE.KEY=VALUE`, and that reads as its value.

    `kind` is bool, int, float, str, a list of one of the last three, bytes for a file's contents, or `Recording`.
    Without a default the option is required. With `per_pass` an item may set it: read it with `Pass.option`.
    """

    @overload
    def __init__(self, kind: type[T], help: str, *, choices: Sequence[str] = (), per_pass: bool = False) -> None: ...

    @overload
    def __init__(
        self: "Option[T | None]",
        kind: type[T],
        help: str,
        *,
        default: None,
        choices: Sequence[str] = (),
        per_pass: bool = False,
    ) -> None: ...

    @overload
    def __init__(
        self, kind: type[T], help: str, *, default: T, choices: Sequence[str] = (), per_pass: bool = False
    ) -> None: ...

    def __init__(
        self, kind: Any, help: str, *, default: Any = ..., choices: Sequence[str] = (), per_pass: bool = False
    ) -> None:
        name = _LISTS.get(get_args(kind)[0]) if get_origin(kind) is list else _SINGLE.get(kind)
        if name is None:
            raise TypeError(f"an option cannot be of the kind {kind}")
        default = default if default is None or default is ... else converter(kind, signed=True)(default)
        self._kind, self._help, self._default, self._choices, self._per_pass = name, help, default, choices, per_pass

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute, self._key = attribute, attribute.strip("_").replace("_", "-")

    @overload
    def __get__(self, probe: None, owner: type) -> "Option[T]": ...

    @overload
    def __get__(self, probe: object, owner: type) -> T: ...

    def __get__(self, probe: object, owner: type) -> Any:
        if probe is None:
            return self
        if self._attribute not in vars(probe):
            raise AttributeError(f"the option {self._key} has no value before configure")
        return vars(probe)[self._attribute]

    def __set__(self, probe: object, value: T) -> None:
        """What is set on an instance between runs is the user's value for the next ones."""
        vars(probe)[self._attribute] = value
        if not vars(probe).get("_is_running"):
            vars(probe)["_given"] = vars(probe).get("_given", {}) | {self._key: value}

    def _spec(self) -> Any:
        types, default = _wit.types, self._default
        fallback = None if default in (None, ...) else getattr(types, f"Value_{self._kind}")(default)
        kind = types.OptionKind[self._kind.upper()]
        return types.OptionSpec(self._key, self._help, kind, fallback, default is ..., [*self._choices], self._per_pass)

    def _read(self, source: Any) -> Any:
        value = source.get_option(self._key)
        if value is None:
            return None
        if self._kind == "File":
            return source.read_file(self._key)
        return Recording(self._key) if self._kind == "Recording" else value.value


class Pass:
    """One walk over an item. Unlike what other hooks are lent, it can be kept."""

    def __init__(self, handle: Any, options: Sequence[Option[Any]]) -> None:
        #: The number in `Row.pass_`.
        self.index: int = handle.index()
        self.item: int = handle.item()
        self.item_id: str = handle.item_id()
        #: "free" if the model chooses the tokens after the prompt, and "forced" if the input does.
        self.kind: str = handle.kind()
        self.prompt_length: int = handle.prompt_length()
        #: Those known so far.
        self.tokens: list[int] = handle.tokens()
        self.labels: dict[str, str] = dict(handle.labels())
        self._values = {option: option._read(handle) for option in options if option._per_pass}

    def option(self, option: Option[T]) -> T:
        """The item's own value of a `per_pass` option, or else the run's: `walk.option(MyProbe.size)`."""
        if option not in self._values:
            raise ValueError("Pass.option takes an option of the class that is declared per_pass")
        value: T = self._values[option]
        return value
