"""Waits for a state of the server, never for a length of time."""

import asyncio


async def until(read, wanted):
    async with asyncio.timeout(30):
        while await read() != wanted:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def metric(http, series):
    lines = (await http.get("/metrics")).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(series))


async def status_of(http, path):
    return (await http.get(path)).status_code
