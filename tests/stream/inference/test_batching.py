import asyncio

from memetag.stream.inference.batching import Batcher, Limiter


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


def test_a_post_does_not_wait_behind_the_whole_of_another_queue():
    async def main():
        slots, entered = Limiter(1, 100), []

        async def visit(queue):
            with await slots.acquire(1, queue):
                entered.append(queue)
                await asyncio.sleep(0)

        await asyncio.gather(*map(visit, ["downloads"] * 20 + ["partition"]))
        assert entered.index("partition") <= 2

    asyncio.run(main())


def test_the_limiter_bounds_count_and_bytes_and_lets_no_small_post_overtake():
    async def main():
        slots, entered = Limiter(2, 100), {}

        async def enter(size):
            entered[size] = await slots.acquire(size)

        async with asyncio.TaskGroup() as tasks:
            for size in (60, 70, 1, 2):
                tasks.create_task(enter(size))
            await asyncio.sleep(0.02)
            assert list(entered) == [60]
            entered[60].close()
            await asyncio.sleep(0.02)
            assert list(entered) == [60, 70, 1]
            entered[1].close()

    asyncio.run(main())
