import threading

from hypothesis import given
from hypothesis import strategies as st

from hst_jax.parallel import read_ahead, work_behind

LARGE = 10**8
sizes = st.lists(st.sampled_from([1, 1, 10**7, LARGE]), max_size=40)


@given(sizes)
def test_reading_keeps_the_order_and_never_runs_past_a_large_item(sizes):
    made, seen = [], []
    for size in read_ahead((made.append(size) or size for size in sizes), int):
        seen.append(size)
        assert len(made) - len(seen) < (1 if LARGE in seen else 16)
    assert seen == sizes


@given(sizes)
def test_work_keeps_the_order_and_a_large_item_is_alone(sizes):
    done = []

    def work(number):
        if sizes[number] == LARGE:
            assert len(done) == number
            assert threading.current_thread() is threading.main_thread()
        return number

    for number in work_behind(work, range(len(sizes)), sizes.__getitem__):
        done.append(number)
    assert done == list(range(len(sizes)))
