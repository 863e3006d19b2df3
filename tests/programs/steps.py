"""Uneven steps through mpi4py, which loads MPI long after the process has started."""

import array
import sys
import time


def main() -> None:
    """Run the steps, and print this rank's own account of its time."""
    time.sleep(0.2)
    from mpi4py import MPI

    start, in_mpi = time.monotonic(), 0.0
    rank: int = MPI.COMM_WORLD.Get_rank()
    total = array.array("l", [1])
    for _ in range(100):
        deadline = time.monotonic() + (0.01 if rank == 0 else 0.003)
        while time.monotonic() < deadline:
            pass
        before = time.monotonic()
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, total, MPI.MAX)
        in_mpi += time.monotonic() - before
    elapsed = time.monotonic() - start
    sys.stdout.write(f"truth rank={rank} elapsed={elapsed} mpi={in_mpi}\n")
    MPI.Finalize()


main()
