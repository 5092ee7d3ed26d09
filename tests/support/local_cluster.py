"""A stand-in for Ray that runs the actors' tasks in this process, and repeats one that "dies"."""

import contextlib
import copy
from types import SimpleNamespace

from vispipe.jobs import cluster


class Death(BaseException):
    """Raised where a real actor would be killed."""


def use_local_cluster(monkeypatch):
    """Makes `--ray` use two such actors, and gives the list of the tasks that were begun."""

    def results(rows, actor, fn_constructor_args, **options):
        worker = actor(*fn_constructor_args)
        for row in rows:
            while True:
                begun.append(row)
                with contextlib.suppress(Death):
                    result = worker(row)
                    break
            yield result
        worker.pipe.close()

    def from_items(rows, **options):
        return SimpleNamespace(
            map=lambda *a, **k: SimpleNamespace(iter_rows=lambda: results(rows, *a, **k))
        )

    def remote(kind):
        return SimpleNamespace(options=lambda **options: SimpleNamespace(remote=kind))

    def ask(actor, method, *arguments):
        return copy.deepcopy(getattr(actor.task_log, method)(*arguments))

    def connect(address, device, limits):
        return contextlib.nullcontext(cluster.Cluster(ray, "cpu", limits, 2, {}))

    begun, data = [], SimpleNamespace(from_items=from_items, ActorPoolStrategy=dict)
    ray = SimpleNamespace(data=data, remote=remote, shutdown=lambda: None)
    monkeypatch.setattr(cluster, "require", lambda device: ray)
    monkeypatch.setattr(cluster, "connect", connect)
    monkeypatch.setattr(cluster._Actor, "_ask", ask)
    return begun
