"""A Dockerfile, replayed in folders in place of layers."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.deploy.compose import ROOT

# The image's own folders. Every other path is the base image's, for which this machine stands in.
OWN_PATHS = re.compile(r"(?<![\w/])(?=/(?:src|opt|data|run/metrics)\b)")


@dataclass
class Stage:
    root: Path
    workdir: Path
    env: dict
    user: str = "root"
    entrypoint: list = field(default_factory=list)
    healthcheck: list = field(default_factory=list)

    def rebase(self, text):
        return OWN_PATHS.sub(str(self.root), text)


def instructions(dockerfile):
    lines = dockerfile.read_text().replace("\\\n", " ").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def build(dockerfile, folder):
    """The last stage. Each stage starts empty at the same path, as in Docker, since a venv records where it lies."""
    context = _context(folder / "context")
    root, name = folder / "root", None
    for instruction, text in instructions(dockerfile):
        if instruction == "FROM":
            if name:
                root.rename(folder / name)
            name = text.partition(" AS ")[2]
            root.mkdir()
            stage = Stage(root, root, {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"})
        else:
            _apply(stage, instruction, text, context)
    return stage


def _context(folder):
    """What .dockerignore lets through."""
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        _copy(ROOT / name, folder / name)
    return folder


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy(source, target)


def _apply(stage, instruction, text, context):
    match instruction, shlex.split(text):
        case "WORKDIR", [path]:
            stage.workdir = Path(stage.rebase(path))
            stage.workdir.mkdir()
        case "COPY", [origin, source, target] if origin.startswith("--from="):
            earlier = stage.root.with_name(origin.removeprefix("--from="))
            _copy(earlier / source.lstrip("/"), Path(stage.rebase(target)))
        case "COPY", [*sources, target]:
            for source in sources:
                _copy(context / source, copy := stage.workdir / stage.rebase(target))
                if os.access(copy, os.X_OK) and copy.is_file():  # A script, which names the image's folders.
                    copy.write_text(stage.rebase(copy.read_text()))
        case "RUN", _:
            # Only root may give a folder away.
            script = re.sub(r"--owner \d+ --group \d+", "", stage.rebase(text))
            subprocess.run(script, shell=True, cwd=stage.workdir, env=os.environ | stage.env, check=True)
        case "ENV", pairs:
            for name, value in (stage.rebase(pair).split("=", 1) for pair in pairs):
                stage.env[name] = Template(value).substitute(stage.env)
        case "USER", [user]:
            stage.user = user
        case "ENTRYPOINT", _:
            stage.entrypoint = json.loads(text)
        case "HEALTHCHECK", _:
            stage.healthcheck = json.loads(text.partition(" CMD ")[2])
        case _:
            assert instruction == "EXPOSE", f"{instruction} is not replayed"
