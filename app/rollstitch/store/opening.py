"""Picks the backend that a location names."""

from pathlib import Path

from rollstitch.store.protocol import Store, UnusableStore
from rollstitch.store.sqlite.store import SqliteStore

_REDIS_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")


def open_store(location: str, waive_durability: bool = False) -> Store:
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return SqliteStore(Path(location).expanduser())
    if scheme not in _REDIS_SCHEMES:
        raise UnusableStore(f"--store has the scheme {scheme}; name a folder, or use {', '.join(_REDIS_SCHEMES)}")
    try:
        from rollstitch.store.redis.store import RedisStore
    except ImportError:
        raise UnusableStore("a Redis store needs the extra: pip install '.[redis]'") from None
    return RedisStore(location, waive_durability)
