"""Opt-in: deletes rollouts, in any state, once nothing has happened to them for long enough."""

import asyncio
import logging
import time

from rollstitch.errors import RollstitchError
from rollstitch.service.service import Service

logger = logging.getLogger(__name__)


async def expire_old_rollouts(service: Service, seconds: float) -> None:
    while True:
        try:
            for run in (await service.runs()).runs:
                if deleted := await service.expire(run.run, time.time() - seconds):
                    logger.info("expired", extra={"run": run.run, "rollouts": deleted})
        except RollstitchError as error:
            logger.warning("retention will try again", extra={"code": error.code})
        await asyncio.sleep(min(60, seconds / 4))
