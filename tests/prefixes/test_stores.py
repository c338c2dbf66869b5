"""The stores' limits, and the races in saving."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from octavo.backends.accelerator import Accelerator
from octavo.core.cache_layout import CacheGroup, CacheLayout
from octavo.core.errors import SettingError
from octavo.core.transfers import Item, Place, TransferOrder
from octavo.runner import stores
from octavo.runner.stores import FolderStore, MemoryStore, check_folder
from octavo.runner.transfers import Transfers

PAGE = np.arange(1000).astype(np.uint8)


def name(number):
    return number.to_bytes(32)


@pytest.mark.parametrize("in_folder", [False, True])
def test_the_least_recently_used_go_first(tmp_path, in_folder):
    store = FolderStore(str(tmp_path), 10_600) if in_folder else MemoryStore(10_600)
    for number in range(30):
        store.put(name(number), number, PAGE + number)
        assert store.renew(name(0), 0) and not store.renew(name(0), 1)
    store.put(name(99), 0, np.zeros(11_000, np.uint8))
    kept = [number for number in range(100) if name(number) in store]
    assert kept == [0, *range(31 - len(kept), 30)] and 9 <= len(kept) <= 10
    note, content = store.get(name(29), len(PAGE))
    assert note == 29 and (content == PAGE + 29).all()


def test_writers_that_share_a_folder_keep_to_one_limit(tmp_path):
    def write(first):
        store = FolderStore(str(tmp_path), 20_000)
        for number in range(first, first + 60):
            store.put(name(number), 0, PAGE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 400, 100)))
    assert 10_000 < sum(path.stat().st_size for path in tmp_path.glob("prefixes/" + "?" * 32 + "*")) <= 20_000


def test_a_file_that_is_finished_while_the_folder_is_measured_is_counted(tmp_path, monkeypatch):
    written, listed, finished = threading.Event(), threading.Event(), threading.Event()
    mark_used, iterdir = stores._mark_used, Path.iterdir

    def pause_after_writing(descriptor):
        mark_used(descriptor)
        written.set()
        listed.wait(60)

    def pause_after_listing(folder):
        paths = list(iterdir(folder))
        listed.set()
        finished.wait(0.3)  # In vain, if the writer waits for the measuring.
        return paths

    first, second = (FolderStore(str(tmp_path), 3_000) for _ in range(2))
    monkeypatch.setattr(stores, "_mark_used", pause_after_writing)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first.put, name(0), 0, PAGE).add_done_callback(lambda _: finished.set())
        assert written.wait(60)
        monkeypatch.setattr(Path, "iterdir", pause_after_listing)
        second.put(name(1), 0, PAGE)
    second.put(name(2), 0, PAGE)
    assert sum(name(number) in second for number in range(3)) == 2


def test_a_link_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "prefixes").symlink_to(tmp_path)
    with pytest.raises(SettingError, match="is a link or another user's"):
        check_folder(str(tmp_path))


def test_a_link_that_replaces_the_folder_later_is_neither_read_nor_written(tmp_path):
    store, folder, elsewhere = FolderStore(str(tmp_path), 10_000), tmp_path / "prefixes", tmp_path / "elsewhere"
    store.put(name(0), 0, PAGE)
    folder.rename(elsewhere)
    folder.symlink_to(elsewhere)
    store.put(name(1), 0, PAGE)
    assert name(0) not in store and not (elsewhere / name(1).hex()).exists()


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_page_that_is_reused_while_it_is_copied_is_not_kept(is_reused):
    copying, told, store, place = threading.Event(), threading.Event(), MemoryStore(1000), Place(False, 0)
    backend = SimpleNamespace(read_cache=lambda *_: (copying.set(), told.wait()))
    transfers = Transfers(backend, None, CacheLayout((CacheGroup(1),), (), 64, 1), [store], b"")
    transfers(TransferOrder(saves=[Item(place, "key")]))
    copying.wait()
    transfers(TransferOrder(reused=[place] * is_reused))
    told.set()
    transfers(TransferOrder(flushes=True, wait_seconds=60))
    transfers.close()
    assert len(store._entries) == (not is_reused)


def test_a_cards_page_is_copied_only_after_the_work_that_was_queued_before_the_order():
    log, store = [], MemoryStore(1000)
    card = mock.Mock(Accelerator, takes_values=True, read_cache=lambda *_: log.append("read"))
    card.mark_steps.side_effect = [partial(log.append, f"waited for {order}") for order in ("first", "second")]
    transfers = Transfers(card, None, CacheLayout((CacheGroup(1),), (), 64, 1), [store], b"")
    transfers(TransferOrder(saves=[Item(Place(False, 0), "key")]))
    transfers(TransferOrder(flushes=True, wait_seconds=60))
    transfers.close()
    assert log == ["waited for first", "read"]
