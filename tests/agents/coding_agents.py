"""How a model asks each coding agent to run a command, and to hand a task to a sub-agent."""

import json


class ClaudeCode:
    name, program = "Claude Code", "claude"
    side_calls, overflows, status_after_compaction = 0, True, 0

    def command(self, line, folder):
        # It drops the `cd`, and makes the timeout a number.
        return "Bash", {"timeout": "60000", "command": f"cd {folder} && {line}"}

    def delegation(self, task):
        return [lambda _: ("Agent", {"description": "Helps", "prompt": task, "subagent_type": "general-purpose"})]


class Codex:
    name, program = "Codex", "codex"
    side_calls, overflows, status_after_compaction = 0, False, 0

    def command(self, line, folder):
        return "exec_command", {"cmd": line}

    def delegation(self, task):
        def start(request):
            return _in_namespace(request, "spawn_agent"), {"message": task}

        def wait(request):
            started = next(message for message in reversed(request["messages"]) if message["role"] == "tool")
            return _in_namespace(request, "wait_agent"), {"targets": [json.loads(started["content"])["agent_id"]]}

        return [start, wait]


class Opencode:
    name, program = "opencode", "opencode"
    side_calls, overflows, status_after_compaction = 1, True, 1

    def command(self, line, folder):
        return "bash", {"command": line, "description": "Takes a step"}

    def delegation(self, task):
        return [lambda _: ("task", {"description": "Helps", "prompt": task, "subagent_type": "general"})]


def _in_namespace(request, name):
    return next(tool["function"]["name"] for tool in request["tools"] if tool["function"]["name"].endswith(name))


AGENTS = [ClaudeCode(), Codex(), Opencode()]
