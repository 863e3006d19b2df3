#!/usr/bin/python3
"""A client of Sched's protocol, with one task: sched_client.py NAME HABIT.

It prints what it is told. An `honest` one works through its ten checkpoints, a `slow` one
not before the file `go` exists, and the others misbehave once their task has started.
It takes one message from each read, as some real clients do.
"""

import json
import os
import select
import socket
import sys
import time

CHECKPOINTS = 10


def main() -> None:
    name, habit = sys.argv[1:]
    line = socket.socket(socket.AF_UNIX)
    line.connect(os.environ["SCHED_SOCKET"])

    def send(msg: str, **fields: object) -> None:
        line.sendall(json.dumps({"msg": msg, **fields}).encode() + b"\0")

    line.sendall(b"PROTOCOL=1\0")
    size = int(os.environ.get("SCHED_TASKSIZE", "2048"))
    resources = ["IntelXeon", "Elsewhere", "NvidiaTesla"]
    task = {"name": name, "size": size, "checkpoints": float(CHECKPOINTS)}
    send("TASKLIST", tasklist=[{**task, "resources": resources}])
    own, progress, target = -1, 0, None
    while True:
        if target is not None and not select.select([line], [], [], 0.005)[0]:
            progress += habit == "honest" or os.path.exists("go")
            if progress == CHECKPOINTS:
                print("finished", flush=True)
                send("TASK_FINISHED", id=own)
                send("QUIT")
                return
            if progress == target:
                send("TASK_SUSPENDED", id=own, progress=progress)
                target = None
            continue
        time.sleep(0.01)
        message = json.loads(line.recv(4096).removesuffix(b"\0"))
        kind = message["msg"]
        if kind == "TASKIDS":
            (own,) = message["taskids"]
            if habit == "hasty":
                send("TASK_STARTED", id=own)
        elif kind == "TASK_PROGRESS":
            send("PROGRESS", id=own, progress=progress)
        elif kind == "TASK_SUSPEND":
            send("TASK_SUSPENDED", id=own, progress=progress)
            target = None
        elif kind == "TASK_START":
            target = message.get("endprogress", CHECKPOINTS)
            print(message["resource"], progress, target, flush=True)
            send("TASK_STARTED", id=own)
            if habit == "vanishing":
                return
            if habit == "babbling":
                line.sendall(b'{"msg": [\xff\0')
            if habit == "meddling":
                send("TASK_FINISHED", id=0)
            target = target if habit in ("honest", "slow") else None
        else:
            print(kind, flush=True)
            if kind == "QUIT":
                return


if __name__ == "__main__":
    main()
