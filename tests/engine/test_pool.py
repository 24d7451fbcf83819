import threading
from dataclasses import dataclass

import msgspec
import pytest

from ckpt.core.errors import UsageError
from ckpt.core.reading.blobs import MemoryBlob, Payload
from ckpt.core.text import MiB
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import PayloadName, Receipt
from ckpt.engine.resources import Resources


@dataclass
class Unit:
    work: object
    memory: int = 0
    nbytes: int = 10

    def run(self, context, advance):
        self.work(advance)
        advance(self.nbytes)
        return Receipt([self.memory])


def test_units_run_side_by_side_and_report_their_progress():
    meeting = threading.Barrier(3, timeout=30)
    units = {index: Unit(lambda _: meeting.wait(), memory=index) for index in range(3)}
    progress = []
    receipts = run_units(units, Resources(workers=3), lambda *counts: progress.append(counts))
    assert {index: receipt.crcs for index, receipt in receipts.items()} == {0: [0], 1: [1], 2: [2]}
    assert progress == [(0, 30), (10, 30), (20, 30), (30, 30)]


def test_no_more_run_at_once_than_the_budget_holds():
    running = threading.Lock()

    def work(advance):
        assert running.acquire(blocking=False)
        threading.Event().wait(0.01)
        running.release()

    units = {index: Unit(work, memory=150 * MiB) for index in range(6)}
    assert len(run_units(units, Resources(256 * MiB, workers=4))) == 6
    with pytest.raises(UsageError, match="Raise --memory"):
        run_units(units, Resources(100 * MiB))


def test_a_failure_is_raised_after_the_others_have_stopped():
    meeting = threading.Barrier(2, timeout=30)
    events = []

    def fail(advance):
        meeting.wait()
        raise ZeroDivisionError("by the test")

    def work_until_stopped(advance):
        meeting.wait()
        try:
            while True:
                advance(0)
        finally:
            events.append("stopped")

    units = {0: Unit(fail), 1: Unit(work_until_stopped), 2: Unit(lambda _: events.append("started"))}
    with pytest.raises(ZeroDivisionError, match="by the test"):
        run_units(units, Resources(workers=2))
    assert events == ["stopped"]


def test_a_receipt_can_name_a_source_file_that_is_not_utf_8():
    payload = Payload(MemoryBlob(b"", "caf\udce9.pt"), 0, 0, 0, "caf\udce9.pt")
    receipt = Receipt(unsettled=[(PayloadName.of(payload), [(0, 1, 2)])])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(receipt), type=Receipt) == receipt
