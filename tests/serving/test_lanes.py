"""Work queues only behind work of its own size that is really working."""

import asyncio
import threading

from intarsia.serving.lanes import Lanes, stepping_aside


def test_small_work_passes_large_work_and_work_that_has_stepped_aside():
    lanes = Lanes("test", first_size=10, threads=[1, 1], most_aside=1)
    gate = threading.Event()
    ran = []

    def fetch():
        with stepping_aside():
            return gate.wait(60)

    async def main():
        waiting = [lanes.start(999, lambda: gate.wait(60)), lanes.start(1, fetch)]
        dropped = lanes.start(999, lambda: ran.append("dropped"))
        await asyncio.wait_for(lanes.start(1, lambda: ran.append("small")), 30)
        dropped.cancel()
        await asyncio.sleep(0)
        gate.set()
        assert await asyncio.gather(*waiting) == [True, True]
        await lanes.start(999, lambda: ran.append("large"))

    asyncio.run(main())
    assert ran == ["small", "large"]
