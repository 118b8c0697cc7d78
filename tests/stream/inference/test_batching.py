import asyncio

from memetag.stream.inference.batching import Batcher, Room


def test_a_batch_goes_when_it_is_full_or_has_waited():
    async def main():
        patient, prompt = Batcher(3, wait=3600), Batcher(3, wait=0.01)
        futures = [patient.ask(n) for n in range(4)] + [prompt.ask("alone")]
        assert [request.item for request in await patient.take()] == [0, 1, 2]
        assert [request.item for request in await prompt.take()] == ["alone"]

        waiting = asyncio.create_task(patient.take())
        await asyncio.sleep(0.02)
        assert waiting.cancel()
        futures += [patient.ask(4), patient.ask(5)]
        futures[-1].cancel()
        assert [request.item for request in await patient.take()] == [3, 4]

    asyncio.run(main())


def test_a_post_does_not_wait_behind_the_whole_of_another_line():
    async def main():
        room, entered = Room(1, 100), []

        async def visit(line):
            await room.enter(1, line)
            entered.append(line)
            await asyncio.sleep(0)
            room.leave(1)

        await asyncio.gather(*map(visit, ["downloads"] * 20 + ["partition"]))
        assert entered.index("partition") <= 2

    asyncio.run(main())


def test_the_room_bounds_count_and_bytes_and_lets_no_small_post_overtake():
    async def main():
        room, entered = Room(2, 100), []

        async def enter(size):
            await room.enter(size)
            entered.append(size)

        async with asyncio.TaskGroup() as tasks:
            for size in (60, 70, 1, 2):
                tasks.create_task(enter(size))
            await asyncio.sleep(0.02)
            assert entered == [60]
            room.leave(60)
            await asyncio.sleep(0.02)
            assert entered == [60, 70, 1]
            room.leave(1)

    asyncio.run(main())
