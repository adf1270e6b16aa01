"""Submit and follow jobs in an Intertie federation."""

from intertie._client import Client, Job, Logs, Status, Verdict
from intertie._connection import Error, Unreachable
from intertie._executor import Executor, JobError
from intertie._options import Options, own_environment

__all__ = [
    "Client",
    "Error",
    "Executor",
    "Job",
    "JobError",
    "Logs",
    "Options",
    "Status",
    "Unreachable",
    "Verdict",
    "own_environment",
]
