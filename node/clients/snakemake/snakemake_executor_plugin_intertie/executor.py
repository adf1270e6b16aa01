"""Submits Snakemake's jobs, and brings back what they have written."""

import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import intertie
from snakemake.io import is_flagged
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from snakemake_executor_plugin_intertie import files

_LOGS = Path(".snakemake/intertie_logs")
_LOOK_EVERY_S = 0.5
#: How long the workflow bears with a daemon that has gone. Its jobs run on meanwhile.
_RESTART_WITHIN_S = 300


def _plain(text: str) -> str:
    """A host chooses some words, and a terminal would act on control characters."""
    return "".join(one if one.isprintable() or one in "\n\t" else "?" for one in text)


def _resources(job: Any) -> intertie.Options:
    resources = dict(job.resources.items())
    numbers = {name: value for name, value in resources.items() if isinstance(value, int | float) and value > 0}
    options: intertie.Options = {"cpus": max(1, job.threads), "name": job.name[:60]}
    if "mem_mb" in numbers:
        options["memory"] = f"{int(numbers['mem_mb'])}M"
    if "runtime" in numbers:
        options["time"] = f"{int(numbers['runtime'] * 60)}s"
    if gpus := resources.get("gpu") or resources.get("gpus") or resources.get("nvidia_gpu"):
        if not str(gpus).strip().isdecimal():
            raise WorkflowError(f"rule {job.name} asks for the GPUs {gpus!r}; write their number, such as gpu=1")
        options["gpus"] = int(gpus)
    options["flags"] = shlex.split(str(resources.get("intertie_flags", "")))
    return options


