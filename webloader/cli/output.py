"""What the commands share: their common options, and how they print."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import click

T = TypeVar("T")

_STDOUT = "webloader.stdout"  # in click's context


def _reserve_stdout(context: click.Context, _: click.Parameter, address: str | None) -> str | None:
    """Ray prints the cluster's news there at any time, until the process ends. That would spoil the report."""
    if address:
        context.meta[_STDOUT], sys.stdout = sys.stdout, sys.stderr
    return address


urls_argument = click.argument("urls", nargs=-1, required=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
ray_option = click.option(
    "--ray",
    metavar="ADDRESS",
    callback=_reserve_stdout,
    help="Spread the shards over this Ray cluster: HOST:PORT, or auto.",
)
key_option = click.option(
    "--key",
    type=click.Choice(["first_dot", "last_dot"]),
    default="first_dot",
    show_default=True,
    help="Where a key ends in a member's name.",
)


def plain(text: object) -> str:
    """Names come from shards, so anything that a terminal would act on is written as an escape."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def report(as_json: bool, facts: dict[str, Any], lines: Iterable[str]) -> None:
    text = json.dumps(facts, indent=2) if as_json else "\n".join(map(plain, lines))
    click.echo(text, click.get_current_context().meta.get(_STDOUT))


def warnings(errors: Sequence[object]) -> list[str]:
    lines = [f"warning: {error}" for error in errors[:3]]
    return [*lines, "`webloader check` lists every bad sample."] if lines else []


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(map(plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def progress(items: Iterable[T], label: str, length: int | None = None) -> Iterator[T]:
    hidden = not sys.stderr.isatty()
    with click.progressbar(iter(items), length, label, hidden, show_pos=True, file=sys.stderr) as bar:
        yield from bar


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some(things: Sequence[str]) -> str:
    return ", ".join([*things[:5], *["..."] * (len(things) > 5)])
