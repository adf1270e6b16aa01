"""Runs a workflow's jobs in an Intertie federation, with no shared file system."""

from dataclasses import dataclass, field
from typing import Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_intertie.executor import Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]


# Snakemake makes flags of these fields, and understands their types only when they are written with Optional.
@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    bring: Optional[list[str]] = field(  # noqa: UP045
        default=None,
        metadata={"help": "Folders that each job sees read-only at their own paths", "nargs": "+", "type": str},
    )
    send: Optional[list[str]] = field(  # noqa: UP045
        default=None,
        metadata={"help": "Further files or folders that the Snakefile reads", "nargs": "+", "type": str},
    )
    flags: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "Further flags of `intertie submit`, such as '--vo atlas'"}
    )
    no_containers: bool = field(default=False, metadata={"help": "Ignore the rules' containers"})


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=True,
    can_transfer_local_files=True,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
    pass_envvar_declarations_to_cmd=False,
)
