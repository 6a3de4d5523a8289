"""DistributedDataLoader and H5Dataset."""

import pickle
import sys

import numpy as np
import pytest
import torch
from helpers import frozen

from webloader import DistributedDataLoader, H5Dataset, LoaderError

DATA = np.arange(47 * 6, dtype=np.float64).reshape(47, 2, 3)
BLOCKS = [(0, 12), (12, 24), (24, 36), (36, 47)]


def test_each_rank_has_a_contiguous_block_in_order():
    loader = DistributedDataLoader(DATA, 0, 4, batch_size=5, pin_memory=True)
    for loader.rank, (start, stop) in enumerate(BLOCKS):
        assert (loader.data_range, len(loader), loader.n_iter) == ((start, stop), 3, 3)
        expected = frozen(list(torch.tensor(DATA[start:stop]).split(5)))
        assert frozen(list(loader)) == frozen(list(loader)) == expected
    assert all(batch.is_pinned() == torch.cuda.is_available() for batch in loader)


def test_batches_have_a_batch_axis_and_are_the_users_own():
    batches = list(DistributedDataLoader(DATA, 3, 4))
    assert [batch.shape for batch in batches] == [(1, 2, 3)] * 11
    batches[0].zero_()
    assert DATA[36].all()


def test_set_epoch_moves_a_rank_to_another_block():
    loader = DistributedDataLoader(DATA, 2, 4, batch_size=4, drop_last=True)
    for epoch, block, steps in (1, 3, 2), (2, 0, 3):
        loader.set_epoch(epoch)
        assert (loader.data_range, len(loader)) == (BLOCKS[block], steps)
        assert np.array_equal(torch.cat(list(loader)), DATA[BLOCKS[block][0] :][: 4 * steps])


@pytest.mark.parametrize(
    ("uneven", "steps", "rows"), [("allow", [2, 2, 2, 1], 47), ("pad", [2] * 4, 47), ("drop", [1] * 4, 44)]
)
def test_uneven_evens_the_steps(uneven, steps, rows):
    loaders = [DistributedDataLoader(range(47), rank, 4, batch_size=11, uneven=uneven) for rank in range(4)]
    real = [[batch[: len(batch) - loader.padding].tolist() for batch in loader] for loader in loaders]
    assert list(map(len, real)) == list(map(len, loaders)) == steps
    numbers = [n for batches in real for batch in batches for n in batch]
    assert len(set(numbers)) == len(numbers) == rows


@pytest.mark.parametrize("make", [torch.utils.data.TensorDataset, lambda *columns: list(zip(*columns, strict=True))])
def test_datasets_of_several_fields(make):
    columns = torch.tensor(DATA), torch.arange(47, dtype=torch.int32)
    assert frozen(list(DistributedDataLoader(make(*columns), 1, 4, 12))) == frozen(
        [[column[12:24] for column in columns]]
    )


@pytest.mark.parametrize("rank", [-1, 4])
def test_a_rank_outside_size_is_refused(rank):
    with pytest.raises(ValueError, match=f"rank={rank}"):
        DistributedDataLoader(DATA, rank, 4)
    with pytest.raises(ValueError, match=f"rank={rank}"):
        DistributedDataLoader(DATA, 0, 4).rank = rank


@pytest.fixture
def path(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "x.h5", "w") as file:
        file["data"], file["labels"] = DATA, np.arange(47, dtype=">i2")
    return tmp_path / "x.h5"


@pytest.mark.parametrize("preload", [False, True])
def test_rows_and_slices_lie_within_data_range(path, preload):
    expected = DATA[10:20].clip(70, 100).astype(np.float32)
    with H5Dataset(path, (10, 20), clip=(70, 100)) as dataset:
        if preload:
            dataset.preload(), dataset.close(), path.unlink()
        assert (len(dataset), dataset.shape) == (10, (2, 3))
        for index in 0, -1, np.int64(3), slice(None), slice(7, 99), slice(8, 1, -3), slice(5, 2):
            assert frozen(dataset[index]) == frozen(expected[index])
        with pytest.raises(IndexError):
            dataset[10]


def test_close_releases_the_file_and_pickling_works(path):
    with H5Dataset(path, data_field="labels", dtype=None) as dataset, pickle.loads(pickle.dumps(dataset)) as copy:
        assert frozen(copy[2:4]) == frozen(np.array([2, 3], np.int16))
    pytest.importorskip("h5py").File(path, "w").close()  # which fails while a reader has it open


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_inside_both_loaders(path):
    expected = torch.tensor(DATA).float()
    with H5Dataset(path) as dataset:
        assert torch.equal(torch.cat(list(torch.utils.data.DataLoader(dataset, 5, num_workers=2))), expected)
        assert torch.equal(torch.cat(list(DistributedDataLoader(dataset, 3, 4, 5))), expected[36:])


def test_mistakes_are_named(path, monkeypatch):
    with pytest.raises(LoaderError, match=r"'images'.*\['data', 'labels'\]"):
        H5Dataset(path, data_field="images")
    with pytest.raises(ValueError, match="47 rows"):
        H5Dataset(path, (40, 50))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(LoaderError, match="'hdf5' extra"):
        H5Dataset(path)
