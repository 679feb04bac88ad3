"""A study on SLURM through dask-jobqueue. Usage: python jobqueue.py COHORT DIR."""

import sys

from dask_jobqueue import SLURMCluster

import wsilab

cohort, out = sys.argv[1:]
with SLURMCluster(
    cores=8,
    processes=1,  # one worker, and so one run at a time, in each job
    memory="32GB",
    walltime="12:00:00",
    job_extra_directives=["--gres=gpu:1"],
    security=True,  # TLS with new keys, so that nobody else can send your workers code
    shared_temp_directory=".",
    scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
) as cluster:
    cluster.adapt(minimum_jobs=10, maximum_jobs=10)  # replaces the jobs that SLURM ends
    failures = wsilab.run_study(cohort, out, scheduler=cluster, preset="paper")
sys.exit(bool(failures))
