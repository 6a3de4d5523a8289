"""batched_recycle, inner_map and to_tensor_generator."""

import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
from helpers import eventually, frozen, noise

from webloader import batched_recycle, inner_map, to_tensor_generator

preloading = pytest.mark.parametrize("preload_next", [True, False])


@pytest.mark.parametrize(("length", "size"), [(10, 4), (7, 6), (5, 5), (9, 1)])
def test_every_element_comes_once_a_lap_and_never_twice_in_a_batch(length, size):
    batches = list(islice(batched_recycle(np.arange(length, dtype=np.int16), size, seed=0), 20 * length))
    assert all(batch.dtype == np.int16 and len(set(batch)) == len(batch) == size for batch in batches)
    laps = np.concatenate(batches).reshape(-1, length)
    assert (np.sort(laps) == np.arange(length)).all() and len(np.unique(laps, axis=0)) > 10


def test_other_iterables_are_read_once_and_give_lists():
    pairs = list(islice(batched_recycle(zip("abc", range(3), strict=True), 3), 2))
    assert [sorted(batch) for batch in pairs] == [[("a", 0), ("b", 1), ("c", 2)]] * 2
    first, again, other = (next(batched_recycle(range(99), seed=seed)) for seed in (1, 1, 2))
    assert type(first) is list and len(first) == 32 and first == again != other


def test_a_batch_larger_than_the_data_raises_at_the_call():
    with pytest.raises(ValueError, match="batch_size=4 is more than the 3"):
        batched_recycle(range(3), 4)


def test_inner_map_is_lazy():
    calls = []
    mapped = inner_map(lambda n: calls.append(n) or -n, ([n, n + 1] for n in count()))
    assert calls == []
    assert (next(mapped), calls) == ([0, -1], [0, 1])


def test_a_torchvision_transform_over_recycled_arrays(device):
    from torchvision import transforms

    crop = transforms.Compose([transforms.ToPILImage(), transforms.RandomResizedCrop(224), transforms.ToTensor()])
    batches = to_tensor_generator(inner_map(crop, batched_recycle(noise(40, 256, 256, 3))), device)
    found = [(batch.shape, batch.dtype, batch.device.type, 0.4 < batch.mean() < 0.6) for batch in islice(batches, 2)]
    assert found == [((32, 3, 224, 224), torch.float32, device, True)] * 2


@preloading
def test_batches_become_tensors_with_their_axes_in_place(device, preload_next):
    batches = [np.ones((2, 5, 5, 3)), [np.ones(3, np.int16)] * 2, [torch.ones(3).half()] * 2, [1, 2], [[0.5], [1.5]]]
    expected = [
        torch.ones(2, 5, 5, 3),
        torch.ones(2, 3).short(),
        torch.ones(2, 3).half(),
        torch.tensor([1, 2]),
        torch.tensor([[0.5], [1.5]]),
    ]
    assert frozen(list(to_tensor_generator(batches, device, preload_next=preload_next))) == frozen(expected)
    assert next(to_tensor_generator([np.array([0.1])], device, torch.float64, preload_next)).item() == 0.1


@preloading
def test_it_can_be_left_and_taken_up_again_even_if_the_source_reuses_its_buffer(device, preload_next):
    buffer = np.zeros(2, np.float32)
    batches, seen = to_tensor_generator((buffer.__iadd__(1) for _ in range(7)), device, preload_next=preload_next), []
    for batch in batches:
        seen.append(batch)
        if len(seen) == 3:
            break
    assert [batch.tolist() for batch in [*seen, *batches]] == [[n, n] for n in range(1, 8)]


def test_the_next_batch_is_prepared_while_the_consumer_works_and_dropping_it_stops_the_thread():
    threads, made = set(threading.enumerate()), []
    batches = to_tensor_generator(made.append(n) or [n] for n in count())
    assert next(batches).tolist() == [0]
    assert eventually(lambda: made == [0, 1])
    del batches
    assert set(threading.enumerate()) <= threads and made == [0, 1]


def test_an_error_comes_after_the_batches_before_it():
    batches = to_tensor_generator([[1], ["text"]])
    assert next(batches).tolist() == [1]
    with pytest.raises(TypeError, match="batch of str"):
        next(batches)
