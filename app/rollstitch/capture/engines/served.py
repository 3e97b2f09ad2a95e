"""The engines that the middleware and the proxy serve."""

from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.engines.sglang.engine import Sglang
from rollstitch.capture.engines.vllm.engine import Vllm

ENGINES: dict[str, Engine] = {"vllm": Vllm(), "sglang": Sglang()}

# Under a rollout's URL each is captured or refused, never passed on, even if the `engine` setting is wrong.
GENERATING_PATHS = {path for each in ENGINES.values() for path in (*each.dialects, *each.other_generating_paths)}
