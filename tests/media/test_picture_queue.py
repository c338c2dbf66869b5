"""Requests take turns to have their pictures read, within one bound on their pixels."""

import asyncio
from types import SimpleNamespace

from octavo.api.pictures import PictureOptions
from octavo.media.decoders import MAX_DECODERS
from octavo.server.admission import Cost, Queue
from octavo.server.picture_queue import MAX_PIXEL_BYTES, PictureQueue
from octavo.text.picture_marks import Attachment


class Intake:
    """Each source is its picture's size in bytes. `log` has the name of the request for each that has been read."""

    def __init__(self):
        self.log = []

    async def read_async(self, attachments, options):
        for size, name in attachments:
            await asyncio.sleep(0)
            self.log.append(name)
            yield SimpleNamespace(num_bytes=size)

    async def request(self, queue, name, *sizes):
        with queue.admitting() as ticket:
            await queue.read(self, [Attachment(size, name) for size in sizes], PictureOptions("messages"), ticket)
            self.log.append(f"{name} ends")


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


def test_a_newcomer_waits_for_one_picture_of_each_long_request():
    async def main():
        longs = [intake.request(queue, "long", *[1] * 50) for _ in range(MAX_DECODERS)]
        await asyncio.gather(*longs, intake.request(queue, "short", 1))

    intake, queue = Intake(), PictureQueue()
    asyncio.run(main())
    assert intake.log.index("short") <= 2 * MAX_DECODERS


def test_pixels_count_as_they_are_read_and_every_request_ends():
    async def main():
        requests = [intake.request(queue, str(number), *[MAX_PIXEL_BYTES // 16] * 8) for number in range(20)]
        await asyncio.wait_for(asyncio.gather(*requests), 60)

    intake, queue = Intake(), PictureQueue()
    asyncio.run(main())
    held = most = 0
    for entry in intake.log:
        held += -8 if entry.endswith("ends") else 1
        most = max(most, held)
    assert held == 0 and 16 <= most <= 16 + MAX_DECODERS + 8


def test_pictures_wait_while_open_jobs_hold_too_many_but_never_for_one_job():
    async def main():
        queue, intake, huge = Queue(9, 9, 9, int), Intake(), Cost(1, 1, 1, 1, 0, 2 * MAX_PIXEL_BYTES)
        with queue.holding(huge):
            await asyncio.wait_for(intake.request(queue.pictures, "first", 1), 60)
            with queue.holding(huge):
                waiting = asyncio.create_task(intake.request(queue.pictures, "second", 1))
                await queue.pictures.read(intake, [Attachment(0, "counted")], PictureOptions("messages"))
                await settle()
                assert intake.log == ["first", "first ends", "counted"]
            await asyncio.wait_for(waiting, 60)

    asyncio.run(main())
