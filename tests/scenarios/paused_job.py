"""Runs `vispipe` and holds its job still, so that a test can act at a known point.

The first argument is a number of inputs. Once the manifest has that many, this prints "paused"
and commits nothing more until its standard input is closed. The other threads go on writing.
"""

import sys

from vispipe.cli.app import main
from vispipe.jobs.journal import Journal


def pause_at(count):
    commit = Journal.commit

    def pausing(journal, receipts):
        for receipt in receipts:
            if journal.summary.inputs >= count and not sys.stdin.closed:
                journal.manifest.flush()
                print("paused", flush=True)
                sys.stdin.read()
                sys.stdin.close()
            commit(journal, [receipt])

    Journal.commit = pausing


if __name__ == "__main__":
    pause_at(int(sys.argv.pop(1)))
    main()
