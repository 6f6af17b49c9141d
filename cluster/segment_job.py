"""Segment an archive on the Ray cluster that this script runs in.

    ray submit cluster/on_premises.yaml cluster/segment_job.py -- IN OUT [OPTION...]
    ray job submit --working-dir cluster -- python segment_job.py IN OUT [OPTION...]

IN and OUT are absolute paths or URLs that every node can reach. The options are those of
`jaxvessel segment`.
"""

import sys

from jaxvessel.cli import main
from jaxvessel.cli.job import job_arguments

if __name__ == "__main__":
    sys.exit(main(["segment", *job_arguments(sys.argv[1:])]))
