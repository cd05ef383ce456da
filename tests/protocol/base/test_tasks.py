import asyncio

from protocol.base.tasks import cancel, in_background


async def test_a_background_task_that_fails_is_reported_and_one_that_is_cancelled_is_not(caplog):
    async def fail():
        raise OSError("no space")

    await cancel(in_background("the sleeper", asyncio.sleep(60)))
    await asyncio.wait([in_background("the chain", fail())])
    [record] = caplog.records
    assert "the chain has stopped" in record.getMessage() and "no space" in caplog.text
