"""The Python API in one page: count the words of each file in a folder remotely, a job for each.

Run `matchyard up`, and then `python examples/count_words.py docs`.
"""

import sys
from pathlib import Path

from matchyard.client import Client, Command, JobState, MatchyardError


def main(folder: Path) -> int:
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    with Client() as client:  # MATCHYARD_REMOTE says where; the default is this machine.
        inputs = client.upload(folder)
        commands = [Command(["wc", "-w", f"./{name}"], inputs=inputs, timeout=60) for name in names]
        jobs = client.jobs.wait_many(client.jobs.submit_group(commands, name="count-words", deadline=300))
        for name, job in zip(names, jobs, strict=True):
            stdout, stderr = client.jobs.output(job.id)
            if job.state is JobState.COMPLETED:
                print(f"{name}: {int(stdout.split()[0])} words, counted on {job.bot}")
            else:
                print(f"{name}: {job.reason}: {job.message or stderr.decode()}", file=sys.stderr)
    return max((job.exit_status for job in jobs), default=0)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: count_words.py FOLDER")
    try:
        sys.exit(main(Path(sys.argv[1])))
    except (MatchyardError, OSError) as error:
        sys.exit(f"Error: {error}")
