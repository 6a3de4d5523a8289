"""What differs between releases in the order of an epoch.

An epoch is finished by the rules that it began with, so a state resumes bit for bit in any later release.
"""

from typing import NamedTuple


class Rules(NamedTuple):
    version: int  # of the state format that came with them
    all_streams_read_leftovers: bool = False  # every stream takes some samples of each shard that the deal leaves over
    keep_last_sample: bool = True  # of a shard that lacks only its end mark, if errors are skipped
    vary_padding: bool = True  # each batch after a stream's end repeats other samples
    streams_outlive_epoch: bool = True  # otherwise the next epoch has one for each rank
    exact_shares: bool = True  # a mix's weights are rounded to a cycle that whole numbers can hold
    one_stream_keeps_buckets: bool = True  # short ones, under "drop", on several ranks as on one
    wildcards_fail_early: bool = True  # in a sorted shard, a sample that lacks a `*` field does not wait for its end


_SECOND = Rules(2, exact_shares=False, one_stream_keeps_buckets=False, wildcards_fail_early=False)
_FIRST = _SECOND._replace(
    version=1, all_streams_read_leftovers=True, keep_last_sample=False, vary_padding=False, streams_outlive_epoch=False
)
RULES = {1: _FIRST, 2: _SECOND, 3: Rules(3), 4: Rules(4)}
CURRENT = RULES[max(RULES)]
