"""Runs a HyperQueue server and one worker of two cores, with their state in the folder that is the first argument.

Each line of standard input is a number of tasks. The answer is the seconds from their submission until all are done,
and then `status 0`. The tasks' streams are discarded, which is HyperQueue's fastest way.
"""

import sys
import time

from hyperqueue.cluster import LocalCluster, WorkerConfig
from hyperqueue.job import Job

# Its annotation asks for a Path, and it takes only a string.
with LocalCluster(sys.argv[1], WorkerConfig(cores=2)) as cluster:  # type: ignore[arg-type]
    client = cluster.client()
    print("status 0", flush=True)
    for line in sys.stdin:
        job = Job(default_workdir=sys.argv[1])
        for _ in range(int(line)):
            job.program(["/bin/true"], stdout=None, stderr=None)
        since = time.monotonic()
        client.wait_for_jobs([client.submit(job)])
        print(time.monotonic() - since, "status 0", sep="\n", flush=True)
