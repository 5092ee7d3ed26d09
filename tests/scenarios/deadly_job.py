"""Runs `vispipe` with actors that die at known points, and note their tasks in tasks.jsonl.

FATAL kills every actor that it is given to. One more actor is lost just after it has stored a task.
"""

import json
import os
import pickle
import signal

from vispipe.cli.app import main
from vispipe.jobs import cluster

FATAL = "in/0021.png"


def is_first(marker):
    """Whether no process has been here before."""
    try:
        open(marker, "x").close()
    except FileExistsError:
        return False
    return True


class DeadlyActor(cluster._Actor):
    def __init__(self, *details):
        from vispipe.runtime.executor import PendingBatch

        def advance(pending, goal, real=PendingBatch.advance):
            if FATAL in pending.work.items:
                os.kill(os.getpid(), signal.SIGKILL)
            real(pending, goal)

        super().__init__(*details)
        os.chdir(self.directory)
        PendingBatch.advance = advance

    def __call__(self, row):
        import ray

        part = pickle.loads(row["part"])
        with open("tasks.jsonl", "a") as log:
            log.write(json.dumps([part.files[0], part.span.start, *ray.get_gpu_ids()]) + "\n")
        if part.files[0] == "t.parquet":  # the first to come waits until the other shares it
            if is_first("one"):
                open("meeting").close()
            elif is_first("other"):
                open("meeting", "w").close()
        result = super().__call__(row)
        if part.files[0] == "w.tar" and is_first("lost"):
            os.kill(os.getpid(), signal.SIGKILL)
        return result


if __name__ == "__main__":
    from scenarios import deadly_job  # the workers find a class by the name of its module

    cluster._Actor = deadly_job.DeadlyActor
    main()
