"""Lists the commands and options that exist, from the structs themselves, and those that one command uses."""

from functools import cache

from msgspec import NODEFAULT, Struct, inspect

from headrace.protocol.cells import Write


def _members(kind):
    return kind.types if isinstance(kind, inspect.UnionType) else (kind,)


def _default(field):
    return field.default if field.default_factory is NODEFAULT else field.default_factory()


@cache
def _fields(struct):
    return () if struct is Write else inspect.type_info(struct).fields  # a write has values, not options


def all_options(struct):
    """Such as "Take", "Take.poll", "Take.until=step" and "Ranks.peer"."""
    yield struct.__name__
    for field in _fields(struct):
        yield (name := f"{struct.__name__}.{field.name}")
        for kind in _members(field.type):
            if isinstance(kind, inspect.StructType):
                yield from all_options(kind.cls)
            elif isinstance(kind, inspect.LiteralType):
                yield from (f"{name}={value}" for value in kind.values if value != _default(field))


def options_of(command):
    """A field counts only if it has another value than its default."""
    yield (struct := type(command)).__name__
    for field in _fields(struct):
        if (value := getattr(command, field.name)) != _default(field):
            yield (name := f"{struct.__name__}.{field.name}")
            if isinstance(value, Struct):
                yield from options_of(value)
            elif isinstance(value, str):
                yield f"{name}={value}"
