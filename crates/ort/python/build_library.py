"""Puts the provider's library in the wheel: the one that MILLSTONE_ORT names, or else a release build."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def built(crate: str) -> str:
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    messages = [json.loads(line) for line in subprocess.check_output(command, cwd=crate).splitlines()]
    return str([message for message in messages if "filenames" in message][-1]["filenames"][0])


class Library(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = Path(os.environ.get("MILLSTONE_ORT") or built(self.root))
        build_data["force_include"][str(library)] = f"millstone_ort/{library.name}"
        # The library calls nothing of Python's, so one wheel serves all its versions.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