class Executor(RemoteExecutor):
    workflow: Any

    def __post_init__(self) -> None:
        self._settings = self.workflow.executor_settings
        methods = {method.name for method in self.workflow.deployment_settings.deployment_method}
        if methods - {"APPTAINER"}:
            raise WorkflowError(
                "a host cannot build conda environments or load modules for a rule; install the tools into the "
                "environment that runs Snakemake, or bring theirs with --intertie-bring"
            )
        for rule in self.workflow.rules:
            # Without a shared file system, Snakemake deletes such a file when its job fails.
            if any(is_flagged(path, "update") for path in rule.output) and not self.workflow.is_local(rule):
                raise WorkflowError(f"rule {rule.name} updates an output, and must run here; add `localrule: True`")
            has_image = rule.container_img and not self._settings.no_containers and not self.workflow.is_local(rule)
            if has_image and str(rule.script).endswith(".py"):
                raise WorkflowError(
                    f"the script of rule {rule.name} would get your own Python, and not its container's; call it from "
                    "a `shell` rule, or install its packages here and set `container: None` or --intertie-no-containers"
                )
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            # Once the terminal has closed, nobody would fetch the jobs' results.
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        try:
            self._client = intertie.Client()
            self._brought = [intertie.own_environment(), *map(files.absolute, self._settings.bring or ())]
        except intertie.Error as error:
            raise WorkflowError(str(error)) from error
        self._sources = files.sources(self.workflow, self._settings.send or ())
        self._has_checkpoints = any(rule.is_checkpoint for rule in self.workflow.rules)
        # Snakemake's own list lacks the jobs that are being checked, and Ctrl-C must reach those too.
        self._live: dict[str, intertie.Job] = {}
        self._heard = time.monotonic()
        self.next_seconds_between_status_checks = _LOOK_EVERY_S

    def get_python_executable(self) -> str:
        return shlex.quote(sys.executable)

    def get_snakefile(self) -> str:
        return str(files.absolute(self.workflow.main_snakefile))

    def get_job_args(self, job: Any, **kwargs: Any) -> str:
        return f"{super().get_job_args(job)} --cores {max(1, job.threads)}"

    def additional_general_args(self) -> str:
        """Snakemake passes --directory on as it was typed, and the job starts in that folder already."""
        return f"--directory {shlex.quote(str(Path.cwd()))}" if self.workflow.overwrite_workdir else ""

    def _image(self, job: Any) -> str | None:
        images = {one.container_img_url for one in files.members(job)} if not self._settings.no_containers else {None}
        if len(images) > 1:
            raise WorkflowError("the rules of one group must have the same container")
        image = images.pop()
        # A relative path would be read from the submit folder, which may be another.
        return image and re.sub(r"^(oci|docker-archive):(?!/)", lambda kind: f"{kind[0]}{Path.cwd()}/", str(image))

    def _shell_line(self, job: Any, has_image: bool) -> str:
        start = Path.cwd() if self.workflow.overwrite_workdir else self.workflow.workdir_init
        folders = " ".join(shlex.quote(str(folder)) for folder in {start, Path.cwd()})
        line = f"mkdir -p {folders} && cd {shlex.quote(str(start))} && "
        if has_image:
            # The rule's commands must find the image's programs, and not those of Snakemake's environment.
            own = shlex.quote(f"{self._brought[0].resolve()}/bin:")
            line += f'own={own} && case $PATH in *"$own"*) PATH=${{PATH%%"$own"*}}${{PATH#*"$own"}};; esac && '
        # The sandbox is the container already.
        return line + re.sub(r" --deployment-method '?apptainer'?", "", str(self.format_job_exec(job)))

    def _submit(self, job: Any) -> intertie.Job:
        needed = {path for path in self._sources if path.exists()} | files.inputs(job, self._has_checkpoints)
        inputs = sorted(path for path in needed if not any(map(path.is_relative_to, self._brought)))
        outputs = files.outputs(job)
        folder, image, options = files.submit_folder([*inputs, *outputs]), self._image(job), _resources(job)
        # A hidden entry of a folder is written only if a pattern spells it out.
        within = ["", "/**/.*", "/**/.*/**/.*"]
        names = [f"{path.relative_to(folder)}{end}" for path in outputs for end in within[: 3 if outputs[path] else 1]]
        flags = [*shlex.split(self._settings.flags or ""), *options["flags"]]
        options |= {
            "folder": folder,
            "inputs": [path.relative_to(folder) for path in inputs],
            "outputs": names or ["nothing"],
            "bring": self._brought,
            "env": self.envvars(),
            "flags": ["--unchecked", *flags, *(["--no-entrypoint"] if image else [])],
        }
        if image:
            options["image"] = image
        return self._client.submit(["/bin/sh", "-c", self._shell_line(job, bool(image))], **options)

    def run_job(self, job: Any) -> None:
        # Snakemake does this only where the job runs, and a new folder would be merged into the old one.
        for member in files.members(job):
            self.workflow.async_run(member.check_protected_output())
        self.workflow.async_run(job.remove_existing_output())
        try:
            submitted = self._submit(job)
        except (intertie.Error, WorkflowError) as error:
            self.report_job_error(SubmittedJobInfo(job), msg=f"Intertie has refused it: {_plain(str(error))}\n")
            return
        self._live[submitted.id] = submitted
        self.logger.info(f"Job {job.jobid} is Intertie's job {submitted.id[:12]}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=submitted.id))

    def _conclude(self, info: SubmittedJobInfo, submitted: intertie.Job, status: intertie.Status) -> None:
        log = _LOGS / f"{info.job.name}-{submitted.id[:12]}.log"
        if status.raw["started"]:
            logs = submitted.logs()
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text(_plain(logs.stdout + logs.stderr))
            # A job that has failed has its rule's log files too.
            written = submitted.fetch()
        if status.state != "done":
            is_rules_own = status.raw["ending"] == "exited" and "WorkflowError" in (status.reason or "")
            reason = "the rule has failed, and its log says why" if is_rules_own else _plain(status.reason or "")
            words = f"Intertie's job {submitted.id[:12]} is {status.state} at {status.site}: {reason}\n"
            self.report_job_error(info, msg=words, aux_logs=[str(log)] if log.exists() else [])
            return
        aside = [str(path) for path in written if f"intertie-{submitted.id[:12]}" in path.parts]
        if aside:
            self.report_job_error(info, msg=f"These outputs are set aside: {_plain(', '.join(aside[:10]))}\n")
            return
        files.touch(info.job)
        submitted.delete()
        self.report_job_success(info)

    async def check_active_jobs(  # type: ignore[override]
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        for info in active_jobs:
            submitted = self._live[str(info.external_jobid)]
            try:
                status = submitted.status()
                self._heard = time.monotonic()
                if not status.is_over or not self.wait:
                    yield info
                    continue
                self._conclude(info, submitted, status)
            except intertie.Error as error:
                if isinstance(error, intertie.Unreachable) and time.monotonic() - self._heard < _RESTART_WITHIN_S:
                    yield info
                    continue
                self.report_job_error(info, msg=f"Intertie's job {submitted.id[:12]}: {_plain(str(error))}\n")
            del self._live[submitted.id]
        if not active_jobs:
            self._heard = time.monotonic()

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        self.wait = False
        # The newest go first, or they would start in the room that the others leave.
        for submitted in reversed(list(self._live.values())):
            try:
                submitted.cancel()
            except intertie.Error as error:
                self.logger.error(f"Intertie's job {submitted.id[:12]} could not be cancelled: {error}")
