"""What happens to those who treat a loader as a DataLoader or as a dataset."""

import inspect
import sys
import traceback

import pytest
from helpers import SAMPLE, labels, run
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from webloader import LoaderError, MultiWebLoader, WebLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")

OPTIONS = {"fields": "cls", "batch_size": 10}


class Wrapped(IterableDataset):
    def __init__(self, get_loader):
        self.get_loader = get_loader

    def __iter__(self):
        return iter(self.get_loader())


def through_dataloader(get_loader, workers):
    context = "fork" if workers else None
    try:
        return labels(DataLoader(Wrapped(get_loader), None, num_workers=workers, multiprocessing_context=context))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the iterator, and so keep its workers alive
        raise


@pytest.mark.parametrize(
    ("habit", "remedy"), [("num_workers", "processes"), ("drop_last", "partial_batches"), ("collate_fn", "collate")]
)
def test_dataloaders_arguments_name_ours(habit, remedy):
    with pytest.raises(TypeError, match=rf"{habit} is DataLoader's.*\b{remedy}\b"):
        MultiWebLoader(SAMPLE, **{habit: 1})
    assert remedy in inspect.signature(MultiWebLoader).parameters


def test_a_subclass_may_take_dataloaders_arguments():
    class Mine(MultiWebLoader):
        def __init__(self, urls, num_workers):
            super().__init__(urls, processes=num_workers)

    assert len(list(Mine(SAMPLE, num_workers=0))) == 90


def test_a_loader_as_a_dataset_names_the_right_call():
    with pytest.raises(TypeError, match=r"for batch in loader.*webloader\.huggingface\.Trainer"):
        list(DataLoader(WebLoader(SAMPLE, 5)))


def test_dataloaders_workers_may_not_repeat_the_data(shards):
    inherited = WebLoader(shards, world_size=1, **OPTIONS)
    for get_loader in lambda: inherited, lambda: WebLoader(shards, **OPTIONS):
        with pytest.raises(LoaderError, match=r"2 workers.*Iterate the loader itself"):
            through_dataloader(get_loader, 2)
    shuffled = WebLoader(shards, shuffle=10, **OPTIONS)
    with pytest.raises(LoaderError, match="every epoch would repeat the first"):
        through_dataloader(lambda: shuffled, 1)
    assert through_dataloader(lambda: inherited, 1) == through_dataloader(lambda: inherited, 0) == list(range(100))


def test_dataloaders_workers_may_each_build_a_loader_for_their_share(shards):
    def own_share():
        return WebLoader(shards, rank=get_worker_info().id, world_size=2, uneven="allow", **OPTIONS)

    assert sorted(through_dataloader(own_share, 2)) == list(range(100))


def test_no_trainer_is_imported_and_a_missing_one_names_its_extra():
    code = """if True:
        import sys, webloader, webloader.lightning
        print({"torch", "lightning", "accelerate", "transformers", "timm"} & set(sys.modules))
        sys.modules["transformers"] = None
        import webloader.huggingface
    """
    result = run(sys.executable, "-c", code, check=False)
    assert result.stdout == "set()\n" and "pip install '.[huggingface]'" in result.stderr
