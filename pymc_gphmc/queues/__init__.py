"""Make calls as jobs on a batch queue, with a folder for each job on a shared file system.

Read `runner` first. The *driver* is the process that submits the jobs, and it alone writes the
store. A *scheduler*, such as `slurm`, starts jobs and says how each stands. All else is in
the files, so a new driver takes up the jobs of one that was killed:

    <root>/<array>/job.sh       the script that each job of one submission runs
    <root>/<array>/<index>/     one job: its `key`, its run folder, `started`, and at last `status`

A *task* is what a job does: run an outside program, or call the simulator in Python (`node`).
"""
