"""The files that travel with a job, each as an absolute path."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from snakemake.sourcecache import LocalSourceFile
from snakemake_interface_common.exceptions import WorkflowError

#: A job cannot be submitted from one of these, since its sandbox has its own.
_SYSTEM = {Path(name) for name in ["/", "/dev", "/etc", "/opt", "/run", "/tmp", "/usr", "/usr/local"]}


def absolute(path: Any) -> Path:
    """Keeps links as they are, since the job will use the same path."""
    return Path(os.path.abspath(path))


def members(job: Any) -> list[Any]:
    return list(job.jobs) if job.is_group() else [job]


def _tracked(folder: Path) -> Iterator[Path]:
    if shutil.which("git"):
        line = ["git", "ls-files", "-z", "--recurse-submodules"]
        listed = subprocess.run(line, cwd=folder, capture_output=True, check=False)
        yield from (folder / os.fsdecode(name) for name in listed.stdout.split(b"\0") if name)


def sources(workflow: Any, further: Iterable[str]) -> set[Path]:
    """What Snakemake needs in order to read the workflow again at the host."""
    named = [absolute(path) for path in further]
    for path in named:
        if not path.exists():
            raise WorkflowError(f"--intertie-send names {path}, which does not exist")
    included = [one.get_path_or_uri(secret_free=True) for one in workflow.included if isinstance(one, LocalSourceFile)]
    configs = [*workflow.configfiles, *workflow.overwrite_configfiles]
    found = {*named, *map(absolute, [*included, *configs])}
    beside = absolute(workflow.main_snakefile).parent
    # A result that Git tracks is no source, and may be removed at any moment.
    results = {path for job in workflow.dag.jobs for path in outputs(job)}
    for top in {Path.cwd(), beside.parent if beside.name == "workflow" else beside}:
        found |= {top / "config", top / "workflow"}
        found |= {path for path in _tracked(top) if results.isdisjoint([path, *path.parents])}
    for rule in workflow.rules:
        script = rule.script or rule.notebook
        if script and isinstance(rule.basedir, LocalSourceFile) and "://" not in str(script):
            top = absolute(rule.basedir.get_path_or_uri(secret_free=True))
            path = absolute(top / script)
            folder = next(above for above in path.parents if "{" not in str(above))
            # A script may import those beside it. The folder of the Snakefile holds the data too, so only code is taken.
            is_shared = top.is_relative_to(folder) or Path.cwd().is_relative_to(folder)
            found |= set(folder.glob(f"*{path.suffix}")) if is_shared else {folder}
    return found


def _checkpoints_before(job: Any) -> Iterator[Any]:
    seen, waiting = set(), members(job)
    while waiting:
        for earlier in job.dag.dependencies.get(waiting.pop(), ()):
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
                if earlier.is_checkpoint:
                    yield earlier


def inputs(job: Any, has_checkpoints: bool) -> set[Path]:
    """An input function reads a checkpoint's outputs again at the host, so those travel too."""
    named = [path for one in members(job) for path in one.input]
    named += [path for one in (_checkpoints_before(job) if has_checkpoints else ()) for path in one.output]
    return {absolute(path) for path in named if not path.is_storage and os.path.exists(path)}


def outputs(job: Any) -> dict[Path, bool]:
    """Each with whether it is a folder."""
    named = [path for one in members(job) for path in [*one.output, *one.log, one.benchmark] if path]
    return {absolute(path): bool(path.is_directory) for path in named if not path.is_storage}


def touch(job: Any) -> None:
    """Snakemake compares times, and the host's clock may differ from this machine's."""
    for path, is_folder in outputs(job).items():
        stamped = path / ".snakemake_timestamp" if is_folder else path
        if os.path.lexists(stamped):
            os.utime(stamped, follow_symlinks=False)


def submit_folder(paths: Iterable[Path]) -> Path:
    """The nearest folder that holds the current one and all these paths. The job sees it at its own path."""
    folder = Path.cwd()
    for path in paths:
        folder = Path(os.path.commonpath([folder, path.parent]))
        if folder in _SYSTEM:
            raise WorkflowError(
                f"{path} cannot travel, since only {folder} holds both it and the working folder. Link to it from the "
                f"working folder, or if it is only read, add --intertie-bring {path.parent}"
            )
    return folder
