"""`webloader check`: decode everything, and list what is bad."""

from __future__ import annotations

import click

from ..errors import SampleError, ShardError
from ..loader.loaders import MultiWebLoader
from .output import counted, json_option, progress, report, urls_argument


@click.command()
@urls_argument
@click.option("--fields", help='Check these fields only, and that every sample has them, as in "jpg;png cls".')
@click.option("--allow-pickle", is_flag=True, help="Load pickled members, which can run code.")
@click.option("--processes", type=click.IntRange(0), help="Decode workers.")
@json_option
def check(urls: tuple[str, ...], fields: str | None, allow_pickle: bool, processes: int | None, as_json: bool) -> int:
    """Decode everything, and list each bad shard and sample.

    Exits with 1 if there is any.
    """
    with MultiWebLoader(
        urls,
        fields=fields,
        decode="rgb8",
        transforms=lambda value: None,  # the values need not travel
        errors="skip",
        max_errors=None,
        allow_pickle=allow_pickle,
        processes=processes,
        world_size=1,
    ) as loader:
        try:
            for _ in progress(loader, "Checking"):
                pass
        except (SampleError, ShardError):
            if loader.stats().samples or not loader.stats().skipped:  # with no good sample at all, the list says why
                raise
        good, skipped = loader.stats().samples, loader.stats().skipped
    errors = [
        {"message": str(error), **{name: getattr(error, name, None) for name in ("url", "offset", "key", "field")}}
        for error in skipped
    ]
    summary = f"{counted(good, 'good sample')}, {counted(len(errors), 'problem')}"
    report(as_json, {"samples": good, "errors": errors}, [*map(str, skipped), summary])
    return 1 if errors else 0
