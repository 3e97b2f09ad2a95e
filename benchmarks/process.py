"""A server in a process of its own, on a free loopback port, stopped cleanly when its block ends."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    pid: int

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def peak_memory(self) -> int:
        """The most bytes resident since the last reset."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


@contextmanager
def running(module: str, *arguments: str) -> Iterator[Server]:
    """Runs a module whose first line of output ends with its URL."""
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY) as process:
        try:
            announced = re.search(r"http://\S+", process.stdout.readline())
            if not announced:
                raise RuntimeError(f"`{' '.join(command)}` did not start; its error is above")
            yield Server(announced[0], process.pid)
        finally:
            process.terminate()


def serving(store: Path) -> AbstractContextManager[Server]:
    return running(
        "rollstitch", "serve", "--host", "127.0.0.1", "--port", "0", "--store", str(store), "--log-level", "warning"
    )
